"""Turns the scales that a caller has into those that a QTensor holds."""

from numbers import Real

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.microscaling import E4M3_NAN, scale_values
from scalemul._formats.swizzle import SCALE_LAYOUTS, swizzled_shape
from scalemul._formats.tensor_format import (
    TensorFormat,
    block_of,
    has_global_scale,
    is_microscaled,
    long_axis,
)
from scalemul._qtensor.checks import check_part, check_scale_shape, refuse_any
from scalemul._qtensor.grid import scale_shape

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SMALLEST_FP32, _LARGEST_FP32 = 2.0**-149, torch.finfo(torch.float32).max


def held_scale(
    scale: Tensor, shape: torch.Size, device: torch.device, format: TensorFormat
) -> Tensor:
    """For values of `shape`: checked, in the format's scale type, with as many dimensions."""
    scale = in_scale_type(scale, device, format)
    fits, block = scale_shape(shape, format), block_of(format)
    if block == (WHOLE, WHOLE) and scale.numel() == 1 and scale.ndim <= len(shape):
        return scale.reshape(()).expand(fits)
    # An axis that one block spans may be left out, as in a checkpoint's [N] for a scale a row.
    kept = [count for count, side in zip(fits[-2:], block, strict=True) if side != WHOLE]
    if scale.shape == (*fits[:-2], *kept):
        return scale.reshape(fits)
    check_scale_shape(scale.shape, shape, format)
    return scale


def swizzled_scale_shape(shape: torch.Size, format: TensorFormat) -> tuple[int, ...]:
    *stack, rows, columns = scale_shape(shape, format)
    return swizzled_shape(
        (*stack, *((rows, columns) if long_axis(format) == -1 else (columns, rows)))
    )


def held_swizzled_scale(
    scale: Tensor, shape: torch.Size, device: torch.device, format: TensorFormat
) -> Tensor:
    """Libraries give these bytes many shapes, so only their count is checked."""
    scale, fits = in_scale_type(scale, device, format), swizzled_scale_shape(shape, format)
    if scale.numel() != torch.Size(fits).numel():
        raise FormatError(
            f"scale has shape {list(scale.shape)}; expected {list(fits)}, or as many elements, for "
            f"swizzled {format} data of shape {list(shape)}"
        )
    return scale.contiguous().view(fits)


def is_swizzled(scale_layout: object, format: TensorFormat) -> bool:
    """Checks the argument too."""
    if not isinstance(scale_layout, str) or scale_layout not in SCALE_LAYOUTS:
        raise FormatError(f"scale_layout is {scale_layout!r}; expected 'linear' or 'swizzled'")
    if scale_layout == "swizzled" and not is_microscaled(format):
        raise FormatError(
            f"scale_layout is 'swizzled'; expected 'linear' for {format}, whose scales are FP32"
        )
    return scale_layout == "swizzled"


def held_global_scale(
    given: Tensor | float | None, shape: torch.Size, device: torch.device, format: TensorFormat
) -> Tensor | None:
    """FP32, of shape [] or with an entry for each matrix of a stack."""
    if not has_global_scale(format):
        if given is not None:
            raise FormatError(f"global_scale is given; expected None for {format}, which has none")
        return None
    if isinstance(given, int | float | Real) and not isinstance(given, bool):
        given = given if isinstance(given, int | float) else float(given)
        if not abs(given) <= _LARGEST_FP32 or 0 < abs(given) < _SMALLEST_FP32:
            raise FormatError(f"global_scale is {given!r}; expected a number in the range of FP32")
        return torch.ones((), dtype=torch.float32, device=device) * given
    if not isinstance(given, Tensor):
        found = "None" if given is None else f"a {type(given).__name__}"
        raise FormatError(
            f"global_scale is {found}; expected the number or tensor that multiplies all of this "
            f"{format} tensor's block scales"
        )
    check_part(given, "global_scale", _FLOATS, device)
    given, stack = given.detach().float().resolve_neg(), shape[:-2]
    if given.numel() == 1 and given.ndim <= len(shape):
        return given.reshape(())
    if given.shape not in (stack, (*stack, 1), (*stack, 1, 1)):
        each = f" or {list(stack)}, one for each matrix" * bool(stack)
        raise FormatError(f"global_scale has shape {list(given.shape)}; expected []{each}")
    return given.reshape(stack)


def in_scale_type(scale: Tensor, device: torch.device, format: TensorFormat) -> Tensor:
    assert format.scale is not None
    held = format.scale.dtype
    if held == torch.float8_e4m3fn and getattr(scale, "dtype", None) == torch.uint8:
        raise FormatError(
            f"scale has dtype torch.uint8, which means an exponent; expected {held} for {format}. "
            f"If these are e4m3 bytes, pass scale.view({held})"
        )
    other = held if held == torch.float8_e4m3fn else torch.uint8
    check_part(scale, "scale", (*_FLOATS, torch.float8_e8m0fnu, other), device)
    scale = scale.detach().resolve_neg()
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if held == torch.float32:
        return scale_values(scale)
    if scale.dtype != held:
        scale = _exactly_as(scale_values(scale), held, format)
    if held == torch.float8_e4m3fn:
        refuse_signed_scales(scale, "scale")
    return scale


def _exactly_as(values: Tensor, dtype: torch.dtype, format: TensorFormat) -> Tensor:
    if dtype == torch.float8_e8m0fnu:
        scale = (values.view(torch.int32) >> 23).to(torch.uint8).view(dtype)
        expected = "powers of two from 2^-127 to 2^127"
    else:
        scale, expected = values.to(dtype), "values that e4m3 holds"
    differs = (scale_values(scale) != values) & ~values.isnan()
    refuse_any(
        differs.sum(), "scale would be rounded", f"entries; expected {expected} for {format}"
    )
    return scale


def refuse_signed_scales(scale: Tensor, operand: str) -> None:
    """Tensor cores read an e4m3 scale as unsigned, and so do the kernels that stand in for them."""
    codes = scale.view(torch.uint8)
    is_signed = (codes > E4M3_NAN) & (codes != 0xFF)  # a NaN stays one
    refuse_any(is_signed.sum(), f"{operand} has a minus sign", "entries; expected none")
