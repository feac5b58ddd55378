"""What a QTensor's parts must be, since kernels read them by address and widen them by bits."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from scalemul._errors import FormatError
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.microscaling import scale_values
from scalemul._formats.tensor_format import TensorFormat, has_global_scale, spelled_out, twin_of
from scalemul._qtensor.grid import row_slices, scale_shape, spread

if TYPE_CHECKING:
    from scalemul._qtensor.tensor import QTensor


def check_tensor(t: object, operand: str, expected: str = "a torch.Tensor") -> None:
    if not isinstance(t, Tensor):
        raise FormatError(f"{operand} is a {type(t).__name__}; expected {expected}")
    if t.is_nested or t.layout != torch.strided:
        kind = "nested" if t.is_nested else t.layout
        raise FormatError(f"{operand} is a {kind} tensor; expected a strided one")


def check_intact(q: "QTensor", operand: str) -> None:
    """A pytree map can swap the parts for anything, and a kernel would read them by address."""
    for name, part in zip(("data", "scale", "global_scale"), q._parts, strict=False):
        if type(part).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise FormatError(
                f"{operand}.{name} is a {type(part).__name__}; expected a plain torch.Tensor"
            )
    try:
        q._check_held()
        if has_global_scale(q.format):
            check_part(q.global_scale, "global_scale", (torch.float32,), q.device)
            if (found := q._parts[2].shape) not in ((), q.shape[:-2]):
                each = f" or {list(q.shape[:-2])}" * (len(q.shape) > 2)
                raise FormatError(f"global_scale has shape {list(found)}; expected []{each}")
    except FormatError as error:
        raise FormatError(f"{operand}.{error}") from None


def check_data(data: Tensor, format: TensorFormat) -> None:
    check_tensor(data, "data")
    if data.dtype != format.dtype:
        name = spelled_out(format) if data.dtype == twin_of(format).dtype else format
        raise FormatError(f"data has dtype {data.dtype}; expected {format.dtype} for {name}")
    if data.ndim < 2:
        raise FormatError(f"data has shape {list(data.shape)}; expected [N, K] or a stack of them")


def check_part(t: Any, name: str, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    check_tensor(t, name)
    if t.dtype not in dtypes:
        expected = "one of " * (len(dtypes) > 1) + ", ".join(map(str, dtypes))
        raise FormatError(f"{name} has dtype {t.dtype}; expected {expected}")
    if t.device != device:
        raise FormatError(f"{name} is on {t.device}; expected {device}, where data is")


def check_contiguous(t: Tensor, name: str, shape: tuple[int, ...]) -> None:
    if t.shape != shape or not t.is_contiguous():
        raise FormatError(
            f"{name} has shape {list(t.shape)} and strides {list(t.stride())}; expected a "
            f"contiguous {list(shape)}"
        )


def check_scale_shape(
    found: torch.Size, shape: torch.Size, format: TensorFormat, offset: tuple[int, int] = (0, 0)
) -> None:
    if found != (fits := scale_shape(shape, format, offset)):
        raise FormatError(
            f"scale has shape {list(found)}; expected {list(fits)} for {format} data of "
            f"shape {list(shape)}"
        )


def narrowed_start(shape: torch.Size, dim: int, start: int, length: int) -> int:
    """Checks the arguments of `narrow`, and counts a negative start from the end."""
    for name, index in (("dim", dim), ("start", start), ("length", length)):
        if not isinstance(index, int | torch.SymInt):
            raise FormatError(f"{name} is {index!r}; expected an int")
    if not -len(shape) <= dim < len(shape):
        raise FormatError(f"dim is {dim}; expected {-len(shape)} to {len(shape) - 1}")
    size = shape[dim]
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise FormatError(
            f"start is {start} and length is {length}; expected a range within {size}"
        )
    return first


def refuse_non_finite_codes(q: "QTensor", operand: str) -> None:
    """Kernels widen codes by moving bits, which would make a NaN finite without a sign of it.

    One under a scale that is not finite is let through, since its results are not finite anyway.
    """
    if (element := FP8_ELEMENTS.get(q.format.element)) is None:  # every other code is a number
        return
    count, is_used = (
        torch.zeros((), dtype=torch.int64, device=q.device),
        scale_values(q.scale).isfinite(),
    )
    for rows in row_slices(q.shape):
        is_bad = element.is_not_finite(q._codes(rows, slice(0, q.shape[-1])))
        count += (is_bad & spread(is_used, q, rows)).sum()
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
