"""The slow way to multiply microscaled operands: a column at a time, in FP64, which holds them all.

A program takes it only for those of its FP32 sums that are not finite.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.folding import e4m3_scales, e8m0_scales
from scalemul._kernels.triton.loaders import along_k, row_scales, source_rows, tile_pointers
from scalemul._kernels.triton.widening import e2m1_fields, widen_by_bits

EXACT_TOKENS = tl.constexpr(16)  # so few that FP64 sums take no registers from the main loop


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
    begin,
    end,
    lead_in,
    TILE_K: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
):
    """Over columns `begin` to `end`, for `tokens` and `rows` that all lie inside the operands."""
    sums = tl.zeros((rows.shape[0], tokens.shape[1]), tl.float64)
    for column in range(tl.cast(begin, tl.int64), end):
        tile = (column + lead_in) // TILE_K
        w_values = _column(w, w_scales, rows, column, tile, W)
        sums += w_values * _column(x, x_scales, tokens, column, tile, X)
    return sums.to(tl.float32)


@triton.jit
def mended(
    sums,
    x,
    w,
    x_scales,
    w_scales,
    sources,
    first_token,
    m,
    rows,
    span,
    lead_in,
    TILE_K: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
):
    """Does the sums again that are not finite, before an activation can hide that they were."""
    ROWS: tl.constexpr = sums.shape[0]
    TOKENS: tl.constexpr = sums.shape[1]
    if W.k_per_scale + X.k_per_scale > 0:  # noqa: SIM102 - this one is settled as it compiles
        if not are_finite(sums):
            for few in range(tl.cdiv(tl.minimum(m - first_token, TOKENS), EXACT_TOKENS)):
                is_among = tl.arange(0, TOKENS)[None, :] // EXACT_TOKENS == few
                if not are_finite(tl.where(is_among, sums, 0.0)):
                    tokens = first_token + few * EXACT_TOKENS + tl.arange(0, EXACT_TOKENS)
                    inside = source_rows(sources, tokens, m)[None, :], rows[:, None]
                    along = span.begin, span.end, lead_in
                    exact = exact_sums(x, w, x_scales, w_scales, *inside, *along, TILE_K, X, W)
                    exact = exact[:, None, :].broadcast_to(
                        ROWS, TOKENS // EXACT_TOKENS, EXACT_TOKENS
                    )
                    is_lost = is_among & ~(tl.abs(sums) < float("inf"))
                    sums = tl.where(is_lost, exact.reshape(ROWS, TOKENS), sums)
    return sums
