"""The portable kernels' body: a schedule picks a tile, a step consumes K, an epilogue stores.

The weight is the left operand, as in the tuned kernels: it is widened in registers, and the tokens
may be few.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.exact import EXACT_TOKENS, are_finite, exact_sums
from scalemul._kernels.triton.loaders import run_reader
from scalemul._kernels.triton.main_loop import add_tiles, tile_start, with_last_scales
from scalemul._kernels.triton.operands import Span
from scalemul._kernels.triton.schedules import dense_schedule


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
    HAS_EDGES: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """Axis 1 of the grid splits K. Split `s` writes its sums to rows `s * m` onwards of `out`."""
    first_token, first_row = dense_schedule(tl.program_id(0), m, n, TOKENS, ROWS, BAND)
    tokens = first_token + tl.arange(0, TOKENS)[None, :]
    rows = first_row + tl.arange(0, ROWS)[:, None]
    split, tiles = tl.program_id(1), tl.cdiv(k + lead_in, TILE_K)
    first, end = tiles * split // tl.num_programs(1), tiles * (split + 1) // tl.num_programs(1)
    start = tile_start(first, lead_in, TILE_K)
    w_reader = run_reader(w, w_scales, first_row, n, start, ROWS, TILE_K, 1, W)
    x_reader = run_reader(x, x_scales, first_token, m, start, TOKENS, TILE_K, 0, X)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    overlap_with_neighbours(EARLY_START)
    sums = add_tiles(
        sums, x_reader, w_reader, x_scales, w_scales, first, end, 1, Span(0, k, k), lead_in,
        STEP, WIDEN, X, W, TILE_K, HAS_EDGES,
    )  # fmt: skip
    sums = with_last_scales(sums, x_reader, w_reader, x_scales, w_scales, X, W)
    skip = split.to(tl.int64) * m
    epilogue(sums, out, bias, skip + tokens, rows, skip + m, n)
    if W.k_per_scale + X.k_per_scale > 0:  # noqa: SIM102 - this one is settled as it compiles
        if not are_finite(sums):  # nor are the inputs, or byte scales have left FP32's range
            tl.debug_barrier()  # other threads read what was just stored
            for token in range(first_token, tl.minimum(first_token + TOKENS, m), EXACT_TOKENS):
                few = token + tl.arange(0, EXACT_TOKENS)[None, :]
                at, is_inside = _outputs_at(out, skip + few, rows, skip + m, n)
                stored = tl.load(at, is_inside, other=0.0, volatile=True).to(tl.float32)
                if not are_finite(stored):  # finite outputs keep their bits, whatever is near them
                    inside = tl.minimum(few, m - 1), tl.minimum(rows, n - 1)
                    stop = tl.minimum(tile_start(end, lead_in, TILE_K), k)
                    along = tl.maximum(start, 0), stop, lead_in
                    exact = exact_sums(x, w, x_scales, w_scales, *inside, *along, TILE_K, X, W)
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
