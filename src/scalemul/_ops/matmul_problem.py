"""Checks a product's operands and describes them as a Problem."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import TensorFormat, dense_format, stored_shape
from scalemul._formats.tiles import TILE_SIDE
from scalemul._qtensor import PREPARED, STANDARD, QTensor, check_tensor, flattened
from scalemul._qtensor.repacked import PreparedQTensor
from scalemul._selection.overrides import check_kernel_type
from scalemul._selection.problem import Layout, Problem, alignment_of, whole_layout
from scalemul._targets import Target
from scalemul._targets.instruction import check_family
from scalemul._tiled_qtensor import TiledQTensor

Operand = Tensor | QTensor

LARGEST_FP32 = torch.finfo(torch.float32).max


class Names(NamedTuple):
    """What the caller calls the operands, so that errors speak of what it passed."""

    a: str
    b: str
    b_shape: str


LINEAR, MATMUL = Names("x", "w", "[N, K]"), Names("a", "b", "[K, N]")


def check_operand_type(operand: object, name: str) -> None:
    if not isinstance(operand, QTensor):
        check_tensor(operand, name, "a QTensor or a torch.Tensor")


def check_types(a: object, b: Operand, bias: object, out: object, names: Names) -> None:
    check_operand_type(a, names.a)
    check_operand_type(b, names.b)
    if len(b.shape) != 2:
        raise FormatError(f"{names.b} has shape {list(b.shape)}; expected {names.b_shape}")
    for name, optional in (("bias", bias), ("out", out)):
        if optional is not None:
            check_tensor(optional, name)


def check_choice(kernel: object, instruction: object) -> None:
    check_kernel_type(kernel)
    check_family(instruction)


def is_finite_in_fp32(value: Any) -> bool:
    """For an option that is a number, which may be one of NumPy's."""
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        return False
    number = value if isinstance(value, int) else float(value)  # an int may be too large for that
    return -LARGEST_FP32 <= number <= LARGEST_FP32


def check_operands(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    names: Names,
) -> torch.dtype:
    """Checks a[..., K] against b[N, K] and returns the dtype of the result."""
    check_types(a, b, bias, out, names)
    n, k = b.shape
    if not a.shape or a.shape[-1] != k:
        raise FormatError(
            f"{names.a} has shape {list(a.shape)}; expected [..., {k}], since {names.b} has K = {k}"
        )
    check_dense_dtypes({names.a: a, names.b: b, "bias": bias, "out": out})
    check_devices(a, names.a, {names.b: b, "bias": bias, "out": out})
    check_same_dtype(a, b, names.a, names.b)
    if bias is not None and bias.shape != (n,):
        raise FormatError(f"bias has shape {list(bias.shape)}; expected [{n}]")
    return result_dtype(a, b, out, out_dtype, (*a.shape[:-1], n))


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


def matrix_of(a: Operand, m: int, k: int) -> Operand:
    return flattened(a) if isinstance(a, QTensor) else a.reshape(m, k)


def destination_of(out: Tensor | None, m: int, n: int) -> Tensor | None:
    """`out` as the matrix that a kernel writes. With no such view it gets a copy of the result."""
    try:
        return None if out is None else out.view(m, n)
    except RuntimeError:
        return None


def layout_of(matrix: Operand) -> Layout:
    """Of a matrix, or of a stack [E, N, K]."""
    is_stack = len(matrix.shape) == 3 and matrix.shape[0] > 1
    if isinstance(matrix, PreparedQTensor):
        rows, columns = matrix.shape[-2:]
        layout = whole_layout(matrix.format, rows, columns, along_k=not matrix._is_transposed)
        stack_stride = math.prod(stored_shape((rows, columns), matrix.format)) if is_stack else 0
        return replace(layout, packing=PREPARED, stack_stride=stack_stride)
    data = matrix.data if isinstance(matrix, QTensor) else matrix
    offset = matrix._offset if isinstance(matrix, QTensor) else (0, 0)
    if isinstance(matrix, TiledQTensor):
        row_stride = data.stride(0) // TILE_SIDE if len(data) > 1 else matrix.shape[1]
        return Layout((row_stride, 1), alignment_of(data.data_ptr()), offset, is_tiled=True)
    rows, columns = data.shape[-2:]
    # The stride of a dimension of size 1 is arbitrary, and must not sway the choice of kernel.
    column_stride = data.stride(-1) if columns > 1 else 1
    row_stride = data.stride(-2) if rows > 1 else columns
    packing = matrix._packing if isinstance(matrix, QTensor) else STANDARD
    strides, alignment = (row_stride, column_stride), alignment_of(data.data_ptr())
    stack_stride = data.stride(0) if is_stack else 0
    return Layout(strides, alignment, offset, packing=packing, stack_stride=stack_stride)


def format_of(operand: Operand, name: str) -> TensorFormat:
    return operand.format if isinstance(operand, QTensor) else dense_format(operand.dtype, name)


def problem_of(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype,
    target: Target,
    instruction: str | None = None,
) -> Problem:
    """For checked matrices. With no `out`, the result will be new and contiguous."""
    (m, k), n = a.shape, b.shape[0]
    return Problem(
        op="matmul",
        signature=format_signature(a=format_of(a, "a"), b=format_of(b, "b")),
        target=target,
        m=m,
        n=n,
        k=k,
        a=layout_of(a),
        b=layout_of(b),
        out=Layout((n, 1)) if out is None else layout_of(out),
        out_dtype=out_dtype,
        bias_dtype=None if bias is None else bias.dtype,
        instruction=instruction,
    )
