"""The loop over K that every schedule shares."""

import triton
import triton.language as tl

from scalemul._kernels.triton.exact import scaled
from scalemul._kernels.triton.loaders import (
    last_scale,
    load_tile,
    ready_for_dot,
    scale_bytes,
    tile_scale,
)


@triton.jit
def tile_start(tile, lead_in, TILE_K: tl.constexpr):
    """K is cut where the scale blocks are, so the first tile may begin before column 0."""
    return tl.cast(tile, tl.int64) * TILE_K - lead_in


@triton.jit
def add_tiles(
    sums,
    x,
    w,
    x_scales,
    w_scales,
    first,
    end,
    stride,
    span,
    lead_in,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
    TILE_K: tl.constexpr,
    HAS_EDGES: tl.constexpr,
):
    """Adds the K tiles of range(first, end, stride). `x` and `w` are Readers at the first of them.

    HAS_EDGES says that a tile may reach outside the columns of `span`.
    """
    start, w_at, x_at = tile_start(first, lead_in, TILE_K), w.pointers, x.pointers
    # Triton does not load single bytes ahead of their use, so the loop does.
    w_next = scale_bytes(w.scales, w_scales, start, span, TILE_K, W)
    x_next = scale_bytes(x.scales, x_scales, start, span, TILE_K, X)
    for tile in range(first, end, stride):
        w_tile = load_tile(w_at, w, start, span, TILE_K, HAS_EDGES, 1, W)
        x_tile = load_tile(x_at, x, start, span, TILE_K, HAS_EDGES, 0, X)
        w_at += w.advance * stride
        x_at += x.advance * stride
        w_held, x_held, columns = w_next, x_next, start + tl.arange(0, TILE_K)
        start += TILE_K * stride
        w_next = scale_bytes(w.scales, w_scales, start, span, TILE_K, W)
        x_next = scale_bytes(x.scales, x_scales, start, span, TILE_K, X)
        scale = tile_scale(w_held, w.scales, w_scales, tile, 1, W)
        scale *= tile_scale(x_held, x.scales, x_scales, tile, 0, X)
        w_tile = ready_for_dot(w_tile, w_held, w.scales, w_scales, columns[None, :], span, WIDEN, W)
        x_tile = ready_for_dot(x_tile, x_held, x.scales, x_scales, columns[:, None], span, WIDEN, X)
        sums = STEP(sums, w_tile, x_tile, scale, W, X)
    return sums


@triton.jit
def with_last_scales(sums, x, w, x_scales, w_scales, X: tl.constexpr, W: tl.constexpr):
    """With byte scales, a result that is not finite must be done again: see exact.py."""
    w_scale, x_scale = last_scale(w.scales, w_scales, W), last_scale(x.scales, x_scales, X)
    if W.k_per_scale + X.k_per_scale == 0:
        sums *= w_scale * x_scale
    else:
        sums = scaled(sums, w_scale, x_scale)
    return sums
