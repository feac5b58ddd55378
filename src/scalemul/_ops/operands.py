"""An operand as selection sees it: a matrix or a stack, with a format and a layout."""

import math
from dataclasses import replace

from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat, dense_format, stored_shape
from scalemul._formats.tiles import TILE_SIDE
from scalemul._qtensor import PREPARED, STANDARD, QTensor, flattened
from scalemul._qtensor.repacked import PreparedQTensor
from scalemul._selection.problem import Layout, alignment_of, whole_layout
from scalemul._tiled_qtensor import TiledQTensor

Operand = Tensor | QTensor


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
