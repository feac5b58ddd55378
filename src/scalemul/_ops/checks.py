"""The checks of operands and options that several ops share."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import dense_format
from scalemul._ops.operands import Operand
from scalemul._qtensor import QTensor, check_tensor
from scalemul._selection.described_experts import MAX_ROWS
from scalemul._selection.overrides import check_kernel_type
from scalemul._targets.instruction import check_family

LARGEST_FP32 = torch.finfo(torch.float32).max


def check_operand_type(operand: object, name: str) -> None:
    if not isinstance(operand, QTensor):
        check_tensor(operand, name, "a QTensor or a torch.Tensor")


def check_choice(kernel: object, instruction: object) -> None:
    check_kernel_type(kernel)
    check_family(instruction)


def is_finite_in_fp32(value: Any) -> bool:
    """For an option that is a number, which may be one of NumPy's."""
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        return False
    number = value if isinstance(value, int) else float(value)  # an int may be too large for that
    return -LARGEST_FP32 <= number <= LARGEST_FP32


def check_dense_dtypes(operands: dict[str, Operand | None]) -> None:
    for name, operand in operands.items():
        if isinstance(operand, Tensor):
            dense_format(operand.dtype, name)


def check_devices(a: Operand, a_name: str, others: dict[str, Operand | None]) -> None:
    for name, operand in others.items():
        if operand is not None and operand.device != a.device:
            raise FormatError(
                f"{name} is on {operand.device}; expected {a.device}, where {a_name} is"
            )


def check_same_dtype(a: Operand, b: Operand, a_name: str, b_name: str) -> None:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and b.dtype != a.dtype:
        raise FormatError(f"{b_name} has dtype {b.dtype}; expected {a.dtype}, as {a_name} has")


def result_dtype(
    a: Operand,
    b: Operand,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    shape: tuple[int, ...],
) -> torch.dtype:
    """It also checks `out` against the result's `shape`."""
    if out_dtype is not None:
        dense_format(out_dtype, "the result (out_dtype)")
    if out is None:
        dense = a if isinstance(a, Tensor) else b
        return out_dtype or (dense.dtype if isinstance(dense, Tensor) else torch.bfloat16)
    if out.shape != shape:
        raise FormatError(f"out has shape {list(out.shape)}; expected {list(shape)}")
    if out_dtype not in (None, out.dtype):
        raise FormatError(f"out has dtype {out.dtype}; expected out_dtype, {out_dtype}")
    return out.dtype


def is_past_int32(count: int) -> bool:
    """A trace is not asked, since that would bound its dynamic size. The op checks when it runs."""
    return not torch.compiler.is_compiling() and count > MAX_ROWS


def check_writable(out: Tensor, name: str = "out") -> None:
    """Refuses a tensor in which two elements could share an address."""
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach and out.numel():
            raise FormatError(
                f"{name} has strides {list(out.stride())} for shape {list(out.shape)}; expected "
                "elements that do not overlap"
            )
        reach += stride * (size - 1)
