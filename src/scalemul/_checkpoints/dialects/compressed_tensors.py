"""`quant_method` "compressed-tensors": llm-compressor's checkpoints, and `scalemul quantize`'s."""

from dataclasses import replace

from scalemul._checkpoints.dialects.dialect import (
    MXFP4,
    NVFP4,
    Dialect,
    block_at,
    fitting_scheme,
    group_at,
)
from scalemul._checkpoints.layer import Scheme
from scalemul._checkpoints.parts import Naming, Parts
from scalemul._checkpoints.patterns import Patterns
from scalemul._checkpoints.settings import Settings
from scalemul._formats.tensor_format import NAMED_FORMATS, TensorFormat, scaled_format

_STORAGE_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "dense", "fakequant"),
)
# A group may be only a preset's name with its targets: the weights, the inputs, and if static.
_PRESETS = {
    "FP8": ("fp8_tensor", "fp8_tensor", True),
    "FP8_DYNAMIC": ("fp8_row", "fp8_row", False),
    "FP8_BLOCK": ("fp8_block", "fp8_group", False),
    "INT8": ("int8_row", "int8_row", False),
    "W8A8": ("int8_row", "int8_row", False),
    "W8A16": ("int8_group", None, False),
    "MXFP8": ("mxfp8", "mxfp8", False),
    "MXFP8A16": ("mxfp8", None, False),
    "MXFP4": ("mxfp4", "mxfp4", False),
    "MXFP4A16": ("mxfp4", None, False),
    "MXFP4XFP8": ("mxfp4", "fp8_group", False),
    "NVFP4": ("nvfp4", "nvfp4", True),
    "NVFP4A16": ("nvfp4", None, False),
}
_UNPACKED = Naming(
    ".weight",
    (".weight_scale",),
    global_scale=(".weight_global_scale",),
    input_scale=(".input_scale", ".input_global_scale"),
    zero_points=(".weight_zero_point", ".input_zero_point"),
    divisors=(".weight_global_scale", ".input_global_scale"),
)


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    namings = (_UNPACKED, replace(_UNPACKED, data=".weight_packed", shape=(".weight_shape",)))
    skip_keys = ("ignore",)

    def __init__(self, settings: Settings, config: Settings) -> None:
        _refuse_other_compression(settings)
        settings = settings.section("quantization_config") or settings  # as early releases nest it
        super().__init__(settings, config)
        settings.require("format", *_STORAGE_FORMATS)
        self.has_cache_scheme = bool(settings.section("kv_cache_scheme"))
        self.schemes: dict[str, list[Scheme]] = {}  # by target
        groups = settings.section("config_groups")
        for key, group in groups.values.items():
            if isinstance(group, list):
                targets, scheme = groups.strings(key), _preset(groups, key)
            else:
                targets, scheme = groups.section(key).strings("targets"), self._group(groups, key)
            if scheme is None:
                continue
            for target in targets or ["Linear"]:
                self.schemes.setdefault(target, []).append(scheme)
        # Of the regexes that match, the library takes the first in this order.
        self.targets = Patterns(settings, "config_groups", sorted(self.schemes))
        self.every_scheme = list(dict.fromkeys(s for each in self.schemes.values() for s in each))

    def scheme(self, parts: Parts) -> Scheme:
        if target := self.targets.match(parts.module):
            scheme = fitting_scheme(parts, self.schemes[target], self.settings)
        else:  # a class, which only the model could tell
            likely = "Embedding" if "embed" in parts.module.rpartition(".")[2] else "Linear"
            scheme = fitting_scheme(
                parts, self.every_scheme, self.settings, self.schemes.get(likely, [])
            )
        wanted = ".input_global_scale" if scheme.act == "nvfp4" else ".input_scale"
        if (
            scheme.is_static
            and (found := parts.input_scale)
            and not found.name.endswith(wanted[1:])
        ):
            raise found.error("is a scale that nothing uses", parts.module + wanted)
        return scheme

    def _group(self, groups: Settings, key: str) -> Scheme | None:
        group = groups.section(key)
        group.refuse("output_activations", "quantized outputs")
        group.require("format", *_STORAGE_FORMATS)
        weights, inputs = group.section("weights"), group.section("input_activations")
        if not weights:
            if inputs and not all(map(_is_attention, group.strings("targets"))):
                raise group.unimplemented("weights", "quantized inputs alone", "an object")
            self.has_cache_scheme |= bool(inputs)
            return None
        weights.require("dynamic", False)
        if weights.values.get("actorder") not in (None, False, "weight", "static"):
            raise weights.unimplemented("actorder", "activation ordering (g_idx)", '"weight"')
        is_mx = group.get("format", str, self.settings.get("format", str, "")).startswith("mx")
        format = _format(weights, ("tensor", "channel", "group", "tensor_group", "block"), is_mx)
        if not inputs:
            return Scheme(format)
        inputs.require("dynamic", True, False, "local")
        act = _format(inputs, ("tensor", "token", "group", "tensor_group"), is_mx)
        is_static = inputs.values.get("dynamic") is not True
        assert act.scale is not None
        if is_static and act != NVFP4 and act.scale.block != (None, None):
            raise inputs.unimplemented("dynamic", "static scales for parts of an input", "true")
        return Scheme(format, act.name, is_static)


