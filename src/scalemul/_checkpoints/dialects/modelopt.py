"""NVIDIA ModelOpt, as config.json or its side file hf_quant_config.json describes it."""

from dataclasses import replace

from scalemul._checkpoints.dialects.dialect import Dialect, fitting_scheme, group_at
from scalemul._checkpoints.layer import Scheme
from scalemul._checkpoints.parts import Naming, Parts
from scalemul._checkpoints.settings import Settings, read_settings
from scalemul._formats.tensor_format import (
    GROUP,
    NAMED_FORMATS,
    ScaleFormat,
    block_of,
    scaled_format,
)

SIDE_FILE = "hf_quant_config.json"
# The weights, the inputs, and whether their scale is static.
_ALGORITHMS = {
    "FP8": ("fp8_tensor", "fp8_tensor", True),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_row", "fp8_row", False),
    "FP8_PB_WO": ("fp8_block", None, False),
    "W8A16": ("int8_row", None, False),
    "MXFP8": ("mxfp8", "mxfp8", False),
    "MXFP4": ("mxfp4", "mxfp4", False),
    "W4A16_MXFP4": ("mxfp4", None, False),
    "NVFP4": ("nvfp4", "nvfp4", True),
    "W4A16_NVFP4": ("nvfp4", None, False),
}


class ModelOpt(Dialect):
    name = "modelopt"
    namings = (
        Naming(".weight", (".weight_scale",), (".weight_scale_2",), (".input_scale",)),
        Naming("", ("_weight_scale",), ("_weight_scale_2",), ("_input_scale",)),  # of a stack
    )
    skip_keys = ("ignore", "exclude_modules")

    def __init__(self, settings: Settings, config: Settings) -> None:
        own, side = settings.section("quantization") or settings, side_settings(config)
        # Some releases give the algorithm, or those of the layers, only in the side file.
        is_mixed = own.get("quant_algo", str, "").upper() == "MIXED_PRECISION"
        is_complete = own.values.get("quantized_layers" if is_mixed else "quant_algo")
        super().__init__(settings := own if is_complete or not side else side, config)
        self.has_cache_scheme = any(
            each.values.get(key)
            for each in (own, side)
            for key in ("kv_cache_quant_algo", "kv_cache_scheme")
        )
        self.by_layer: dict[str, Scheme] = {}
        algorithm = settings.get("quant_algo", str, "").upper()
        if algorithm == "MIXED_PRECISION":
            if not (layers := settings.section("quantized_layers")):
                raise settings.error("quantized_layers", "each layer's algorithm")
            self.by_layer = {name: _scheme(layer) for name, layer in layers.sections()}
            self.every_scheme = list(dict.fromkeys(self.by_layer.values()))
        else:
            is_cache_only = not algorithm and self.has_cache_scheme
            self.every_scheme = [] if is_cache_only else [_scheme(settings)]

    def scheme(self, parts: Parts) -> Scheme:
        module = parts.module
        while module and module not in self.by_layer:  # experts are listed by their parent
            module = module.rpartition(".")[0]
        listed = [self.by_layer[module]] if module else self.every_scheme
        scheme = fitting_scheme(parts, listed, self.settings)
        is_by_channel = scheme.format.scale == ScaleFormat((1, None))
        if is_by_channel and len(parts.data.shape) == 3 and len(parts.scale.shape) == 1:
            # It takes dim 0 for the channels, and in a stack those are the experts.
            return replace(scheme, format=scaled_format(scheme.format.element, None, None))
        return scheme


def side_settings(config: Settings) -> Settings:
    side = read_settings(config.file.with_name(SIDE_FILE))
    return side.section("quantization") or side


def _scheme(settings: Settings) -> Scheme:
    algorithm = settings.get("quant_algo", str, "").upper()
    if algorithm and algorithm not in _ALGORITHMS:
        raise settings.unimplemented("quant_algo", algorithm, f"one of {', '.join(_ALGORITHMS)}")
    weights, act, is_static = settings.choice("quant_algo", _ALGORITHMS)
    settings.refuse("pre_quant_scale", "AWQ's or SmoothQuant's scaling of inputs")
    settings.refuse("has_zero_point", "zero points")
    format = NAMED_FORMATS[weights]
    if weights == "fp8_block":
        side = group_at(settings, "group_size") if settings.get("group_size", int, 0) else GROUP
        format = scaled_format("e4m3", side, side)
    elif not weights.startswith(("fp8", "int8")):
        settings.require("group_size", block_of(format)[1])
    return Scheme(format, act, is_static)
