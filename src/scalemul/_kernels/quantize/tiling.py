"""Where a program's tile lies, and the steps between its elements and its blocks."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from scalemul._kernels.quantize.arithmetic import larger, widened


@triton.constexpr_function
def _count(side, block_side):
    """How many blocks a tile meets along one side."""
    return max(side // block_side, 1)


@triton.jit
def corner_of(program, grid):
    """A program's matrix, first row and first column."""
    program, across = program.to(tl.uint32), grid.counts.columns.to(tl.uint32)
    down, column = program // across, program % across
    matrix = tl.zeros_like(down)
    if grid.is_stack:
        matrix, down = down // grid.counts.rows.to(tl.uint32), down % grid.counts.rows.to(tl.uint32)
    row, column = down.to(tl.int64) * grid.sides.rows, column.to(tl.int64) * grid.sides.columns
    return matrix.to(tl.int64), row, column


@triton.jit
def elements_of(corner, strides, size, tile):
    """The offset of each element of a tile, and whether it exists."""
    down, across = tl.arange(0, tile.rows)[:, None], tl.arange(0, tile.columns)[None, :]
    return elements_at(corner, down, across, strides, size)


@triton.jit
def elements_at(corner, down, across, strides, size):
    rows, columns = corner[1] + down, corner[2] + across
    offsets = corner[0] * strides.matrix + rows * strides.row + columns * strides.column
    return offsets, (rows < size.rows) & (columns < size.columns)


@triton.jit
def is_skipped(source):
    skips = False
    if source.is_needed is not None:
        skips = tl.load(source.is_needed) == 0
    return skips


@triton.jit
def load_values(source, offsets, inside, rows):
    """The end masks the values and not their load, which would otherwise have to wait for it."""
    values = tl.load(source.pointer + offsets, inside, other=0.0)
    if source.end is not None:
        values = tl.where(rows < tl.load(source.end), values, 0.0)
    return values


@triton.jit
def load_tile(source, corner, strides, size, tile):
    """In FP32."""
    offsets, inside = elements_of(corner, strides, size, tile)
    rows = corner[1] + tl.arange(0, tile.rows)[:, None]
    return load_values(source, offsets, inside, rows).to(tl.float32)


@triton.jit
def load_piece(source, corner, strides, grid, HAS_PTX: tl.constexpr):
    if grid.patch is None:
        values = load_tile(source, corner, strides, grid.size, grid.sides)
    else:
        values = _load_patches(source, corner, strides, grid, grid.patch, HAS_PTX)
    return values


