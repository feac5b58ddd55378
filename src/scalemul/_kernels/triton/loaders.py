"""Finds an operand's tiles and scales. `rows` and `columns` broadcast to the shape of a tile."""

import triton
import triton.language as tl

from scalemul._kernels.triton.folding import (
    code_values,
    e8m0_scales,
    folded,
    with_tiny_scales_as_nan,
)
from scalemul._kernels.triton.operands import Reader
from scalemul._kernels.triton.widening import as_dtype, e2m1_as_e4m3, interleaved


@triton.jit
def stored_span(first, SIZE: tl.constexpr, PER_BYTE: tl.constexpr):
    """Where `SIZE` rows or columns from `first` on are stored."""
    return first // PER_BYTE + tl.arange(0, SIZE // PER_BYTE)


@triton.jit
def _along(indices, AXIS: tl.constexpr):
    return tl.expand_dims(indices, 1 - AXIS)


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
def _pointers_from(
    matrix, rows, start, TILE_K: tl.constexpr, K_AXIS: tl.constexpr, HOW: tl.constexpr
):
    columns = _along(stored_span(start, TILE_K, HOW.k_per_byte), K_AXIS)
    return tile_pointers(matrix, rows, columns, TILE_K // HOW.k_per_byte, HOW)


@triton.jit
def run_reader(
    matrix,
    scales,
    first_row,
    count,
    start,
    SIDE: tl.constexpr,
    TILE_K: tl.constexpr,
    K_AXIS: tl.constexpr,
    HOW: tl.constexpr,
):
    """For SIDE rows in a run, from column `start` on. Those past the end take the last's scales."""
    scale_at = 0
    if HOW.scale == "fp32":
        scaled = _along(first_row + tl.arange(0, SIDE), 1 - K_AXIS)
        scaled = first_row if HOW.has_one_scale else tl.minimum(scaled, count - 1)
        scale_at = row_scales(scales, scaled)
    elif HOW.scale is not None:
        steps = tl.arange(0, SIDE // HOW.rows_per_scale)[:, None] * HOW.rows_per_scale
        scale_at = row_scales(scales, tl.minimum(first_row + steps, count - 1))
    rows = _along(stored_span(first_row, SIDE, HOW.rows_per_byte), 1 - K_AXIS)
    pointers, advance = _pointers_from(matrix, rows, start, TILE_K, K_AXIS, HOW)
    return Reader(pointers, advance, rows, rows < count // HOW.rows_per_byte, scale_at)


@triton.jit
def picked_reader(
    matrix,
    scales,
    rows,
    is_inside,
    scaled,
    start,
    TILE_K: tl.constexpr,
    K_AXIS: tl.constexpr,
    HOW: tl.constexpr,
):
    """For any `rows`, which take the scales of the rows `scaled`. Those must all exist."""
    scale_at = 0
    if HOW.has_one_scale:
        scale_at = scales.matrix.pointer
    elif HOW.scale is not None:
        scale_at = row_scales(scales, _along(scaled, 1 - K_AXIS if HOW.scale == "fp32" else 0))
    rows = _along(rows, 1 - K_AXIS)
    stored = rows // HOW.rows_per_byte
    pointers, advance = _pointers_from(matrix, stored, start, TILE_K, K_AXIS, HOW)
    return Reader(pointers, advance, rows, _along(is_inside, 1 - K_AXIS), scale_at)


@triton.jit
def source_rows(sources, tokens, end):
    """The operand's row for each token. Those from `end` on get that of the one before."""
    rows = tl.minimum(tokens, end - 1)
    if sources is not None:
        rows = tl.load(sources + rows).to(tl.int64)
    return rows


@triton.jit
def moved_on(reader):
    """By one K tile."""
    pointers = reader.pointers + reader.advance
    return Reader(pointers, reader.advance, reader.rows, reader.is_inside, reader.scales)


@triton.jit
def _are_within(columns, begin, end):
    return (columns >= begin) & (columns < end)


@triton.jit
def _trimmed(tile, columns, span, HOW: tl.constexpr):
    """With zeros outside the span, which may begin and end inside a byte."""
    if tile.dtype.primitive_bitwidth == 8:
        low = _are_within(columns * HOW.k_per_byte, span.begin, span.end)
        high = _are_within((columns + 1) * HOW.k_per_byte - 1, span.begin, span.end)
        kept = (tl.where(low, 0x0F, 0) | tl.where(high, 0xF0, 0)).to(tl.int8)
        tile = (tile.to(tl.int8, bitcast=True) & kept).to(tile.dtype, bitcast=True)
    else:
        tile = tl.where(_are_within(columns, span.begin, span.end), tile, tl.zeros_like(tile))
    return tile


@triton.jit
def _repacked(tile, rows, K_AXIS: tl.constexpr):
    """Each row has brought the byte that holds its 4-bit code. Neighbours come to share one."""
    codes = tl.where(rows % 2 == 0, tile, tile >> 4) & 0x0F
    if K_AXIS == 1:
        pairs = codes.reshape(tile.shape[0] // 2, 2, tile.shape[1]).permute(0, 2, 1)
    else:
        pairs = codes.reshape(tile.shape[0], tile.shape[1] // 2, 2)
    low, high = tl.split(pairs)
    return low | high << 4


@triton.jit
def load_tile(
    pointers,
    reader,
    start,
    span,
    TILE_K: tl.constexpr,
    HAS_EDGES: tl.constexpr,
    K_AXIS: tl.constexpr,
    HOW: tl.constexpr,
):
    """The K tile from column `start` on, with zeros in the rows and columns that are not wanted."""
    columns, mask = _along(stored_span(start, TILE_K, HOW.k_per_byte), K_AXIS), reader.is_inside
    if HAS_EDGES and HOW.is_trimmed:
        mask = mask & _are_within(columns, 0, span.k // HOW.k_per_byte)
    elif HAS_EDGES:
        mask = mask & _are_within(columns, span.begin, span.end // HOW.k_per_byte)
    tile = tl.load(pointers, mask, other=0.0)
    if HAS_EDGES and HOW.is_trimmed:
        tile = _trimmed(tile, columns, span, HOW)
    if HOW.is_picked and HOW.rows_per_byte == 2:
        tile = _repacked(tile, reader.rows, K_AXIS)
    return tile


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
def scale_bytes(pointers, scales, start, span, TILE_K: tl.constexpr, HOW: tl.constexpr):
    """The byte scales of the tile from column `start` on, as [rows, K], if the operand has any.

    Columns outside the span take their nearest neighbour's, so they bring no NaN that it lacks.
    """
    if HOW.k_per_scale:
        columns = start + tl.arange(0, TILE_K // HOW.k_per_scale)[None, :] * HOW.k_per_scale
        nearest = tl.maximum(tl.minimum(columns, span.end - 1), span.begin)
        held = tl.load(along_k(pointers, scales, nearest))
    else:
        held = 0
    return held


@triton.jit
def ready_for_dot(
    tile, held, pointers, scales, columns, span, WIDEN: tl.constexpr, HOW: tl.constexpr
):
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
        inside = _are_within(columns, span.begin, span.end)
        tile = tile.to(tl.float32) * tl.load(along_k(pointers, scales, columns), inside, other=0)
    return tile
