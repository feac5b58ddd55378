"""One file for each way of storing quantized weights, and the choice among them."""

from collections.abc import Callable, Collection

from scalemul._checkpoints.dialects.compressed_tensors import CompressedTensors
from scalemul._checkpoints.dialects.dialect import Dialect
from scalemul._checkpoints.dialects.fine_grained import FineGrained
from scalemul._checkpoints.dialects.gpt_oss import OPENAI_NAMING, GptOss
from scalemul._checkpoints.dialects.modelopt import ModelOpt, side_settings
from scalemul._checkpoints.dialects.own import OWN_NAMING, Own
from scalemul._checkpoints.dialects.quark import Quark
from scalemul._checkpoints.settings import Settings

_DIALECTS: dict[str, Callable[[Settings, Settings], Dialect]] = {
    "fp8": FineGrained,
    "mxfp8": FineGrained,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "mxfp4": GptOss,
    "quark": Quark,
}
_OTHER_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
# Where `quant_method` is absent, a key that only one dialect has.
_TELLING_KEYS = {
    "quant_algo": "modelopt",
    "quantization": "modelopt",
    "config_groups": "compressed-tensors",
    "quantization_config": "compressed-tensors",
    "sparsity_config": "compressed-tensors",
    "global_quant_config": "quark",
}
_UNIMPLEMENTED = {"gptq": "GPTQ", "awq": "AWQ", "bitsandbytes": "bitsandbytes"}


def declared_dialect(config: Settings) -> Dialect | None:
    """The one that config.json or a file beside it declares, if any."""
    for holder in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if settings := holder.section(key):
                return _DIALECTS[_method(settings)](settings, holder)
    side = side_settings(config)
    return ModelOpt(side, config) if side else None


def evident_dialect(config: Settings, names: Collection[str]) -> Dialect | None:
    """One whose names leave nothing open. Its producer writes no config, so any is stale."""
    for naming, dialect in ((OWN_NAMING, Own), (OPENAI_NAMING, GptOss)):
        if any(map(naming.names_data, names)):
            return dialect(Settings(config.file, {}), config)
    return None


def _method(settings: Settings) -> str:
    for key in ("load_in_4bit", "load_in_8bit"):
        settings.refuse(key, "bitsandbytes")
    implied = next((method for key, method in _TELLING_KEYS.items() if key in settings.values), "")
    method, expected = settings.get("quant_method", str, implied).lower(), ", ".join(_DIALECTS)
    method = _OTHER_SPELLINGS.get(method, method)
    if method in _UNIMPLEMENTED:
        raise settings.unimplemented("quant_method", _UNIMPLEMENTED[method], f"one of {expected}")
    if method not in _DIALECTS:
        raise settings.error("quant_method", f"one of {expected}")
    return method
