"""The kernels for FP32 scales. A program loads one tile and encodes it for each output.

A block that no tile holds needs a pass before that: `scalemul_quantize_peaks`. And where a NaN or
an Inf does not show in the divisor, tiles that share a scale could race to store it, so
`scalemul_quantize_preset` stores it first and a tile can then only turn it into NaN.

`buffers` holds the addresses of each output's codes, scales and origin.
"""

import triton
import triton.language as tl

from scalemul._kernels.quantize.arithmetic import (
    NAN,
    SATURATING,
    bits_of,
    divide,
    from_bits,
    is_finite,
    larger,
    prepare_division,
    scale_bits,
    zeroed,
)
from scalemul._kernels.quantize.tiling import (
    blocks_of,
    corner_of,
    elements_of,
    is_skipped,
    load_origin,
    load_piece,
    load_tile,
    peaks_of,
    spread,
)
from scalemul._kernels.triton.body import overlap_with_neighbours


@triton.jit
def _quotients(values, bits, rule):
    if rule.power_of_two and not rule.is_static:
        # It is far below 2^127, so its inverse is exact.
        quotients = values * spread(from_bits((254 << 23) - bits), values)
    else:
        power, divisor, reciprocal = prepare_division(bits, rule.has_ptx)
        power, divisor = spread(power, values), spread(divisor, values)
        limit: tl.constexpr = SATURATING if rule.is_static else None
        quotients = divide(values, power, divisor, spread(reciprocal, values), limit)
    return quotients


@triton.jit
def _encoded(
    values, corner, grid, buffers, output, rule, ENCODE: tl.constexpr, CODEC: tl.constexpr
):
    """The codes, and the bits of their scales."""
    CHECKS: tl.constexpr = (rule.is_static or rule.isolates_rows) and not output.is_preset
    if CHECKS:
        is_sound = _is_sound(values, output)
        values = tl.where(is_finite(values), values, 0.0)
    if output.origin.most_parts == 0:
        origin = peaks_of(tl.abs(values), output.peak_block)
    else:
        origin = load_origin(buffers[2], corner, grid, output.origin, output.peak_block)
    bits = scale_bits(origin, rule)

    codes = ENCODE(_quotients(values, bits, rule), CODEC)
    if rule.is_static or not rule.isolates_rows:
        codes = zeroed(codes, spread(bits, values) == NAN, rule.has_ptx)
    if CHECKS:
        bits = tl.where(is_sound, spread(bits, is_sound), NAN)
    return codes, bits


@triton.jit
def _is_sound(values, output):
    return is_finite(peaks_of(tl.abs(values), output.scale_block))


@triton.jit
def _scales_at(corner, grid, output):
    return blocks_of(corner, output.scale_strides, grid.size, grid.sides, output.scale_block)


@triton.jit
def _store(codes, bits, corner, grid, buffers, output):
    at, inside = elements_of(corner, output.code_strides, output.code_size, grid.sides)
    tl.store(buffers[0] + at, codes, inside)
    if not output.is_preset:  # of the tiles that share a block, the first stores its scale
        offsets, exists = _scales_at(corner, grid, output)
        exists &= corner[1] % output.scale_block.rows == 0
        exists &= corner[2] % output.scale_block.columns == 0
        tl.store(buffers[1] + offsets, from_bits(bits), exists)


@triton.jit
def produce(values, corner, grid, buffers, output, rule, ENCODE: tl.constexpr, CODEC: tl.constexpr):
    codes, bits = _encoded(values, corner, grid, buffers, output, rule, ENCODE, CODEC)
    _store(codes, bits, corner, grid, buffers, output)


@triton.jit
def _spoil_presets(values, corner, grid, buffers, output):
    offsets, exists = _scales_at(corner, grid, output)
    at = buffers[1].to(tl.pointer_type(tl.int32)) + offsets
    tl.store(at, NAN, exists & ~_is_sound(values, output))