@triton.jit
def _load_patches(source, corner, strides, grid, patch, HAS_PTX: tl.constexpr):
    """The tile, with neighbouring values in each thread, so that few threads work out each scale.

    Triton gives a thread 8 values of a row, and deals the rows out in turn. So it is asked for a
    shuffle of the tile, whose rows are strips of patches. Undoing that only renames registers.
    """
    ROWS: tl.constexpr = grid.sides.rows
    COLUMNS: tl.constexpr = grid.sides.columns
    DOWN: tl.constexpr = ROWS // patch.rows
    WIDE: tl.constexpr = patch.columns // 8
    i, j = tl.arange(0, ROWS * WIDE)[:, None], tl.arange(0, COLUMNS // WIDE)[None, :]
    rows = i % DOWN * patch.rows + i % ROWS // DOWN
    columns = j if WIDE == 1 else j // 8 * patch.columns + i // ROWS * 8 + j % 8
    offsets, inside = elements_at(corner, rows, columns, strides, grid.size)
    values = widened(load_values(source, offsets, inside, corner[1] + rows), HAS_PTX)
    values = tl.reshape(values, (WIDE, patch.rows, DOWN, COLUMNS // patch.columns, 8))
    return tl.reshape(tl.permute(values, (2, 1, 3, 0, 4)), (ROWS, COLUMNS))


@triton.jit
def block_positions(corner, tile, block):
    down = corner[1] // block.rows + tl.arange(0, _count(tile.rows, block.rows))[:, None]
    across = corner[2] // block.columns
    across += tl.arange(0, _count(tile.columns, block.columns))[None, :]
    return down, across


@triton.jit
def blocks_of(corner, strides, size, tile, block):
    """The offset of each block that a tile meets, and whether it exists."""
    down, across = block_positions(corner, tile, block)
    offsets = corner[0] * strides.matrix + down * strides.row + across * strides.column
    return offsets, (down * block.rows < size.rows) & (across * block.columns < size.columns)


@triton.jit
def peaks_of(sizes, block):
    """The largest of each block's `sizes`, or NaN. A reshape may cost a trip to shared memory."""
    ROWS: tl.constexpr = sizes.shape[0]
    COLUMNS: tl.constexpr = sizes.shape[1]
    DOWN: tl.constexpr = _count(ROWS, block.rows)
    ACROSS: tl.constexpr = _count(COLUMNS, block.columns)
    if ACROSS == 1:
        sizes = tl.reduce(sizes, 1, larger)[:, None]
    elif ACROSS < COLUMNS:
        sizes = tl.reduce(tl.reshape(sizes, (ROWS, ACROSS, COLUMNS // ACROSS)), 2, larger)
    if DOWN == 1 and ROWS > 1:
        sizes = tl.reduce(sizes, 0, larger)[None, :]
    elif DOWN < ROWS:
        sizes = tl.reduce(tl.reshape(sizes, (DOWN, ROWS // DOWN, ACROSS)), 1, larger)
    return sizes


@triton.jit
def spread(per_block, like):
    """Repeats each block's entry, so that the result broadcasts against `like`."""
    ROWS: tl.constexpr = like.shape[0]
    COLUMNS: tl.constexpr = like.shape[1]
    DOWN: tl.constexpr = per_block.shape[0]
    ACROSS: tl.constexpr = per_block.shape[1]
    if DOWN > 1 and DOWN < ROWS:
        per_block = tl.broadcast_to(per_block[:, None, :], (DOWN, ROWS // DOWN, ACROSS))
        per_block = tl.reshape(per_block, (ROWS, ACROSS))
    if ACROSS > 1 and ACROSS < COLUMNS:
        HEIGHT: tl.constexpr = per_block.shape[0]
        per_block = tl.broadcast_to(per_block[:, :, None], (HEIGHT, ACROSS, COLUMNS // ACROSS))
        per_block = tl.reshape(per_block, (HEIGHT, COLUMNS))
    return per_block


@triton.jit
def load_origin(pointer, corner, grid, origin, block):
    """Each block's static scale, or the largest of its parts.

    The axis that is reduced must not be the one that is put back. If it were, Triton would hand
    this load's layout on to the whole tile, and every thread would encode all of it.
    """
    offsets, exists = blocks_of(corner, origin.strides, grid.size, grid.sides, block)
    COUNT: tl.constexpr = offsets.shape[0] * offsets.shape[1]
    pointer += origin.start
    if origin.most_parts == 1:
        found = tl.load(pointer + offsets, exists, other=1.0)
    else:
        parts = tl.arange(0, origin.most_parts)
        firsts, exists = pointer + tl.reshape(offsets, (COUNT,)), tl.reshape(exists, (COUNT,))
        if COUNT == 1:
            found = tl.load(firsts + parts, parts < origin.parts, other=0.0)
            found = tl.full((1, 1), tl.reduce(found, 0, larger), tl.float32)
        elif offsets.shape[0] == 1:
            exists = exists[:, None] & (parts < origin.parts)[None, :]
            found = tl.load(firsts[:, None] + parts[None, :], exists, other=0.0)
            found = tl.reduce(found, 1, larger)[None, :]
        else:
            exists = exists[None, :] & (parts < origin.parts)[:, None]
            found = tl.load(firsts[None, :] + parts[:, None], exists, other=0.0)
            found = tl.reduce(found, 0, larger)[:, None]
    return found
