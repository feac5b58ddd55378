"""A stable counting sort whose programs never talk to each other.

Program (expert, part) counts, among all slots, those that come before its own. It then ranks the
expert's slots in its part of them. A key is an id less the first local one. It is unsigned, so
every id that is not local is above those that are.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.body import overlap_with_neighbours


@triton.jit
def _keys(ids, token_stride, choice_stride, at, slots, first, TOP_K: tl.constexpr):
    if token_stride is None:
        addresses = ids + at
    else:
        addresses = ids + at // TOP_K * token_stride + at % TOP_K * choice_stride
    found = tl.load(addresses, at < slots, other=-1)
    if found.dtype == tl.int64:
        found = tl.where(found >> 31 == 0, found.to(tl.int32), -1)
    return found.to(tl.uint32) - first.to(tl.uint32)


@triton.jit
def _add_and_keep(count, sums, next_count, next_sums):
    return count + next_count, next_sums


@triton.jit
def _rank(is_own, run_starts, row, sources, positions, TOP_K: tl.constexpr):
    """Gives rows, from `row` on, to the slots that are marked in [runs, RUN]. Returns the next row.

    Few are marked. So a run becomes a bit mask, and only the set bits cost stores.
    """
    marks = (1 << tl.arange(0, is_own.shape[1])) + (1 << 16)  # one sum gives the mask and the count
    sums = tl.sum(tl.where(is_own, marks[None, :], 0), 1)
    # Through the scan, `sums` gets a thread for each run. Triton would move it in the loop.
    ends, sums = tl.associative_scan((sums >> 16, sums), 0, _add_and_keep)
    masks, counts = sums & 0xFFFF, sums >> 16
    rows = row + ends - counts
    for _ in range(tl.max(counts, 0)):
        lowest = masks & -masks
        slot = run_starts + ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127)
        tl.store(sources + rows, slot // TOP_K, masks != 0)
        tl.store(positions + slot, rows, masks != 0)
        masks ^= lowest
        rows += 1
    return row + tl.sum(counts, 0)


@triton.jit
def scalemul_sort(
    ids,
    token_stride,
    choice_stride,
    routing,
    tokens,
    first,
    tiles_per_part,
    TOP_K: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """`routing` gets the sources, the positions, the offsets and the counters, in that order."""
    expert, experts = tl.program_id(0), tl.num_programs(0)
    part, parts = tl.program_id(1), tl.num_programs(1)
    slots = tokens * TOP_K  # as a product it is known to be aligned, which keeps the loads wide
    positions = routing + slots
    offsets = positions + slots
    tiles, own_tile = (slots - 1) // (RUNS * RUN) + 1, part * tiles_per_part
    run_starts = tl.arange(0, RUNS) * RUN
    in_tile = run_starts[:, None] + tl.arange(0, RUN)[None, :]
    overlap_with_neighbours(EARLY_START)

    before = tl.zeros((RUNS * 4,), tl.int32)  # for each thread, as many as it loads at once
    for tile in range(tiles):
        bound = tl.where(tile < own_tile, expert + 1, expert).to(tl.uint32)
        loaded = ()
        for load in tl.static_range(RUN // 4):
            at = tile * (RUNS * RUN) + load * RUNS * 4 + tl.arange(0, RUNS * 4)
            loaded += (_keys(ids, token_stride, choice_stride, at, slots, first, TOP_K),)
        for load in tl.static_range(RUN // 4):
            before += (loaded[load] < bound).to(tl.int32)
    row = tl.sum(before, 0)

    for tile in range(own_tile, tl.minimum(own_tile + tiles_per_part, tiles)):
        start = tile * (RUNS * RUN)
        keys = _keys(ids, token_stride, choice_stride, start + in_tile, slots, first, TOP_K)
        row = _rank(
            keys == expert.to(tl.uint32), start + run_starts, row, routing, positions, TOP_K
        )
    tl.store(offsets + expert, row, part == parts - 1)

    # Most slots may be another device's, so all programs share the marking of those.
    program = part * experts + expert
    for piece in range(program, (slots - 1) // RUNS + 1, parts * experts):
        slot = piece * RUNS + tl.arange(0, RUNS)
        key = _keys(ids, token_stride, choice_stride, slot, slots, first, TOP_K)
        tl.store(positions + slot, -1, (slot < slots) & (key >= experts.to(tl.uint32)))
    counter = tl.arange(0, 4)
    tl.store(offsets + experts + counter, 0, (program == 0) & (counter < 3))
