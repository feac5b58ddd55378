"""Chooses the tiled kernel's tile and split: a pure function of the shape and the card.

Each candidate gets an estimate of its time, in SM cycles, and the least wins. The constants were
fitted to H100 timings of 16 weight shapes at M from 17 to 2048.
"""

from collections.abc import Iterator
from dataclasses import replace

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda.product import SCALE_BLOCK, k_blocks
from scalemul._kernels.cuda.tile_config import TiledConfig, can_stream, usable_sms
from scalemul._kernels.cuda.tiles import EVERY_TILE, Tile, tiles_for
from scalemul._selection.problem import Problem

SPLITS = (1, 2, 3, 4, 6)

# One warpgroup's scale block: its wgmma, then the widening that wgmma does not hide.
CYCLES_PER_TOKEN, CYCLES_TO_WIDEN = 3.3, 260
CYCLES_IDLE_ALONE = 100  # waits that only another warpgroup can fill
DRAM_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE_AND_SM = 1700, 56
CYCLES_TO_STREAM_TOKEN, CYCLES_TO_GATHER_TOKEN, CYCLES_TO_MEET = 9.3, 20, 1300
CYCLES_TO_START_LATE = 560  # a block that fills its SM cannot start under the previous kernel
STACKING_SLOWDOWN = 1.25  # large clusters get placed two to an SM while other SMs idle


def choose(problem: Problem) -> TiledConfig[Tile]:
    return min(candidates(problem), key=lambda config: _cycles(problem, config))


def candidates_to_time(problem: Problem) -> Iterator[TiledConfig[Tile]]:
    """Every tile, not only the weight's eight, and both sides of what `candidates` rules on."""
    for config in candidates(problem, EVERY_TILE):
        if config.tile.tokens >= max(2 * problem.m, 64):  # half of it would be padding
            continue
        can_share = (
            config.splits == 1 and config.tile.tokens >= 128 and problem.target.processors > 1
        )
        for sharers in (1, 2) if can_share else (1,):
            for resident in range(1, config.tile.blocks_per_sm + 1):
                yield replace(config, sharers=sharers, resident=resident)


def candidates(
    problem: Problem, tiles_to_try: tuple[Tile, ...] = ()
) -> Iterator[TiledConfig[Tile]]:
    target = problem.target
    for tile in tiles_to_try or tiles_for(problem.n, target):
        token_tiles = ceil_div(problem.m, tile.tokens)
        tiles = token_tiles * ceil_div(problem.n, tile.rows)
        for splits in SPLITS:
            sms, depth = usable_sms(target, splits), k_blocks(problem) / splits
            if splits > 1 and (depth < 2 or not sms):
                continue
            # Half an SM's shared memory is too shallow a ring for a long or heavy tile.
            needs_deep_ring = tile.tokens > 64 or (tile.tokens == 64 and depth > 32)
            can_pair = tile.blocks_per_sm == 2 and (tile.tokens <= 64 or token_tiles <= 2)
            resident = 2 if can_pair and not (needs_deep_ring and tiles * splits <= sms) else 1
            if splits == 1:
                sharers = 2 if tile.tokens >= 128 and tiles > sms > 1 else 1
                yield TiledConfig(tile, 1, sharers, resident, can_stream(problem))
            elif tiles * splits <= sms * resident:  # a split pays only within one wave
                yield TiledConfig(tile, splits, 1, resident, streamed=False)


def _cycles(problem: Problem, config: TiledConfig[Tile]) -> float:
    tile, sms = config.tile, problem.target.processors
    token_tiles, row_groups = config.tile_counts(problem)
    blocks = token_tiles * row_groups * config.cluster
    per_sm = ceil_div(blocks, usable_sms(problem.target, config.cluster))
    depth = ceil_div(k_blocks(problem), config.splits)

    busy = CYCLES_PER_TOKEN * tile.tokens + CYCLES_TO_WIDEN
    rounds = ceil_div(per_sm, config.resident)
    math = depth * max(per_sm * tile.groups * busy, rounds * (busy + CYCLES_IDLE_ALONE))
    if config.cluster > 2 and config.resident > per_sm and blocks > sms / 2:
        math *= STACKING_SLOWDOWN
    column_bytes = 2 * min(tile.tokens, problem.m) / config.sharers + tile.rows
    l2 = blocks * depth * SCALE_BLOCK * column_bytes / (L2_BYTES_PER_CYCLE_AND_SM * sms)
    dram = problem.n * problem.k / DRAM_BYTES_PER_CYCLE
    main_loop = (math**4 + l2**4 + dram**4) ** 0.25  # they overlap, but not perfectly

    is_split = config.splits > 1
    per_token = CYCLES_TO_GATHER_TOKEN if is_split else CYCLES_TO_STREAM_TOKEN
    leaving = per_sm * tile.groups * tile.tokens * per_token + CYCLES_TO_MEET * is_split
    return main_loop + leaving + CYCLES_TO_START_LATE * (config.resident == 1)
