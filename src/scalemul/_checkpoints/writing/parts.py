"""The tensors that stand for one quantized layer in a compressed-tensors file."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scalemul._checkpoints.writing.schemes import INT8_IN_WORDS, Scheme, check_width
from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.microscaling import scale_values
from scalemul._formats.tensor_format import block_of, has_global_scale
from scalemul._qtensor import QTensor


class Parts(NamedTuple):
    tensors: dict[str, Tensor]
    multipliers: dict[str, float]  # for each tensor that divides, the number that it stands for


def check_weight(module: str, weight: QTensor) -> None:
    """Reads no values."""
    if len(weight.shape) != 2:
        raise FormatError(f"{module}.weight has shape {list(weight.shape)}; expected [N, K]")
    if weight._offset != (0, 0):
        raise FormatError(
            f"{module}.weight starts at {list(weight._offset)} inside a block, which "
            "compressed-tensors cannot store; expected the whole weight, or a cut between blocks"
        )
    check_width(module, weight.format, weight.shape[1])


def parts_of(module: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> Parts:
    check_weight(module, weight)
    weight = _as_stored(module, weight, scheme)
    parts = Parts({f"{module}.{name}": t for name, t in _weight_parts(weight, scheme).items()}, {})
    if weight.global_scale is not None:
        _add_divisor(parts, f"{module}.weight_global_scale", weight.global_scale.item())
    if input_scale is not None:
        assert scheme.act is not None
        if input_scale.numel() != 1 or not 0 < input_scale.item() < torch.inf:
            raise FormatError(
                f"{module}.input_scale is {input_scale.tolist()}; expected one positive number"
            )
        if has_global_scale(scheme.act):
            _add_divisor(parts, f"{module}.input_global_scale", input_scale.float().item())
        else:
            parts.tensors[f"{module}.input_scale"] = input_scale.float().reshape(1)
    return parts


def _as_stored(module: str, weight: QTensor, scheme: Scheme) -> QTensor:
    """In the standard layout and the OCP element, with the same values."""
    try:
        weight = weight._standard().to(scheme.weight.dtype)
    except FormatError as error:
        raise FormatError(f"{module}.weight cannot be stored: {error}") from None
    if count := int((~scale_values(weight.scale).isfinite()).sum()):
        raise FormatError(f"{module}.weight has {count} NaN or Inf scales; expected none")
    if weight.global_scale is not None and weight.global_scale.item() == 0:
        # It has no reciprocal, so the block scales take over the zero.
        zeros = torch.zeros_like(weight.scale.view(torch.uint8)).view(weight.scale.dtype)
        return weight._with_parts(weight.data, zeros, torch.ones_like(weight.global_scale))
    return weight


def _weight_parts(weight: QTensor, scheme: Scheme) -> dict[str, Tensor]:
    scale = weight.scale
    if scale.dtype == torch.float8_e8m0fnu:
        scale = scale.view(torch.uint8)
    elif block_of(weight.format) == (WHOLE, WHOLE):
        scale = scale.reshape(1)
    if scheme.storage == INT8_IN_WORDS:
        return {
            "weight_packed": _in_words(weight.data),
            "weight_scale": scale,
            "weight_shape": torch.tensor(weight.shape, device="cpu"),
        }
    name = "weight_packed" if weight.format.element == "e2m1" else "weight"
    return {name: weight.data, "weight_scale": scale}


def _in_words(codes: Tensor) -> Tensor:
    """Each code plus 128, four to an int32, from the low byte up."""
    biased = F.pad(codes.view(torch.uint8) ^ 0x80, (0, -codes.shape[1] % 4))
    return biased.flatten().view(torch.int32).view(len(biased), biased.shape[1] // 4)


def _add_divisor(parts: Parts, name: str, multiplier: float) -> None:
    divisor = torch.tensor([1 / multiplier], dtype=torch.float32, device="cpu")
    if not 0 < divisor.item() < torch.inf:
        raise FormatError(
            f"{name} would be 1 / {multiplier:.3g}; expected a positive number that FP32 holds"
        )
    parts.tensors[name], parts.multipliers[name] = divisor, multiplier
