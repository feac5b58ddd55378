"""Schedules: each finds a program's tile. The ragged ones read the groups' offsets to do so.

Group g ends at clamp(max(offsets[: g + 1]), 0, size), so no offset leads outside an operand.
"""

import triton
import triton.language as tl

SCANNED = tl.constexpr(256)  # offsets at a time


@triton.jit
def banded(program, token_tiles, row_tiles, BAND: tl.constexpr):
    """Which token tile and which row tile. A band of the first stays in L2 as the second go by."""
    per_band = BAND * row_tiles
    band_start, within = program // per_band * BAND, program % per_band
    height = tl.minimum(BAND, token_tiles - band_start)
    return band_start + within % height, within // height


@triton.jit
def dense_schedule(program, m, n, TOKENS: tl.constexpr, ROWS: tl.constexpr, BAND: tl.constexpr):
    """The program's first token and row."""
    down, across = banded(program, tl.cdiv(m, TOKENS), tl.cdiv(n, ROWS), BAND)
    return down.to(tl.int64) * TOKENS, across.to(tl.int64) * ROWS


@triton.jit
def _larger_of_each(a, b, c, d):
    return tl.maximum(a, c), tl.maximum(b, d)


@triton.jit
def _offsets_at(offsets, indices, count, size):
    found = tl.load(offsets + indices, (indices >= 0) & (indices < count), other=0)
    return tl.minimum(found, size).to(tl.int32)


@triton.jit
def ragged_rows_schedule(
    offsets, groups, m, n, TOKENS: tl.constexpr, ROWS: tl.constexpr, BAND: tl.constexpr
):
    """The program's group, its first token, the end of the group's tokens, and its first row.

    Token tiles are counted through the groups. Those left over are for the rows past the last
    group, which get a group of `groups` or more and end at m. A tile may begin past that end.
    """
    row_tiles = tl.cdiv(n, ROWS)
    tile, across = banded(tl.program_id(0), tl.num_programs(0) // row_tiles, row_tiles, BAND)
    group, first_tile, begin, end = 0, 0, 0, 0
    scanned = 0
    while (group == scanned) & (scanned < groups):  # every group so far ends before the tile
        indices = scanned + tl.arange(0, SCANNED)
        begins = tl.maximum(_offsets_at(offsets, indices - 1, groups, m), begin)
        ends = tl.maximum(_offsets_at(offsets, indices, groups, m), begins)
        begins, ends = tl.associative_scan((begins, ends), 0, _larger_of_each)
        sizes = ends - begins
        end_tiles = first_tile + tl.cumsum(sizes // TOKENS + (sizes % TOKENS != 0), 0)
        is_before = end_tiles <= tile
        group += tl.sum(is_before.to(tl.int32))
        first_tile = tl.max(tl.where(is_before, end_tiles, first_tile))
        begin = tl.max(tl.where(is_before, ends, begin))
        end = tl.min(tl.where(is_before, 2**31 - 1, ends))
        scanned += SCANNED
    first_token = begin + (tile - first_tile).to(tl.int64) * TOKENS
    end = tl.where(group < groups, end, m).to(tl.int64)
    return tl.cast(group, tl.int64), first_token, end, across.to(tl.int64) * ROWS


@triton.jit
def ragged_k_schedule(
    offsets, m, n, k, TOKENS: tl.constexpr, ROWS: tl.constexpr, BAND: tl.constexpr
):
    """The program's group, its first token and row, and where the group's columns begin and end."""
    per_group = tl.cdiv(m, TOKENS) * tl.cdiv(n, ROWS)
    group, program = tl.program_id(0) // per_group, tl.program_id(0) % per_group
    first_token, first_row = dense_schedule(program, m, n, TOKENS, ROWS, BAND)
    end, earlier = _offsets_at(offsets, group, group + 1, k), tl.zeros((SCANNED,), tl.int32)
    for scanned in range(0, group, SCANNED):
        indices = scanned + tl.arange(0, SCANNED)
        earlier = tl.maximum(earlier, _offsets_at(offsets, indices, group, k))
    begin = tl.max(earlier).to(tl.int64)
    return group.to(tl.int64), first_token, first_row, begin, tl.maximum(begin, end)
