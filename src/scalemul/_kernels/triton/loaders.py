"""Finds an operand's tiles and scales. `rows` and `columns` broadcast to the shape of a tile."""

import triton
import triton.language as tl


@triton.constexpr_function
def _dtype(name):
    return tl.dtype(name)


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
def scale_pointers(scales, first_row, rows, count, HOW: tl.constexpr):
    """Each row's first scale. The rows past the end take the last one's."""
    row = first_row if HOW.has_one_scale else tl.minimum(rows, count - 1)
    block = (row + scales.row_offset) >> scales.row_shift
    return scales.matrix.pointer + block * scales.matrix.row_stride


@triton.jit
def _along_k(pointers, scales, position):
    return pointers + ((position + scales.k_offset) >> scales.k_shift) * scales.matrix.column_stride


@triton.jit
def scale_at(MOMENT: tl.constexpr, pointers, scales, tile, HOW: tl.constexpr):
    """The operand's scales in a K tile if this is the moment for them, and otherwise 1."""
    return tl.load(_along_k(pointers, scales, tile)) if HOW.scaled_at == MOMENT else 1.0


@triton.jit
def ready_for_dot(tile, pointers, scales, columns, k, WIDEN: tl.constexpr, HOW: tl.constexpr):
    if HOW.codec is not None:
        tile = WIDEN(tile, _dtype(HOW.dtype), tl.constexpr(HOW.codec))
    elif HOW.dtype is not None:
        tile = tile.to(_dtype(HOW.dtype))
    if HOW.scaled_at == "element":
        inside = (columns >= 0) & (columns < k)
        tile = tile.to(tl.float32) * tl.load(_along_k(pointers, scales, columns), inside, other=0)
    return tile
