"""The portable kernels' body: a schedule picks a tile, a step consumes K, an epilogue stores.

The weight is the left operand, as in the tuned kernels: it is widened in registers, and the tokens
may be few.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.loaders import ready_for_dot, scale_at, scale_pointers, tile_pointers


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
def epilogue(sums, out, bias, tokens, rows, m, n):
    """Adds the bias and stores. `tokens` and `rows` broadcast to the shape of `sums`."""
    if bias is not None:
        sums += tl.load(bias.pointer + rows * bias.stride, mask=rows < n).to(tl.float32)
    pointers = out.pointer + tokens * out.row_stride + rows * out.column_stride
    tl.store(pointers, sums.to(out.pointer.dtype.element_ty), mask=(tokens < m) & (rows < n))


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
        w_scale_at = scale_pointers(w_scales, first_row, rows, n, W)
    if x_scales is not None:
        x_scale_at = scale_pointers(x_scales, first_token, tokens, m, X)

    # K is cut where the scale blocks are, so the first tile may begin before column 0.
    split, tiles = tl.program_id(1), tl.cdiv(k + lead_in, TILE_K)
    first, end = tiles * split // tl.num_programs(1), tiles * (split + 1) // tl.num_programs(1)
    columns = tl.cast(first, tl.int64) * TILE_K - lead_in + tl.arange(0, TILE_K)
    w_at, w_advance = tile_pointers(w, rows, columns[None, :], TILE_K, W)
    x_at, x_advance = tile_pointers(x, tokens, columns[:, None], TILE_K, X)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    overlap_with_neighbours(EARLY_START)
    for tile in range(first, end):
        w_mask, x_mask = rows < n, tokens < m
        if RAGGED_K:
            inside = (columns >= 0) & (columns < k)
            w_mask, x_mask = w_mask & inside[None, :], x_mask & inside[:, None]
        w_tile, x_tile = tl.load(w_at, w_mask, other=0.0), tl.load(x_at, x_mask, other=0.0)
        w_at += w_advance
        x_at += x_advance
        scale = scale_at("tile", w_scale_at, w_scales, tile, W)
        scale *= scale_at("tile", x_scale_at, x_scales, tile, X)
        w_tile = ready_for_dot(w_tile, w_scale_at, w_scales, columns[None, :], k, WIDEN, W)
        x_tile = ready_for_dot(x_tile, x_scale_at, x_scales, columns[:, None], k, WIDEN, X)
        sums = STEP(sums, w_tile, x_tile, scale, W, X)
        columns += TILE_K

    w_scale = scale_at("end", w_scale_at, w_scales, 0, W)
    sums *= w_scale * scale_at("end", x_scale_at, x_scales, 0, X)
    skip = split.to(tl.int64) * m
    epilogue(sums, out, bias, skip + tokens, rows, skip + m, n)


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
