"""Finds an operand's tiles and scales. `rows` and `columns` broadcast to the shape of a tile."""

import triton
import triton.language as tl

from scalemul._kernels.triton.folding import (
    code_values,
    e8m0_scales,
    folded,
    with_tiny_scales_as_nan,
)
from scalemul._kernels.triton.widening import as_dtype, e2m1_as_e4m3, interleaved


@triton.jit
def stored_span(first, SIZE: tl.constexpr, PER_BYTE: tl.constexpr):
    """Where `SIZE` rows or columns from `first` on are stored."""
    return first // PER_BYTE + tl.arange(0, SIZE // PER_BYTE)


@triton.jit
def inside_k(start, k, TILE_K: tl.constexpr, HOW: tl.constexpr):
    columns = stored_span(start, TILE_K, HOW.k_per_byte)
    return (columns >= 0) & (columns < k // HOW.k_per_byte)


@triton.jit
def tile_pointers(matrix, rows, columns, TILE_K: tl.constexpr, HOW: tl.constexpr):
    """The first tile's addresses, and how far on the next one is."""
    if HOW.is_tiled:
        ahead = columns + TILE_K  # never negative, since division rounds towards zero
        down = rows // 16 * 16 * matrix.row_stride + rows % 16 * 16
        pointers = matrix.pointer + down + ((ahead // 16 * 16 - TILE_K) * 16 + ahead % 16)
        advance = 16 * TILE_K
    else:
        pointers = matrix.pointer + rows * matrix.row_stride + columns * matrix.column_stride
        advance = tl.cast(matrix.column_stride, tl.int64) * TILE_K
    return pointers, advance


@triton.jit
def row_scales(scales, rows):
    block = (rows + scales.row_offset) >> scales.row_shift
    return scales.matrix.pointer + block * scales.matrix.row_stride


@triton.jit
def scale_pointers(scales, first_row, rows, count, SIDE: tl.constexpr, HOW: tl.constexpr):
    """Each row's first scale. The rows past the end take the last one's."""
    if HOW.scale == "fp32":
        row = first_row if HOW.has_one_scale else tl.minimum(rows, count - 1)
    else:
        steps = tl.arange(0, SIDE // HOW.rows_per_scale)[:, None] * HOW.rows_per_scale
        row = tl.minimum(first_row + steps, count - 1)
    return row_scales(scales, row)


@triton.jit
def along_k(pointers, scales, position):
    return pointers + ((position + scales.k_offset) >> scales.k_shift) * scales.matrix.column_stride


@triton.jit
def _scale_at(MOMENT: tl.constexpr, pointers, scales, tile, HOW: tl.constexpr):
    """The operand's scales in a K tile if this is the moment for them, and otherwise 1."""
    return tl.load(along_k(pointers, scales, tile)) if HOW.scaled_at == MOMENT else 1.0


@triton.jit
def tile_scale(held, pointers, scales, tile, K_AXIS: tl.constexpr, HOW: tl.constexpr):
    """What multiplies the product of a K tile, whose `scale_bytes` are `held`."""
    if HOW.scaled_at == "block":
        scale = e8m0_scales(held if K_AXIS == 1 else held.T)
    else:
        scale = _scale_at("tile", pointers, scales, tile, HOW)
    return scale


@triton.jit
def last_scale(pointers, scales, HOW: tl.constexpr):
    """What multiplies the operand's finished sums."""
    if HOW.scale == "e4m3":
        scale = tl.load(scales.global_scale)
    else:
        scale = _scale_at("end", pointers, scales, 0, HOW)
    return scale


@triton.jit
def scale_bytes(pointers, scales, start, k, TILE_K: tl.constexpr, HOW: tl.constexpr):
    """The byte scales of the tile from column `start` on, as [rows, K], if the operand has any.

    Columns outside K take their nearest neighbour's, so they bring no NaN that the row lacks.
    """
    if HOW.k_per_scale:
        columns = start + tl.arange(0, TILE_K // HOW.k_per_scale)[None, :] * HOW.k_per_scale
        held = tl.load(along_k(pointers, scales, tl.maximum(tl.minimum(columns, k - 1), 0)))
    else:
        held = 0
    return held


@triton.jit
def ready_for_dot(tile, held, pointers, scales, columns, k, WIDEN: tl.constexpr, HOW: tl.constexpr):
    """`held` is the tile's `scale_bytes`. If they go to the dot, the result is a pair."""
    K_AXIS: tl.constexpr = 1 if columns.shape[0] == 1 else 0
    if HOW.scaled_at == "dot":
        if HOW.folded_in is not None:
            held = with_tiny_scales_as_nan(tile, held, K_AXIS, HOW)
        if HOW.dot_element != HOW.element:
            tile = interleaved(e2m1_as_e4m3(tile), K_AXIS)
        tile = tile, held
    elif HOW.scaled_at == "fold":
        tile = folded(tile, held, WIDEN, K_AXIS, HOW)
    elif HOW.scaled_at == "block":
        tile = code_values(tile, WIDEN, K_AXIS, HOW)
    elif HOW.codec is not None:
        tile = WIDEN(tile, as_dtype(HOW.dtype), tl.constexpr(HOW.codec))
    elif HOW.dtype is not None:
        tile = tile.to(as_dtype(HOW.dtype))
    if HOW.scaled_at == "element":
        inside = (columns >= 0) & (columns < k)
        tile = tile.to(tl.float32) * tl.load(along_k(pointers, scales, columns), inside, other=0)
    return tile
