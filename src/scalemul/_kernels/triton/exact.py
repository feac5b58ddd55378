"""The slow way to multiply microscaled operands: a column at a time, in FP64, which holds them all.

A program takes it only for those of its FP32 sums that are not finite.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.folding import e4m3_scales, e8m0_scales
from scalemul._kernels.triton.loaders import along_k, row_scales, tile_pointers
from scalemul._kernels.triton.widening import e2m1_fields, widen_by_bits


@triton.jit
def scaled(sums, w_scale, x_scale):
    """NaN where FP32 is too coarse for the scales' product, so that FP64 does those again."""
    scale = w_scale * x_scale
    is_lost = (tl.abs(scale) < 2.0**-126) & (w_scale != 0) & (x_scale != 0)
    return tl.where(is_lost & (sums != 0), float("nan"), sums * scale)


@triton.jit
def are_finite(sums):
    return tl.sum(sums * 0.0) == 0.0


@triton.jit
def _scale_values(held, HOW: tl.constexpr):
    if HOW.scale == "e8m0":
        values = e8m0_scales(held)
    elif HOW.scale == "e4m3":
        values = e4m3_scales(held)
    else:
        values = held
    return values.to(tl.float64)


@triton.jit
def _column(matrix, scales, rows, column, tile, HOW: tl.constexpr):
    """The operand's values in one column of K, which lies in K tile number `tile`."""
    at, _ = tile_pointers(matrix, rows // HOW.rows_per_byte, column // HOW.k_per_byte, 16, HOW)
    values = tl.load(at)
    if HOW.element == "e2m1":
        even, odd = e2m1_fields(values, tl.float16)
        index = column if HOW.k_per_byte == 2 else rows
        values = tl.where(index % 2 == 0, even, odd) * 2.0**14
    elif HOW.scale is not None:
        values = widen_by_bits(values, tl.float32, tl.constexpr(HOW.element))
    values = values.to(tl.float32).to(tl.float64)
    if HOW.scale is not None:
        position = tile if HOW.scaled_at == "tile" else column
        values *= _scale_values(tl.load(along_k(row_scales(scales, rows), scales, position)), HOW)
    if HOW.scale == "e4m3":
        values *= tl.load(scales.global_scale).to(tl.float64)
    return values


@triton.jit
def exact_sums(
    x,
    w,
    x_scales,
    w_scales,
    tokens,
    rows,
    first,
    end,
    k,
    lead_in,
    TILE_K: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
):
    """Over K tiles `first` to `end`, for `tokens` and `rows` that all lie inside the operands."""
    sums = tl.zeros((rows.shape[0], tokens.shape[1]), tl.float64)
    start = tl.maximum(tl.cast(first, tl.int64) * TILE_K - lead_in, 0)
    for column in range(start, tl.minimum(tl.cast(end, tl.int64) * TILE_K - lead_in, k)):
        tile = (column + lead_in) // TILE_K
        w_values = _column(w, w_scales, rows, column, tile, W)
        sums += w_values * _column(x, x_scales, tokens, column, tile, X)
    return sums.to(tl.float32)