@triton.jit
def scalemul_quantize(
    source,
    buffers,
    strides,
    grid,
    outputs,
    rule,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
    BACKWARDS: tl.constexpr,
    SAME_CODES: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """After a pass for the peaks it goes BACKWARDS, since the tensor's end is still in L2."""
    program = tl.program_id(0)
    if BACKWARDS:
        program = tl.num_programs(0) - 1 - program
    corner = corner_of(program, grid)
    overlap_with_neighbours(EARLY_START)
    if is_skipped(source):
        return
    values = load_piece(source, corner, strides, grid, rule.has_ptx)
    if outputs[0].is_preset:
        is_sound = is_finite(tl.reduce(tl.abs(values), None, larger))
        values = tl.where(is_finite(values), values, 0.0)
    codes, bits = _encoded(values, corner, grid, buffers[0], outputs[0], rule, ENCODE, CODEC)
    _store(codes, bits, corner, grid, buffers[0], outputs[0])
    if SAME_CODES:
        _store(codes, bits, corner, grid, buffers[1], outputs[1])
    elif len(outputs) == 2:
        produce(values, corner, grid, buffers[1], outputs[1], rule, ENCODE, CODEC)
    if outputs[0].is_preset:  # noqa: SIM102 - this one is decided at compile time
        if not is_sound:  # which is rare, so the tile is read again and not kept in registers
            values = load_tile(source, corner, strides, grid.size, grid.sides)
            for i in tl.static_range(len(outputs)):
                _spoil_presets(values, corner, grid, buffers[i], outputs[i])


@triton.jit
def _produce_half(
    source,
    corner,
    half,
    strides,
    grid,
    buffers,
    output,
    rule,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
):
    if grid.sides.rows < grid.sides.columns:
        corner = corner[0], corner[1] + half * grid.sides.rows, corner[2]
    else:
        corner = corner[0], corner[1], corner[2] + half * grid.sides.columns
    values = load_piece(source, corner, strides, grid, rule.has_ptx)
    produce(values, corner, grid, buffers, output, rule, ENCODE, CODEC)


@triton.jit
def scalemul_quantize_both(
    source,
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
    corner, half = corner_of(program // 4, grid), program % 2
    overlap_with_neighbours(EARLY_START)
    if is_skipped(source):
        return
    for i in tl.static_range(2):
        if program // 2 % 2 == i:
            _produce_half(
                source,
                corner,
                half,
                strides,
                halves[i],
                buffers[i],
                outputs[i],
                rule,
                ENCODE,
                CODEC,
            )


@triton.jit
def scalemul_quantize_peaks(
    source, buffers, strides, grid, tile, tiles, origin, block, rule, EARLY_START: tl.constexpr
):
    """A piece of the grid holds whole blocks in `tiles`. Axis 1's programs take those in turn."""
    corner, part = corner_of(tl.program_id(0), grid), tl.program_id(1)
    sizes = tl.zeros((tile.rows, tile.columns), tl.float32)
    overlap_with_neighbours(EARLY_START)
    if is_skipped(source):
        return
    for index in range(part, tiles.rows * tiles.columns, tl.num_programs(1)):
        row = corner[1] + tl.cast(index // tiles.columns, tl.int64) * tile.rows
        column = corner[2] + tl.cast(index % tiles.columns, tl.int64) * tile.columns
        values = load_tile(source, (corner[0], row, column), strides, grid.size, tile)
        if rule.isolates_rows:
            values = tl.where(is_finite(values), values, 0.0)
        sizes = larger(sizes, tl.abs(values))
    offsets, exists = blocks_of(corner, origin.strides, grid.size, tile, block)
    tl.store(buffers[0][2] + offsets + part, peaks_of(sizes, block), exists)


@triton.jit
def scalemul_quantize_line_peaks(
    source, buffers, strides, grid, outputs, rule, EARLY_START: tl.constexpr
):
    """The peaks of the rows and of the columns in one read, raised from zeros.

    As integers, magnitudes keep their order and NaN is the largest. No order of arrival shows.
    """
    corner = corner_of(tl.program_id(0), grid)
    overlap_with_neighbours(EARLY_START)
    if is_skipped(source):
        return
    sizes = tl.abs(load_piece(source, corner, strides, grid, rule.has_ptx))
    for i in tl.static_range(2):
        _raise_peaks(sizes, corner, grid, buffers[i][2], outputs[i].origin, outputs[i].peak_block)


@triton.jit
def _raise_peaks(sizes, corner, grid, pointer, origin, block):
    offsets, exists = blocks_of(corner, origin.strides, grid.size, grid.sides, block)
    at = pointer.to(tl.pointer_type(tl.int32)) + origin.start + offsets
    tl.atomic_max(at, bits_of(peaks_of(sizes, block)) & 0x7FFFFFFF, exists, sem="relaxed")


@triton.jit
def scalemul_quantize_preset(
    source, buffers, grids, counts, outputs, rule, EARLY_START: tl.constexpr
):
    """Stores the scales that finite values would get. Each output has a grid of its own."""
    overlap_with_neighbours(EARLY_START)
    if is_skipped(source):
        return
    for i in tl.static_range(len(outputs)):
        if tl.program_id(0) < counts[i]:
            _preset(grids[i], buffers[i], outputs[i], rule)


@triton.jit
def _preset(grid, buffers, output, rule):
    corner = corner_of(tl.program_id(0), grid)
    origin = load_origin(buffers[2], corner, grid, output.origin, output.peak_block)
    bits = scale_bits(origin, rule)
    offsets, exists = _scales_at(corner, grid, output)
    tl.store(buffers[1] + offsets, from_bits(spread(bits, offsets)), exists)
