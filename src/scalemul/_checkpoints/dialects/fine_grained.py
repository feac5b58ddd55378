"""`quant_method` "fp8" and "mxfp8": DeepSeek, Qwen, Mistral, and what transformers writes."""

import math

from scalemul._checkpoints.dialects.dialect import MXFP4, MXFP8, Dialect, block_at
from scalemul._checkpoints.layer import EXPONENTS, NIBBLE_PAIRS, Scheme
from scalemul._checkpoints.parts import Naming, Parts
from scalemul._checkpoints.settings import Settings
from scalemul._formats.tensor_format import GROUP, scaled_format

_ACTIVATION_SCHEMES = {"dynamic": False, "static": True}


class FineGrained(Dialect):
    name = "fp8"
    namings = (
        Naming(
            ".weight",
            (".weight_scale_inv", ".weight_scale", ".scale", ".qscale_weight"),
            input_scale=(".activation_scale", ".input_scale", ".act_scale", ".qscale_act"),
        ),
        Naming("", ("_scale_inv",), input_scale=("_activation_scale",)),  # a stack of experts
    )
    skip_keys = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, settings: Settings, config: Settings) -> None:
        super().__init__(settings, config)
        self.element = settings.choice("fmt", {"e4m3": "e4m3", "e5m2": "e5m2"}, "e4m3")
        self.is_static: bool | None = None  # with no key, each layer's tensors tell
        if settings.values.get("activation_scheme") is not None:
            self.is_static = settings.choice("activation_scheme", _ACTIVATION_SCHEMES)
        self.is_mx = settings.get("quant_method", str, "").lower() == "mxfp8"
        self.block: tuple[int, int] | None = (1, 32) if self.is_mx else None
        if settings.values.get("weight_block_size") is not None:
            self.block = block_at(settings, "weight_block_size")
        self.has_block_key = self.is_mx or "weight_block_size" in settings.values
        self.expert_settings = settings if settings.values.get("expert_dtype") else config
        self.has_tables = bool(settings.strings("modules_to_convert"))
        self.has_cache_scheme = any(
            map(settings.values.get, ("kv_cache_scheme", "kv_cache_quant_algo"))
        )

    def scheme(self, parts: Parts) -> Scheme:
        block, scale = self.block, parts.scale
        is_single = len(scale.shape) < 2 or math.prod(scale.shape[-2:]) == 1
        is_table = self.has_tables and is_single and scale.name.endswith(".weight_scale")
        if is_table and parts.input_scale is None:  # an embedding has one scale and no input
            return Scheme(scaled_format(self.element, None, None))
        if not self.has_block_key and not is_single:
            block = (GROUP, GROUP)  # with no key, vLLM means one scale and transformers this
        format = scaled_format(self.element, *(block or (None, None)))
        act = scaled_format("e4m3", 1, block[1] if block else None)
        if block == (1, 32) and (self.is_mx or scale.dtype in EXPONENTS):
            format, act = scaled_format(self.element, 1, 32, "e8m0"), MXFP8
        is_named = self.expert_settings.values.get("expert_dtype")
        if parts.data.dtype in NIBBLE_PAIRS and (is_named or scale.dtype in EXPONENTS):
            self.expert_settings.require("expert_dtype", "fp4")
            format = MXFP4
        is_static = parts.input_scale is not None if self.is_static is None else self.is_static
        return Scheme(format, "fp8_tensor" if is_static else act.name, is_static)
