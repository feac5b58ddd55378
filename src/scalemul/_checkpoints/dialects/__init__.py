"""One file for each way of storing quantized weights, and the choice among them."""

from collections.abc import Callable

from scalemul._checkpoints.dialects.dialect import Dialect
from scalemul._checkpoints.dialects.fine_grained import FineGrained
from scalemul._checkpoints.dialects.gpt_oss import GptOss
from scalemul._checkpoints.settings import Settings

_DIALECTS: dict[str, Callable[[Settings, Settings], Dialect]] = {
    "fp8": FineGrained,
    "mxfp8": FineGrained,
    "mxfp4": GptOss,
}
_UNIMPLEMENTED = {"gptq": "GPTQ", "awq": "AWQ", "bitsandbytes": "bitsandbytes"}


def declared_dialect(config: Settings) -> Dialect | None:
    """The one that config.json declares, if any."""
    for holder in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if settings := holder.section(key):
                return _DIALECTS[_method(settings)](settings, holder)
    return None


def _method(settings: Settings) -> str:
    for key in ("load_in_4bit", "load_in_8bit"):
        settings.refuse(key, "bitsandbytes")
    method, expected = settings.get("quant_method", str, "").lower(), ", ".join(_DIALECTS)
    if method in _UNIMPLEMENTED:
        raise settings.unimplemented("quant_method", _UNIMPLEMENTED[method], f"one of {expected}")
    if method not in _DIALECTS:
        raise settings.error("quant_method", f"one of {expected}")
    return method
