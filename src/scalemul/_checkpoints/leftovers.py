"""Judges the tensors that belong to no quantized layer: each must be an ordinary dense one."""

import re
from collections.abc import Container, Iterable, Mapping

import torch

from scalemul._checkpoints.tensor_file import Stored

# By the last word of a name. Dense models have parameters such as `layer_scale` and `scale`.
_UNIMPLEMENTED = {
    name: feature
    for feature, names in {
        "GPTQ or AWQ": ("qweight", "qzeros"),
        "activation ordering": ("g_idx", "weight_g_idx"),
        "AWQ's or SmoothQuant's scaling of inputs": (
            "pre_quant_scale",
            "_pre_quant_scale",
            "input_prescale",
        ),
        "bitsandbytes": ("SCB", "quant_map", "nested_absmax", "bitsandbytes__nf4"),
        "sparse weights": ("bitmask", "row_offsets"),
        "rotations": ("input_rotation", "forward_hadamard_matrix"),
        "low-rank corrections": ("svdquant_lora_a", "svdquant_lora_b"),
    }.items()
    for name in names
}
_WEIGHT_PART = re.compile(
    r"(^|[._])(weight_(global_)?scale(_2)?|scale_inv|qscale_(weight|act)|input_global_scale"
    r"|proj_(scales?|input_scale|activation_scale)|weight\.scales"
    r"|weight_shape|(weight|input|output)_zero_point)$"
)
_BESIDE_A_WEIGHT = ("input_scale", "activation_scale", "act_scale", "output_scale")
_CACHE_PART = re.compile(r"(^|\.)((k|v|q|kv|prob)_(scale|zero_point)|[kv]_proj\.[kv]_bias)$")
_CACHE_OUTPUT = re.compile(r"(^|\.)(\w*[qkv]_proj\.output|prob_output)_(scale|zero_point)$")


def refuse_unimplemented(tensors: Iterable[Stored]) -> None:
    for tensor in tensors:
        if feature := _UNIMPLEMENTED.get(tensor.name.rpartition(".")[2]):
            raise tensor.error(
                f"belongs to {feature}", "no such tensor, since scalemul does not implement that"
            )


def is_cache_scale(name: str) -> bool:
    return bool(_CACHE_PART.search(name) or _CACHE_OUTPUT.search(name))


def check_dense(
    rest: Iterable[Stored],
    tensors: Mapping[str, Stored],
    quantized: Container[str],
    config: str | None,
) -> None:
    """`config` names the file that describes the quantization, if one does."""
    codes = []
    for tensor in rest:
        if _is_scale(tensor, tensors):
            raise tensor.error("is a scale that nothing uses", _wanted(tensor, tensors, config))
        module, _, last = tensor.name.rpartition(".")
        # Any part of a quantized layer that is not understood may change what the layer means.
        if f"{module}.weight" in quantized and last != "weight" and not last.endswith("bias"):
            raise tensor.error("is a part that nothing uses", _wanted(tensor, tensors, config))
        if _holds_codes(tensor):
            codes.append(tensor)
    for tensor in codes:  # last, since a scale under a wrong name explains more
        expected = "its scale beside it" if config else "a scale, and a quantization_config"
        raise tensor.error(f"is a {tensor.dtype} weight with no scale", expected)


def _is_scale(tensor: Stored, tensors: Mapping[str, Stored]) -> bool:
    weight, last = _weight_beside(tensor, tensors), tensor.name.rpartition(".")[2]
    # Some dense models have a q_scale, and a quantizer's never comes without a k_scale.
    if _WEIGHT_PART.search(tensor.name) or (is_cache_scale(tensor.name) and last != "q_scale"):
        return True
    if weight is None or len(weight.shape) < 2:
        return False
    is_block_scale = last == "scale" and (len(tensor.shape) > 1 or _holds_codes(weight))
    return is_block_scale or last in _BESIDE_A_WEIGHT


def _holds_codes(tensor: Stored) -> bool:
    last = tensor.name.rpartition(".")[2]
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize == 1
    if last in ("weight", "weight_packed", "weight_data"):
        return True
    # Older models store their causal masks as bytes.
    is_mask = "bias" in last or "mask" in last
    return tensor.dtype in (torch.int8, torch.uint8) and len(tensor.shape) > 1 and not is_mask


def _wanted(scale: Stored, tensors: Mapping[str, Stored], config: str | None) -> str:
    if config is None:
        return "a quantization_config in config.json that describes it"
    if is_cache_scale(scale.name):
        return f"a scheme for the KV cache in {config}"
    if scale.name.endswith("output_scale"):
        return "none, since scalemul does not implement quantized outputs"
    if (weight := _weight_beside(scale, tensors)) is None:
        return "a quantized weight beside it"
    if not _holds_codes(weight):
        return f"a quantized weight beside it, but {weight.name} is {weight.dtype}"
    return f"only the parts that {config} gives {weight.name}"


def _weight_beside(tensor: Stored, tensors: Mapping[str, Stored]) -> Stored | None:
    module = tensor.name[: tensor.name.rfind(".") + 1]
    return tensors.get(f"{module}weight") or tensors.get(f"{module}weight_packed")
