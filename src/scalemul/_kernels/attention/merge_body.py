"""Joins two partial results of attention. A program makes a few rows."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from scalemul._kernels.attention.rows_body import band_and_place, rows_of, starts_of
from scalemul._kernels.triton.body import overlap_with_neighbours

NO_KEYS = tl.constexpr(float("-inf"))


@triton.jit
def scalemul_merge(
    out_a,
    out_b,
    lse_a,
    lse_b,
    out,
    lse,
    lse_a_token_stride,
    lse_a_head_stride,
    lse_b_token_stride,
    lse_b_head_stride,
    a_strides,
    b_strides,
    tokens,
    heads,
    programs_in_band,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    band, place = band_and_place(programs_in_band)
    token, head, exists = rows_of(band, place, tokens, heads, ROWS)
    out_a, out_b = (
        starts_of(out_a, a_strides, token, head),
        starts_of(out_b, b_strides, token, head),
    )
    row = token * heads + head
    overlap_with_neighbours(EARLY_START)

    a = tl.load(lse_a + token * lse_a_token_stride + head * lse_a_head_stride, exists, other=0.0)
    b = tl.load(lse_b + token * lse_b_token_stride + head * lse_b_head_stride, exists, other=0.0)
    peak = tl.maximum(a, b)
    peak = tl.where(peak == NO_KEYS, 0.0, peak)
    weight_a, weight_b = tl.exp(a - peak), tl.exp(b - peak)
    total = weight_a + weight_b
    for first in range(0, DIM, COLUMNS):
        columns = (first + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
        inside = exists[:, None] & (columns < DIM)
        x = tl.load(out_a[:, None] + columns * a_strides.column, inside).to(tl.float32)
        y = tl.load(out_b[:, None] + columns * b_strides.column, inside).to(tl.float32)
        x = tl.where(a[:, None] == NO_KEYS, 0.0, x * (weight_a / total)[:, None])
        y = tl.where(b[:, None] == NO_KEYS, 0.0, y * (weight_b / total)[:, None])
        tl.store(out + row[:, None] * DIM + columns, x + y, inside)
    tl.store(lse + row, peak + tl.log(total), exists)
