"""Stores a tile of results as codes and scales, by the quantizers' own functions."""

import triton
import triton.language as tl

from scalemul._kernels.quantize.body import produce
from scalemul._kernels.quantize.microscaled import produce_microscaled
from scalemul._kernels.quantize.operands import Grid, MicroOutput, Origin, Output, Sides, Strides
from scalemul._kernels.triton.widening import as_dtype


@triton.jit
def store_quantized(
    values,
    codes,
    scales,
    first_token,
    first_column,
    m,
    n,
    rule,
    HOW: tl.constexpr,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
):
    """`values` is [columns, tokens], and holds whole blocks."""
    COLUMNS: tl.constexpr = values.shape[0]
    TOKENS: tl.constexpr = values.shape[1]
    is_inside = first_column + tl.arange(0, COLUMNS)[:, None] < n
    values = tl.where(is_inside, values, 0.0).to(as_dtype(HOW.rounded_to)).to(tl.float32).T
    corner, buffers = (0, first_token, first_column), (codes.pointer, scales.pointer)
    code_strides = Strides(0, codes.row_stride, codes.column_stride)
    scale_strides = Strides(0, scales.row_stride, scales.column_stride)
    # Triton makes tensors of the constants in a tuple that is assigned, so the rest are not.
    if HOW.scale == "fp32":
        produce(
            values,
            corner,
            Grid(Sides(m, n), Sides(TOKENS, COLUMNS), Sides(0, 0), False),
            buffers,
            Output(
                code_strides,
                Sides(m, n),
                scale_strides,
                Sides(1, HOW.side),
                Sides(1, HOW.side),
                Origin(Strides(0, 0, 0), 0, 0, 0),
                False,
            ),
            rule,
            ENCODE,
            CODEC,
        )
    else:
        produce_microscaled(
            values,
            None,
            corner,
            Grid(Sides(m, n), Sides(TOKENS, COLUMNS), Sides(0, 0), False),
            buffers,
            MicroOutput(
                code_strides,
                Sides(m, n // HOW.per_byte),
                Sides(TOKENS, COLUMNS // HOW.per_byte),
                scale_strides,
                Sides(1, HOW.side),
            ),
            rule,
            ENCODE,
            CODEC,
        )
