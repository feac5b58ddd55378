"""The kernel for MX and NVFP4. A tile holds whole blocks, and one load serves both orientations.

`buffers` holds the addresses of each output's codes, scales, origin and global scale. The last two
are NVFP4's: the origin is a given global scale, or what `scalemul_quantize_peaks` left.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from scalemul._formats import microscaling, swizzle
from scalemul._kernels.quantize import recipe
from scalemul._kernels.quantize.arithmetic import (
    EXPONENT,
    NAN,
    SATURATING,
    bits_of,
    divide,
    from_bits,
    is_finite,
    negated_reciprocal,
    prepare_division,
    scale_bits,
    zeroed,
)
from scalemul._kernels.quantize.tiling import (
    block_positions,
    blocks_of,
    corner_of,
    elements_of,
    is_skipped,
    load_piece,
    peaks_of,
    spread,
)
from scalemul._kernels.triton.body import overlap_with_neighbours

E2M1_LARGEST = tl.constexpr(microscaling.E2M1_LARGEST)
E8M0_NAN, E4M3_NAN = tl.constexpr(microscaling.E8M0_NAN), tl.constexpr(microscaling.E4M3_NAN)
SMALLEST_E4M3, LARGEST_E4M3 = tl.constexpr(recipe.SMALLEST_E4M3), tl.constexpr(recipe.LARGEST_E4M3)
TILE_ROWS, TILE_COLUMNS = tl.constexpr(swizzle.TILE_ROWS), tl.constexpr(swizzle.TILE_COLUMNS)


@triton.jit
def _global_scale(pointer, corner, origin, rule):
    """Its bits, as a scalar, so that a thread works on it only once."""
    pointer += corner[0] * origin.strides.matrix
    if rule.is_static:
        found = tl.load(pointer)
    else:
        parts = tl.arange(0, origin.most_parts)
        found = tl.max(tl.load(pointer + parts, parts < origin.parts, other=0.0))
    return scale_bits(found, rule)


@triton.jit
def _mx(values, peaks, STEP: tl.constexpr):
    """The quotients and each block's scale byte, which is at most 253, so its inverse is normal."""
    exponents = tl.maximum(bits_of(peaks) + STEP, 0) & EXPONENT
    return values * spread(from_bits((254 << 23) - exponents), values), exponents >> 23


@triton.jit
def _nvfp4(values, peaks, whole, rule):
    """The same under a global scale, whose power of two is taken out of the values."""
    power, mantissa, _ = prepare_division(whole, rule.has_ptx)
    largest = mantissa * E2M1_LARGEST
    ideal = divide(peaks, power, largest, negated_reciprocal(largest, rule.has_ptx), SATURATING)
    ideal = tl.minimum(tl.maximum(ideal, SMALLEST_E4M3), LARGEST_E4M3)
    # Adding a power of two whose last bit is e4m3's step rounds. Subnormals share the step of 2^-6.
    binade = tl.maximum(from_bits(bits_of(ideal) & EXPONENT), 2.0**-6)
    scale = tl.fma(binade, -(2.0**20), tl.fma(binade, 2.0**20, ideal))
    divisor = scale * mantissa
    reciprocal = spread(negated_reciprocal(divisor, rule.has_ptx), values)
    limit = spread(divisor * E2M1_LARGEST, values)
    quotients = divide(values, power, spread(divisor, values), reciprocal, limit)
    return quotients, bits_of(scale * 2.0**-120) >> 20  # e4m3's fields, subnormal or not


@triton.jit
def _nibbles(quotients, block):
    """Those of the even and of the odd places along the blocks."""
    ROWS: tl.constexpr = quotients.shape[0]
    COLUMNS: tl.constexpr = quotients.shape[1]
    if block.rows == 1:
        pairs = tl.reshape(quotients, (ROWS, COLUMNS // 2, 2))
    else:
        pairs = tl.permute(tl.reshape(quotients, (ROWS // 2, 2, COLUMNS)), (0, 2, 1))
    return tl.split(pairs)


@triton.jit
def _store_swizzled(pointer, scales, corner, grid, output):
    """The grid reaches over the padding, which gets zeros. `_formats.swizzle` has the formula."""
    down, across = block_positions(corner, grid.sides, output.block)
    if output.block.rows == 1:
        r, c, lines, length = down, across, grid.size.rows, grid.size.columns
    else:
        r, c, lines, length = across, down, grid.size.columns, grid.size.rows
    SIDE: tl.constexpr = output.block.rows * output.block.columns
    first_r, first_c = r // TILE_ROWS * TILE_ROWS, c // TILE_COLUMNS * TILE_COLUMNS
    start = corner[0] * output.scale_strides.matrix + first_r * output.scale_strides.row
    offsets = (
        start + r % 32 * 16 + r % TILE_ROWS // 32 * 4 + (first_c * TILE_ROWS + c % TILE_COLUMNS)
    )
    scales = tl.where((r < lines) & (c * SIDE < length), scales, 0).to(tl.int8)
    tl.store(pointer + offsets, scales, (first_r < lines) & (first_c * SIDE < length))


@triton.jit
def produce_microscaled(
    values,
    whole,
    corner,
    grid,
    buffers,
    output,
    rule,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
):
    peaks = peaks_of(tl.abs(values), output.block)
    if rule.whole is None:
        quotients, scales = _mx(values, peaks, rule.exponent_step)
        if rule.is_packed:
            quotients = tl.clamp(quotients, -E2M1_LARGEST, E2M1_LARGEST)
        is_spoilt = ~is_finite(peaks)
        scales = tl.where(is_spoilt, E8M0_NAN, scales)
    else:
        quotients, scales = _nvfp4(values, peaks, whole, rule.whole)
        is_spoilt = ~is_finite(peaks) | (whole == NAN)
        scales = tl.where(is_spoilt, E4M3_NAN, scales)
        tl.store(buffers[3] + corner[0], from_bits(whole), corner[1] + corner[2] == 0)

    if rule.is_packed:
        low, high = _nibbles(quotients, output.block)
        codes = ENCODE(low, high, CODEC)
    else:
        codes = ENCODE(quotients, CODEC)
    codes = zeroed(codes, spread(is_spoilt, codes), rule.has_ptx)
    row = corner[1] // (grid.sides.rows // output.code_tile.rows)
    column = corner[2] // (grid.sides.columns // output.code_tile.columns)
    at, inside = elements_of(
        (corner[0], row, column), output.code_strides, output.code_size, output.code_tile
    )
    tl.store(buffers[0] + at, codes, inside)

    if rule.is_swizzled:
        _store_swizzled(buffers[1], scales, corner, grid, output)
    else:
        at, inside = blocks_of(corner, output.scale_strides, grid.size, grid.sides, output.block)
        tl.store(buffers[1] + at, scales.to(tl.int8), inside)


@triton.jit
def scalemul_quantize_microscaled(
    source,
    buffers,
    strides,
    grid,
    origin,
    outputs,
    rule,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
    BACKWARDS: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    program = tl.program_id(0)
    if BACKWARDS:
        program = tl.num_programs(0) - 1 - program
    corner = corner_of(program, grid)
    overlap_with_neighbours(EARLY_START)
    if is_skipped(source):
        return
    values = load_piece(source, corner, strides, grid, rule.has_ptx)
    whole = None
    if rule.whole is not None:
        whole = _global_scale(buffers[0][2], corner, origin, rule.whole)
    for i in tl.static_range(len(outputs)):
        produce_microscaled(
            values, whole, corner, grid, buffers[i], outputs[i], rule, ENCODE, CODEC
        )
