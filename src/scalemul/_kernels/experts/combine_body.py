"""The weighted sum of a token's rows. A program makes a few hundred columns of one token."""

import triton
import triton.language as tl

from scalemul._kernels.triton.body import overlap_with_neighbours


@triton.jit
def scalemul_combine(
    y,
    positions,
    weights,
    token_stride,
    choice_stride,
    out,
    out_row_stride,
    out_column_stride,
    width,
    TOP_K: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    pieces = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // pieces).to(tl.int64)
    columns = (tl.program_id(0) % pieces).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    positions += token * TOP_K
    weights += token * token_stride
    total = tl.zeros((COLUMNS,), tl.float32)
    overlap_with_neighbours(EARLY_START)

    for first in range(0, TOP_K, IN_FLIGHT):
        # Three loops, so that no load waits for another of its kind.
        rows, factors, values = (), (), ()
        for j in tl.static_range(IN_FLIGHT):
            exists = first + j < TOP_K
            rows += (tl.load(positions + first + j, exists, other=-1),)
            factors += (tl.load(weights + (first + j) * choice_stride, exists),)
        for j in tl.static_range(IN_FLIGHT):
            at, wanted = y + rows[j].to(tl.int64) * width + columns, inside & (rows[j] >= 0)
            values += (tl.load(at, wanted, other=0.0, eviction_policy="evict_first"),)
        for j in tl.static_range(IN_FLIGHT):
            factor = tl.where(rows[j] >= 0, factors[j].to(tl.float32), 0.0)
            total += factor * values[j].to(tl.float32)
    tl.store(out + token * out_row_stride + columns * out_column_stride, total, inside)