def _refuse_other_compression(settings: Settings) -> None:
    transforms = settings.section("transform_config")
    if transforms and transforms.values.get("config_groups", True):
        raise settings.unimplemented("transform_config", "rotations", "none")
    if settings.section("sparsity_config").get("format", str, "dense") != "dense":
        raise settings.unimplemented("sparsity_config", "sparse storage", "none")
    settings.refuse("moe_sparsity_config", "sparse experts")


def _preset(groups: Settings, key: str) -> Scheme | None:
    if key.upper() == "UNQUANTIZED":
        return None
    if key.upper() not in _PRESETS:
        raise groups.unimplemented(key, f"the preset {key}", f"one of {', '.join(_PRESETS)}")
    weights, act, is_static = _PRESETS[key.upper()]
    return Scheme(NAMED_FORMATS[weights], act, is_static)


def _format(args: Settings, strategies: tuple[str, ...], is_mx: bool) -> TensorFormat:
    """`is_mx` is what the storage format implies, should `scale_dtype` be absent."""
    if not args.get("symmetric", bool, True):
        raise args.unimplemented("symmetric", "zero points", "true")
    kind = args.choice("type", {"int": "INT", "float": "FP"}, "int")
    if (number := f"{kind}{args.get('num_bits', int, 8)}") not in ("INT8", "FP8", "FP4"):
        raise args.unimplemented("num_bits", number, "8, or 4 for floats")
    size = args.get("group_size", int, 0)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    implied = "block" if args.values.get("block_structure") else implied
    strategy = args.choice("strategy", {name: name for name in strategies}, implied)
    if number == "FP4":
        if not strategy.endswith("group") or size not in (16, 32):
            raise args.error("group_size", "16 for NVFP4 or 32 for MXFP4")
        return NVFP4 if size == 16 else MXFP4
    element = "int8" if kind == "INT" else "e4m3"
    if strategy == "tensor_group":
        raise args.unimplemented("strategy", f"a global scale for {number}", '"group"')
    if strategy == "group":
        has_exponents = args.get("scale_dtype", str, "uint8" * is_mx).endswith(("uint8", "e8m0fnu"))
        is_mx = has_exponents and (element, size) == ("e4m3", 32)
        return scaled_format(element, 1, group_at(args, "group_size"), "e8m0" if is_mx else "fp32")
    if strategy == "block":
        return scaled_format(element, *block_at(args, "block_structure"))
    return scaled_format(element, None if strategy == "tensor" else 1, None)


def _is_attention(target: str) -> bool:
    return target.lower().rstrip("$").endswith(("attention", "attn"))
