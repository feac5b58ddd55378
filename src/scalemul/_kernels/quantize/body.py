"""The quantizer's kernels. A program loads one tile and encodes it for each output.

A block that no tile holds needs a pass before that: `scalemul_quantize_peaks`. And where a NaN or
an Inf does not show in the divisor, tiles that share a scale could race to store it, so
`scalemul_quantize_preset` stores it first and a tile can then only turn it into NaN.

`buffers` holds the addresses of each output's codes, scales and origin.
"""

import triton
import triton.language as tl

from scalemul._kernels.quantize.arithmetic import (
    NAN,
    divide,
    from_bits,
    is_finite,
    larger,
    prepare_division,
    scale_bits,
    zeroed,
)
from scalemul._kernels.triton.body import overlap_with_neighbours


@triton.constexpr_function
def _count(side, block_side):
    """How many blocks a tile meets along one side."""
    return max(side // block_side, 1)


@triton.jit
def _corner(program, grid):
    """A program's matrix, first row and first column."""
    program, across = program.to(tl.uint32), grid.counts.columns.to(tl.uint32)
    down, column = program // across, program % across
    matrix = tl.zeros_like(down)
    if grid.is_stack:
        matrix, down = down // grid.counts.rows.to(tl.uint32), down % grid.counts.rows.to(tl.uint32)
    row, column = down.to(tl.int64) * grid.sides.rows, column.to(tl.int64) * grid.sides.columns
    return matrix.to(tl.int64), row, column


@triton.jit
def _elements(corner, strides, size, tile):
    """The offset of each element of a tile, and whether it exists."""
    rows = corner[1] + tl.arange(0, tile.rows)[:, None]
    columns = corner[2] + tl.arange(0, tile.columns)[None, :]
    offsets = corner[0] * strides.matrix + rows * strides.row + columns * strides.column
    return offsets, (rows < size.rows) & (columns < size.columns)


@triton.jit
def _blocks(corner, strides, size, tile, block):
    """The same for each block that a tile meets."""
    down = corner[1] // block.rows + tl.arange(0, _count(tile.rows, block.rows))[:, None]
    across = corner[2] // block.columns
    across += tl.arange(0, _count(tile.columns, block.columns))[None, :]
    offsets = corner[0] * strides.matrix + down * strides.row + across * strides.column
    return offsets, (down * block.rows < size.rows) & (across * block.columns < size.columns)


@triton.jit
def _peaks(sizes, block):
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
def _spread(per_block, like):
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
def _load_origin(pointer, corner, grid, origin, block):
    """Each block's static scale, or the largest of its parts.

    The axis that is reduced must not be the one that is put back. If it were, Triton would hand
    this load's layout on to the whole tile, and every thread would encode all of it.
    """
    offsets, exists = _blocks(corner, origin.strides, grid.size, grid.sides, block)
    COUNT: tl.constexpr = offsets.shape[0] * offsets.shape[1]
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


@triton.jit
def _produce(
    values, corner, grid, buffers, output, rule, ENCODE: tl.constexpr, CODEC: tl.constexpr
):
    offsets, exists = _blocks(
        corner, output.scale_strides, grid.size, grid.sides, output.scale_block
    )
    if rule.is_static or rule.isolates_rows:
        is_sound = is_finite(_peaks(tl.abs(values), output.scale_block))
        values = tl.where(is_finite(values), values, 0.0)
    if output.origin.most_parts == 0:
        origin = _peaks(tl.abs(values), output.peak_block)
    else:
        origin = _load_origin(buffers[2], corner, grid, output.origin, output.peak_block)
    bits = scale_bits(origin, rule)

    power, divisor, reciprocal = prepare_division(bits, rule.has_ptx)
    power, divisor = _spread(power, values), _spread(divisor, values)
    quotients = divide(values, power, divisor, _spread(reciprocal, values), rule.is_static)
    codes = ENCODE(quotients, CODEC)
    if rule.is_static or not rule.isolates_rows:
        codes = zeroed(codes, _spread(bits, values) == NAN, rule.has_ptx)
    at, inside = _elements(corner, output.code_strides, grid.size, grid.sides)
    tl.store(buffers[0] + at, codes, inside)

    if rule.is_static or rule.isolates_rows:
        bits = tl.where(is_sound, _spread(bits, is_sound), NAN)
    if output.is_preset:
        exists &= bits == NAN
    else:  # of the tiles that share a block, the first stores its scale
        exists &= corner[1] % output.scale_block.rows == 0
        exists &= corner[2] % output.scale_block.columns == 0
    tl.store(buffers[1] + offsets, from_bits(bits), exists)


@triton.jit
def scalemul_quantize(
    t,
    buffers,
    strides,
    grid,
    outputs,
    rule,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
    BACKWARDS: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """After a pass for the peaks it goes BACKWARDS, since the end of `t` is still in L2."""
    program = tl.program_id(0)
    if BACKWARDS:
        program = tl.num_programs(0) - 1 - program
    corner = _corner(program, grid)
    offsets, inside = _elements(corner, strides, grid.size, grid.sides)
    overlap_with_neighbours(EARLY_START)
    values = tl.load(t + offsets, inside, other=0.0).to(tl.float32)
    for index in tl.static_range(len(outputs)):
        _produce(values, corner, grid, buffers[index], outputs[index], rule, ENCODE, CODEC)


@triton.jit
def _produce_half(
    t, corner, half, strides, grid, buffers, output, rule, ENCODE: tl.constexpr, CODEC: tl.constexpr
):
    if grid.sides.rows < grid.sides.columns:
        corner = corner[0], corner[1] + half * grid.sides.rows, corner[2]
    else:
        corner = corner[0], corner[1], corner[2] + half * grid.sides.columns
    offsets, inside = _elements(corner, strides, grid.size, grid.sides)
    values = tl.load(t + offsets, inside, other=0.0).to(tl.float32)
    _produce(values, corner, grid, buffers, output, rule, ENCODE, CODEC)


@triton.jit
def scalemul_quantize_both(
    t,
    buffers,
    strides,
    grid,
    halves,
    outputs,
    rule,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """Four programs in a row share a tile, which L2 fetches once. Each makes half of one output."""
    program = tl.program_id(0)
    corner, half = _corner(program // 4, grid), program % 2
    overlap_with_neighbours(EARLY_START)
    for i in tl.static_range(2):
        if program // 2 % 2 == i:
            _produce_half(
                t, corner, half, strides, halves[i], buffers[i], outputs[i], rule, ENCODE, CODEC
            )


@triton.jit
def scalemul_quantize_peaks(
    t, buffers, strides, grid, tile, tiles, output, rule, EARLY_START: tl.constexpr
):
    """A piece of the grid holds whole blocks in `tiles`. Axis 1's programs take those in turn."""
    corner, part = _corner(tl.program_id(0), grid), tl.program_id(1)
    sizes = tl.zeros((tile.rows, tile.columns), tl.float32)
    overlap_with_neighbours(EARLY_START)
    for index in range(part, tiles.rows * tiles.columns, tl.num_programs(1)):
        row = corner[1] + tl.cast(index // tiles.columns, tl.int64) * tile.rows
        column = corner[2] + tl.cast(index % tiles.columns, tl.int64) * tile.columns
        at, inside = _elements((corner[0], row, column), strides, grid.size, tile)
        values = tl.load(t + at, inside, other=0.0).to(tl.float32)
        if rule.isolates_rows:
            values = tl.where(is_finite(values), values, 0.0)
        sizes = larger(sizes, tl.abs(values))
    offsets, exists = _blocks(corner, output.origin.strides, grid.size, tile, output.peak_block)
    tl.store(buffers[0][2] + offsets + part, _peaks(sizes, output.peak_block), exists)


@triton.jit
def scalemul_quantize_preset(t, buffers, grid, outputs, rule, EARLY_START: tl.constexpr):
    """Stores the scales that finite values would get."""
    corner = _corner(tl.program_id(0), grid)
    overlap_with_neighbours(EARLY_START)
    for index in tl.static_range(len(outputs)):
        _preset(corner, grid, buffers[index], outputs[index], rule)


@triton.jit
def _preset(corner, grid, buffers, output, rule):
    origin = _load_origin(buffers[2], corner, grid, output.origin, output.peak_block)
    bits = scale_bits(origin, rule)
    offsets, exists = _blocks(
        corner, output.scale_strides, grid.size, grid.sides, output.scale_block
    )
    tl.store(buffers[1] + offsets, from_bits(_spread(bits, offsets)), exists)
