"""`quant_method` "quark": AMD Quark's exports."""

from scalemul._checkpoints.dialects.dialect import (
    MXFP4,
    Dialect,
    block_at,
    fitting_scheme,
    group_at,
)
from scalemul._checkpoints.layer import Scheme
from scalemul._checkpoints.parts import Naming, Parts
from scalemul._checkpoints.patterns import Patterns
from scalemul._checkpoints.settings import Settings
from scalemul._formats.blocks import WHOLE
from scalemul._formats.tensor_format import TensorFormat, block_of, scaled_format

_ELEMENTS = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "int8": "int8", "fp4": "e2m1"}
_DENSE = ("bfloat16", "float16")
# Other algorithms, such as its AWQ, are folded into the weights and leave nothing to run.
_UNIMPLEMENTED = {"rotation": "rotations", "quarot": "rotations", "svdquant": "SVDQuant"}


class Quark(Dialect):
    name = "quark"
    namings = (
        Naming(
            ".weight",
            (".weight_scale",),
            input_scale=(".input_scale",),
            zero_points=(".weight_zero_point", ".input_zero_point"),
        ),
        Naming("", ("_weight_scale",), input_scale=("_input_scale",)),  # a stack of experts
    )
    skip_keys = ("exclude",)

    def __init__(self, settings: Settings, config: Settings) -> None:
        super().__init__(settings, config)
        export = settings.section("export")
        export.require("weight_format", "real_quantized")
        _refuse_algorithms(settings)
        cached = {
            *export.strings("kv_cache_group"),
            *settings.section("kv_cache_quant_config").values,
        }
        self.has_cache_scheme = bool(cached or settings.section("softmax_quant_spec"))
        self.by_name: dict[str, Scheme | None] = {}
        for name, layer in settings.section("layer_quant_config").sections():
            feeds_attention = name in cached or name.rstrip("*").endswith(
                ("q_proj", "k_proj", "v_proj")
            )
            self.has_cache_scheme |= feeds_attention and bool(layer.values.get("output_tensors"))
            self.by_name[name] = _scheme(layer, feeds_attention)
        self.names = Patterns(settings, "layer_quant_config", self.by_name)
        by_class = {
            name: _scheme(layer)
            for name, layer in settings.section("layer_type_quant_config").sections()
        }
        self.usual = by_class.get("Linear", _scheme(settings.section("global_quant_config")))
        self.unnamed = [scheme for scheme in (self.usual, *by_class.values()) if scheme]

    def scheme(self, parts: Parts) -> Scheme:
        if name := self.names.match(parts.module):
            return fitting_scheme(parts, list(filter(None, [self.by_name[name]])), self.settings)
        return fitting_scheme(
            parts, self.unnamed, self.settings, [self.usual] if self.usual else []
        )


def _refuse_algorithms(settings: Settings) -> None:
    found = settings.values.get("algo_config")
    for algorithm in found if isinstance(found, list) else [found]:
        name = str(algorithm.get("name")).lower() if isinstance(algorithm, dict) else ""
        if name in _UNIMPLEMENTED:
            raise settings.unimplemented("algo_config", _UNIMPLEMENTED[name], f"no {name!r}")


def _scheme(layer: Settings, feeds_attention: bool = False) -> Scheme | None:
    layer.refuse("bias", "quantized biases")
    if not feeds_attention:
        layer.refuse("output_tensors", "quantized outputs")
    weight, inputs = _spec(layer, "weight"), _spec(layer, "input_tensors")
    if not weight:
        if inputs:
            raise layer.unimplemented("weight", "quantized inputs alone", "a quantized type")
        return None
    weight.require("is_dynamic", False)
    format = _format(weight, is_weight=True)
    if not inputs:
        return Scheme(format)
    act = _format(inputs, is_weight=False)
    is_in_parts = block_of(act) != (WHOLE, WHOLE)
    is_static = not inputs.get("is_dynamic", bool, is_in_parts)
    if is_static and is_in_parts:
        raise inputs.unimplemented("is_dynamic", "static scales for parts of an input", "true")
    return Scheme(format, act.name, is_static)


def _spec(layer: Settings, key: str) -> Settings | None:
    if isinstance(layer.values.get(key), list):
        raise layer.unimplemented(key, "Quark's two-stage quantization", "one object")
    spec = layer.section(key)
    return spec if spec and spec.get("dtype", str, "") not in _DENSE else None


def _format(spec: Settings, is_weight: bool) -> TensorFormat:
    element = spec.choice("dtype", _ELEMENTS)
    if element == "int8" and not spec.get("symmetric", bool, True):
        raise spec.unimplemented("symmetric", "zero points", "true")
    if element == "e2m1":
        spec.choice("scale_format", {"e8m0": None})
    schemes = {"int8": ("per_tensor", "per_channel"), "e2m1": ("per_group",)}.get(
        element, ("per_tensor", "per_channel", "per_group", "per_block")
    )  # integers in groups are stored transposed
    match spec.choice("qscheme", {name: name for name in schemes}):
        case "per_tensor":
            return scaled_format(element, None, None)
        case "per_channel":
            spec.require("ch_axis", *((0, -2) if is_weight else (0, 1, -2)))
            return scaled_format(element, 1, None)
        case "per_block":
            return scaled_format(element, *block_at(spec, "block_size"))
    spec.require("ch_axis", -1, *((1,) if is_weight else ()))
    if spec.get("scale_format", str, "") != "e8m0":
        return scaled_format(element, 1, group_at(spec, "group_size"))
    spec.require("group_size", 32)
    return MXFP4 if element == "e2m1" else scaled_format(element, 1, 32, "e8m0")
