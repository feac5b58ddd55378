"""The portable body under the ragged schedules: groups of rows, and groups of K."""

import triton
import triton.language as tl

from scalemul._kernels.triton.body import epilogue, overlap_with_neighbours
from scalemul._kernels.triton.exact import mended
from scalemul._kernels.triton.gating import activated, gated_rows
from scalemul._kernels.triton.loaders import moved_on, picked_reader, run_reader, source_rows
from scalemul._kernels.triton.main_loop import add_tiles, tile_start, with_last_scales
from scalemul._kernels.triton.operands import Matrix, Scales, Span
from scalemul._kernels.triton.requantizing import store_quantized
from scalemul._kernels.triton.schedules import ragged_k_schedule, ragged_rows_schedule


@triton.jit
def _matrix_of(stack, offset):
    return Matrix(stack.pointer + offset, stack.row_stride, stack.column_stride)


@triton.jit
def _scales_of(stack, group, strides):
    matrix = _matrix_of(stack.matrix, group * strides.scales)
    whole = stack.global_scale + group * strides.global_scale
    return Scales(matrix, stack.row_offset, stack.row_shift, stack.k_offset, stack.k_shift, whole)


@triton.jit
def _store(
    values,
    out,
    out_scales,
    first_token,
    first_column,
    m,
    n,
    rule,
    QUANTIZED: tl.constexpr,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
):
    if QUANTIZED is None:
        tokens = first_token + tl.arange(0, values.shape[1])[None, :]
        columns = first_column + tl.arange(0, values.shape[0])[:, None]
        epilogue(values, out, None, tokens, columns, m, n)
    else:
        where = first_token, first_column, m, n
        store_quantized(values, out, out_scales, *where, rule, QUANTIZED, ENCODE, CODEC)


@triton.jit(repr=lambda variant: variant.constants["NAME"])
def scalemul_ragged_rows(
    x,
    w_stack,
    x_scales,
    w_stack_scales,
    bias,
    out,
    out_scales,
    offsets,
    sources,
    stack_strides,
    groups,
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
    ZEROES_REST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    rule,
    QUANTIZED: tl.constexpr,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
):
    """`out` is [m, n]. With an ACTIVATION each weight has 2 n rows."""
    COLUMNS: tl.constexpr = ROWS if ACTIVATION is None else ROWS // 2
    overlap_with_neighbours(EARLY_START)
    group, first_token, end, first_column = ragged_rows_schedule(
        offsets, groups, m, n, TOKENS, COLUMNS, BAND
    )
    where = first_token, first_column, end, n
    if group >= groups:
        if ZEROES_REST:
            zeros = tl.zeros((COLUMNS, TOKENS), tl.float32)
            _store(zeros, out, None, *where, None, None, None, None)
        return

    w, w_scales = _matrix_of(w_stack, group * stack_strides.weights), None
    if w_stack_scales is not None:
        w_scales = _scales_of(w_stack_scales, group, stack_strides)
    start, span = tile_start(0, lead_in, TILE_K), Span(0, k, k)
    tokens = first_token + tl.arange(0, TOKENS)
    picked = source_rows(sources, tokens, end)
    x_reader = picked_reader(x, x_scales, picked, tokens < end, picked, start, TILE_K, 0, X)
    if ACTIVATION is None:
        rows = tl.minimum(first_column + tl.arange(0, ROWS), n - 1)
        w_reader = run_reader(w, w_scales, first_column, n, start, ROWS, TILE_K, 1, W)
    else:
        wanted, is_inside, rows = gated_rows(first_column, n, ROWS)
        w_reader = picked_reader(w, w_scales, wanted, is_inside, rows, start, TILE_K, 1, W)

    sums, tiles = tl.zeros((ROWS, TOKENS), tl.float32), tl.cdiv(k + lead_in, TILE_K)
    sums = add_tiles(
        sums, x_reader, w_reader, x_scales, w_scales, 0, tiles, 1, span, lead_in,
        STEP, WIDEN, X, W, TILE_K, HAS_EDGES,
    )  # fmt: skip
    sums = with_last_scales(sums, x_reader, w_reader, x_scales, w_scales, X, W)
    sums = mended(
        sums, x, w, x_scales, w_scales, sources, first_token, end, rows, span, lead_in, TILE_K, X, W
    )
    if bias is not None:
        at = bias.pointer + group * stack_strides.bias + rows * bias.stride
        sums += tl.load(at).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        sums = activated(sums, ACTIVATION)
    _store(sums, out, out_scales, *where, rule, QUANTIZED, ENCODE, CODEC)


@triton.jit(repr=lambda variant: variant.constants["NAME"])
def scalemul_ragged_k(
    x,
    w,
    x_scales,
    w_scales,
    out_stack,
    offsets,
    stack_stride,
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
    """K tiles lie where they do in a plain product, so a group's first and last are shared."""
    overlap_with_neighbours(EARLY_START)
    group, first_token, first_row, begin, end = ragged_k_schedule(
        offsets, m, n, k, TOKENS, ROWS, BAND
    )
    rows = first_row + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    if begin < end:  # an empty group's zeros meet no scale
        first, last = (begin + lead_in) // TILE_K, (end - 1 + lead_in) // TILE_K
        start, span = tile_start(first, lead_in, TILE_K), Span(begin, end, k)
        x_reader = run_reader(x, x_scales, first_token, m, start, TOKENS, TILE_K, 0, X)
        w_reader = run_reader(w, w_scales, first_row, n, start, ROWS, TILE_K, 1, W)
        # Trimming takes a tile through registers, so then the two at the edges get their own loop.
        TRIMS: tl.constexpr = X.is_trimmed or W.is_trimmed
        stride = tl.maximum(last - first, 1) if TRIMS else 1
        sums = add_tiles(
            sums, x_reader, w_reader, x_scales, w_scales, first, last + 1, stride, span, lead_in,
            STEP, WIDEN, X, W, TILE_K, HAS_EDGES,
        )  # fmt: skip
        if TRIMS:
            sums = add_tiles(
                sums, moved_on(x_reader), moved_on(w_reader), x_scales, w_scales, first + 1, last,
                1, span, lead_in, STEP, WIDEN, X, W, TILE_K, False,
            )  # fmt: skip
        sums = with_last_scales(sums, x_reader, w_reader, x_scales, w_scales, X, W)
        sums = mended(
            sums, x, w, x_scales, w_scales, None, first_token, m, tl.minimum(rows, n - 1), span,
            lead_in, TILE_K, X, W,
        )  # fmt: skip
    out, tokens = _matrix_of(out_stack, group * stack_stride), first_token + tl.arange(0, TOKENS)
    epilogue(sums, out, None, tokens[None, :], rows[:, None], m, n)
