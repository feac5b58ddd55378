"""The portable kernels' body: a schedule picks a tile, a step consumes K, an epilogue stores.

The weight is the left operand, as in the tuned kernels: it is widened in registers, and the tokens
may be few.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.exact import are_finite, exact_sums, scaled
from scalemul._kernels.triton.loaders import (
    inside_k,
    last_scale,
    ready_for_dot,
    scale_bytes,
    scale_pointers,
    stored_span,
    tile_pointers,
    tile_scale,
)

EXACT_TOKENS = tl.constexpr(16)  # so few that FP64 sums take no registers from the main loop


@triton.jit
def dense_schedule(m, n, TOKENS: tl.constexpr, ROWS: tl.constexpr, BAND: tl.constexpr):
    """This program's first token and row. A band of token tiles stays in L2 as the rows go by."""
    per_band = BAND * tl.cdiv(n, ROWS)
    band_start = tl.program_id(0) // per_band * BAND
    within = tl.program_id(0) % per_band
    height = tl.minimum(BAND, tl.cdiv(m, TOKENS) - band_start)
    first_token = (band_start + within % height).to(tl.int64) * TOKENS
    return first_token, (within // height).to(tl.int64) * ROWS


@triton.jit
def _outputs_at(out, tokens, rows, m, n):
    pointers = out.pointer + tokens * out.row_stride + rows * out.column_stride
    return pointers, (tokens < m) & (rows < n)


@triton.jit
def epilogue(sums, out, bias, tokens, rows, m, n, only=None):
    """Adds the bias and stores. `tokens` and `rows` broadcast to the shape of `sums`."""
    if bias is not None:
        sums += tl.load(bias.pointer + rows * bias.stride, mask=rows < n).to(tl.float32)
    pointers, mask = _outputs_at(out, tokens, rows, m, n)
    if only is not None:
        mask = mask & only
    tl.store(pointers, sums.to(out.pointer.dtype.element_ty), mask=mask)


@triton.jit
def overlap_with_neighbours(EARLY_START: tl.constexpr):
    """Programmatic dependent launch: nothing may be read or written before this."""
    if EARLY_START:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit(repr=lambda variant: variant.constants["NAME"])
def scalemul_portable(
    x,
    w,
    x_scales,
    w_scales,
    bias,
    out,
    m,
    n,
    k,
    lead_in,
    NAME: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    BAND: tl.constexpr,
    RAGGED_K: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """Axis 1 of the grid splits K. Split `s` writes its sums to rows `s * m` onwards of `out`."""
    first_token, first_row = dense_schedule(m, n, TOKENS, ROWS, BAND)
    tokens = first_token + tl.arange(0, TOKENS)[None, :]
    rows = first_row + tl.arange(0, ROWS)[:, None]
    w_scale_at = None
    x_scale_at = None
    if w_scales is not None:
        w_scale_at = scale_pointers(w_scales, first_row, rows, n, ROWS, W)
    if x_scales is not None:
        x_scale_at = scale_pointers(x_scales, first_token, tokens, m, TOKENS, X)

    # K is cut where the scale blocks are, so the first tile may begin before column 0.
    split, tiles = tl.program_id(1), tl.cdiv(k + lead_in, TILE_K)
    first, end = tiles * split // tl.num_programs(1), tiles * (split + 1) // tl.num_programs(1)
    start = tl.cast(first, tl.int64) * TILE_K - lead_in
    w_rows = stored_span(first_row, ROWS, W.rows_per_byte)[:, None]
    x_rows = stored_span(first_token, TOKENS, X.rows_per_byte)[None, :]
    w_columns = stored_span(start, TILE_K, W.k_per_byte)[None, :]
    x_columns = stored_span(start, TILE_K, X.k_per_byte)[:, None]
    w_at, w_advance = tile_pointers(w, w_rows, w_columns, TILE_K // W.k_per_byte, W)
    x_at, x_advance = tile_pointers(x, x_rows, x_columns, TILE_K // X.k_per_byte, X)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    overlap_with_neighbours(EARLY_START)
    # Triton does not load single bytes ahead of their use, so the loop does.
    w_next = scale_bytes(w_scale_at, w_scales, start, k, TILE_K, W)
    x_next = scale_bytes(x_scale_at, x_scales, start, k, TILE_K, X)
    for tile in range(first, end):
        w_mask, x_mask = w_rows < n // W.rows_per_byte, x_rows < m // X.rows_per_byte
        if RAGGED_K:
            w_mask = w_mask & inside_k(start, k, TILE_K, W)[None, :]
            x_mask = x_mask & inside_k(start, k, TILE_K, X)[:, None]
        w_tile, x_tile = tl.load(w_at, w_mask, other=0.0), tl.load(x_at, x_mask, other=0.0)
        w_at += w_advance
        x_at += x_advance
        w_held, x_held, columns = w_next, x_next, start + tl.arange(0, TILE_K)
        start += TILE_K
        w_next = scale_bytes(w_scale_at, w_scales, start, k, TILE_K, W)
        x_next = scale_bytes(x_scale_at, x_scales, start, k, TILE_K, X)
        scale = tile_scale(w_held, w_scale_at, w_scales, tile, 1, W)
        scale *= tile_scale(x_held, x_scale_at, x_scales, tile, 0, X)
        w_ready = ready_for_dot(w_tile, w_held, w_scale_at, w_scales, columns[None, :], k, WIDEN, W)
        x_ready = ready_for_dot(x_tile, x_held, x_scale_at, x_scales, columns[:, None], k, WIDEN, X)
        sums = STEP(sums, w_ready, x_ready, scale, W, X)

    w_scale, x_scale = last_scale(w_scale_at, w_scales, W), last_scale(x_scale_at, x_scales, X)
    skip = split.to(tl.int64) * m
    if W.k_per_scale + X.k_per_scale == 0:
        epilogue(sums * (w_scale * x_scale), out, bias, skip + tokens, rows, skip + m, n)
    else:
        sums = scaled(sums, w_scale, x_scale)
        epilogue(sums, out, bias, skip + tokens, rows, skip + m, n)
        if not are_finite(sums):  # nor are the inputs, or byte scales have left FP32's range
            tl.debug_barrier()  # other threads read what was just stored
            for token in range(first_token, tl.minimum(first_token + TOKENS, m), EXACT_TOKENS):
                few = token + tl.arange(0, EXACT_TOKENS)[None, :]
                at, is_inside = _outputs_at(out, skip + few, rows, skip + m, n)
                stored = tl.load(at, is_inside, other=0.0, volatile=True).to(tl.float32)
                if not are_finite(stored):  # finite outputs keep their bits, whatever is near them
                    inside = tl.minimum(few, m - 1), tl.minimum(rows, n - 1)
                    exact = exact_sums(
                        x, w, x_scales, w_scales, *inside, first, end, k, lead_in, TILE_K, X, W
                    )
                    is_lost = ~(tl.abs(stored) < float("inf"))
                    epilogue(exact, out, bias, skip + few, rows, skip + m, n, is_lost)


@triton.jit
def scalemul_sum_splits(
    parts, bias, out, m, n, SPLITS: tl.constexpr, ROWS: tl.constexpr, EARLY_START: tl.constexpr
):
    """Adds the splits' FP32 sums in order of K."""
    token = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS,), tl.float32)
    overlap_with_neighbours(EARLY_START)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + (split * m + token) * n + rows, mask=rows < n)
    epilogue(sums, out, bias, token, rows, m, n)
