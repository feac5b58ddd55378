"""Activations that are quantized under a calibrated scale, in place of one from their own peak."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.tensor_format import (
    FormatLike,
    as_format,
    has_global_scale,
    scaled_format,
)
from scalemul._ops import straight_through as gradients
from scalemul._ops.act import AUTO, act_name
from scalemul._ops.autocast import autocast
from scalemul._ops.dispatch import needs_gradient
from scalemul._ops.matmul import linear
from scalemul._ops.matmul_problem import LINEAR, check_operands
from scalemul._ops.op_arguments import arguments_of
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor, check_tensor
from scalemul._targets.fp8_types import format_on_device
from scalemul.nn._state_entries import read_tensor, read_text

INPUT_SCALE, INPUT_FORMAT = "input_scale_bits", "input_format"


def checked(scale: object, act: str | None, stack: tuple[int, ...]) -> Tensor:
    """An FP32 copy with an entry for each matrix."""
    if not _has_one_scale(act):
        raise FormatError(
            f"act is {act!r}; expected nvfp4 or a format with one scale for the tensor, such as "
            "fp8_tensor, before an input_scale is given"
        )
    if isinstance(scale, Real) and not isinstance(scale, bool):
        scale = torch.tensor(float(scale), device="cpu", dtype=torch.float32)
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        found = scale.dtype if isinstance(scale, Tensor) else f"a {type(scale).__name__}"
        raise FormatError(f"input_scale is {found}; expected a number, a tensor of floats or None")
    if scale.numel() != 1 and scale.shape != stack:
        raise FormatError(f"input_scale has shape {list(scale.shape)}; expected {list(stack)}")
    scale = (scale.reshape(()) if scale.numel() == 1 else scale).detach().float()
    if not scale.is_meta and len(bad := scale[~(scale.isfinite() & (scale > 0))]):
        raise FormatError(f"input_scale holds {float(bad[0])}; expected positive, finite numbers")
    return scale.expand(stack).clone(memory_format=torch.contiguous_format)


def _has_one_scale(act: str | None) -> bool:
    if act is None or act == AUTO or (scale := (format := as_format(act)).scale) is None:
        return False
    return has_global_scale(format) or scale.block == (None, None)


def read(
    state: Mapping[str, Any], prefix: str, stack: tuple[int, ...]
) -> tuple[str, Tensor] | None:
    """The `act` and the scale that a state dict holds for a layer, if it does."""
    if prefix + INPUT_SCALE not in state and prefix + INPUT_FORMAT not in state:
        return None
    bits = read_tensor(state, prefix + INPUT_SCALE, stack, torch.int32)
    act = read_text(state, prefix + INPUT_FORMAT)
    try:
        return act, checked(bits.view(torch.float32), act_name(act), stack)
    except FormatError as error:
        raise CheckpointError(f"{prefix}{INPUT_SCALE} cannot be used: {error}") from None


def quantize_rows(x: Tensor, act: FormatLike, scale: Tensor) -> tuple[QTensor, Tensor | None]:
    """x[M, K] under a scale that is [] or [M, 1], and any factor that its product still needs.

    Each row holds its own copy of an FP32 scale, so that a NaN spoils no other.
    """
    x, format = x.detach(), format_on_device(act, x.device)
    if not has_global_scale(format):
        # The scale is for the OCP element, whose codes are worth twice its fnuz twin's.
        scale = scale if format.element == as_format(act).element else 2 * scale
        rows = scaled_format(format.element, 1, None)
        return quantize(x, rows, scale=scale.expand(x.shape[0], 1)), None
    if not scale.ndim:
        return quantize(x, format, global_scale=scale), None
    return quantize(x.float() / scale, format, global_scale=1.0), scale


def static_linear(x: Tensor, w: QTensor, bias: Tensor | None, act: Any, scale: Any) -> Tensor:
    check_tensor(x, "x")
    (x, _), _ = autocast((x, w), None, None)
    dtype = check_operands(x, w, bias, None, None, LINEAR)
    codes, _ = quantize_rows(x.unsqueeze(0).flatten(0, -2), act, scale)
    y = linear(codes, w, bias, out_dtype=dtype).view(*x.shape[:-1], w.shape[0])
    return straight_through(y, x, w)


def straight_through(y: Tensor, x: Tensor, w: QTensor) -> Tensor:
    """`y`, a product of x's codes, with a gradient that passes `act` and reaches x."""
    return gradients.straight_through(y, x, arguments_of(w)) if needs_gradient(x) else y
