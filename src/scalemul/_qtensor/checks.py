"""What a QTensor's parts must be, since kernels read them by address and widen them by bits."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import TensorFormat, block_of, spelled_out, twin_of
from scalemul._qtensor.grid import row_slices, scale_shape, spread

if TYPE_CHECKING:
    from scalemul._qtensor.tensor import QTensor

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8)


def check_tensor(t: object, operand: str, expected: str = "a torch.Tensor") -> None:
    if not isinstance(t, Tensor):
        raise FormatError(f"{operand} is a {type(t).__name__}; expected {expected}")
    if t.is_nested or t.layout != torch.strided:
        kind = "nested" if t.is_nested else t.layout
        raise FormatError(f"{operand} is a {kind} tensor; expected a strided one")


def check_intact(q: "QTensor", operand: str) -> None:
    """A pytree map can swap the parts for anything, and a kernel would read them by address."""
    for name, part in (("data", q.data), ("scale", q.scale)):
        if type(part).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise FormatError(
                f"{operand}.{name} is a {type(part).__name__}; expected a plain torch.Tensor"
            )
    if q.scale.dtype != torch.float32:
        raise FormatError(f"{operand}.scale has dtype {q.scale.dtype}; expected torch.float32")
    try:
        check_data(q.data, q.format)
        _check_scale(q.scale, q.device)
        _check_scale_shape(q.scale.shape, q.shape, q.format, q._offset)
    except FormatError as error:
        raise FormatError(f"{operand}.{error}") from None


def held_scale(scale: Tensor, data: Tensor, format: TensorFormat) -> Tensor:
    """A caller's scale for `data`, checked, as FP32 and with a dimension for each of `data`'s."""
    _check_scale(scale, data.device)
    fits, block = scale_shape(data.shape, format), block_of(format)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.detach().float().resolve_neg()
    if block == (WHOLE, WHOLE) and scale.numel() == 1 and scale.ndim <= data.ndim:
        return scale.reshape(()).expand(fits)
    # An axis that one block spans may be left out, as in a checkpoint's [N] for a scale a row.
    kept = [count for count, side in zip(fits[-2:], block, strict=True) if side != WHOLE]
    if scale.shape == (*fits[:-2], *kept):
        return scale.reshape(fits)
    _check_scale_shape(scale.shape, data.shape, format)
    return scale


def check_data(data: Tensor, format: TensorFormat) -> None:
    check_tensor(data, "data")
    if data.dtype != format.dtype:
        name = spelled_out(format) if data.dtype == twin_of(format).dtype else format
        raise FormatError(f"data has dtype {data.dtype}; expected {format.dtype} for {name}")
    if data.ndim < 2:
        raise FormatError(f"data has shape {list(data.shape)}; expected [N, K] or a stack of them")


def _check_scale(scale: Tensor, device: torch.device) -> None:
    check_tensor(scale, "scale")
    if scale.dtype not in _SCALE_DTYPES:
        expected = ", ".join(map(str, _SCALE_DTYPES))
        raise FormatError(f"scale has dtype {scale.dtype}; expected one of {expected}")
    if scale.device != device:
        raise FormatError(f"scale is on {scale.device}; expected {device}, where data is")


def _check_scale_shape(
    found: torch.Size, shape: torch.Size, format: TensorFormat, offset: tuple[int, int] = (0, 0)
) -> None:
    if found != (fits := scale_shape(shape, format, offset)):
        raise FormatError(
            f"scale has shape {list(found)}; expected {list(fits)} for {format} data of "
            f"shape {list(shape)}"
        )


def refuse_non_finite_codes(q: "QTensor", operand: str) -> None:
    """Kernels widen codes by moving bits, which would make a NaN finite without a sign of it.

    One under a scale that is not finite is let through, since its results are not finite anyway.
    """
    if (element := FP8_ELEMENTS.get(q.format.element)) is None:  # every INT8 code is a number
        return
    count = torch.zeros((), dtype=torch.int64, device=q.device)
    for rows in row_slices(q.shape):
        is_bad = element.is_not_finite(q._codes(rows, slice(0, q.shape[-1])))
        count += (is_bad & spread(q.scale, q, rows).isfinite()).sum()
    refuse_any(
        count,
        f"{operand} holds NaN{' or Inf' * (q.format.element == 'e5m2')}",
        f"elements; expected finite {q.format.element} codes (not {element.non_finite_codes})",
    )


def refuse_any(count: Tensor, fault: str, places: str) -> None:
    if (
        torch.compiler.is_compiling()
        or count.is_meta
        or is_fake(count)
        or (count.is_cuda and torch.cuda.is_current_stream_capturing())
    ):  # the host cannot read the count here
        torch._assert_async(count == 0, f"{fault} in some of its {places}")
    elif count:
        raise FormatError(f"{fault} in {int(count)} of its {places}")
