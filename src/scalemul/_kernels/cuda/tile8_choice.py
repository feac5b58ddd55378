"""Chooses the 8-bit kernel's tile and split: a pure function of the shape and the card.

Each candidate gets an estimate of its time, in SM cycles, and the least wins. The constants were
fitted to H100 timings of 12 weight shapes at M from 32 to 2048.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda.product import SCALE_BLOCK, k_blocks
from scalemul._kernels.cuda.tile_config import TiledConfig, can_stream, usable_sms
from scalemul._kernels.cuda.tiles8 import EVERY_TILE, Tile8
from scalemul._selection.problem import Problem

SPLITS = (2, 4)
MOST_SPLIT_SUMS = 192 * 128  # a larger tile has too many sums to send

# For each 1024 sums of a tile. The first is for one scale block.
CYCLES_TO_MULTIPLY, CYCLES_BETWEEN_TILES, CYCLES_TO_STORE, CYCLES_TO_GATHER = 26, 140, 53, 360
CYCLES_PER_OPERAND_ROW = 0.52  # its way through shared memory
CYCLES_IDLE_ALONE = 61  # waits that only another warpgroup can fill
CYCLES_TO_FILL_STAGE, CYCLES_TO_MEET = 2100, 640
CYCLES_TO_START_LATE = 1900  # unless half the SMs are free, it cannot start under the last
DRAM_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE_AND_SM = 1900, 54


def choose(problem: Problem) -> TiledConfig[Tile8]:
    configs = (config for config in candidates(problem) if not _may_stack(problem, config))
    return min(
        (c for c in configs if c.splits == 1 or not problem.batch_invariant),
        key=lambda config: cycles(problem, config),
    )


def _may_stack(problem: Problem, config: TiledConfig[Tile8]) -> bool:
    """Started under another kernel, blocks pair up on the SMs that free first, and others idle."""
    blocks = math.prod(config.tile_counts(problem)) * config.cluster
    return config.resident > 1 and blocks <= problem.target.processors


def candidates_to_time(problem: Problem) -> Iterator[TiledConfig[Tile8]]:
    """Also the other side of what `candidates` rules on."""
    for config in candidates(problem):
        yield config
        if config.splits == 1 and config.tile.groups > 1 and problem.target.processors > 1:
            yield replace(config, sharers=3 - config.sharers)


def candidates(problem: Problem) -> Iterator[TiledConfig[Tile8]]:
    target = problem.target
    for tile in EVERY_TILE:
        if tile.tokens >= 2 * max(problem.m, 48):  # half of it would be padding
            continue
        tiles = ceil_div(problem.m, tile.tokens) * ceil_div(problem.n, tile.rows)
        # Sharing x saves power, which limits a long product. It slows the start of a short one.
        sharers = 2 if tile.groups > 1 and tiles > 2 * target.processors > 2 else 1
        for resident in range(1, tile.blocks_per_sm + 1):
            yield TiledConfig(tile, 1, sharers, resident, can_stream(problem))
            for splits in SPLITS if tile.tokens * tile.rows <= MOST_SPLIT_SUMS else ():
                is_one_wave = tiles * splits <= usable_sms(target, splits) * resident
                if is_one_wave and k_blocks(problem) >= 2 * splits:
                    yield TiledConfig(tile, splits, 1, resident, streamed=False)


def cycles(problem: Problem, config: TiledConfig[Tile8]) -> float:
    tile, sms = config.tile, problem.target.processors
    blocks = math.prod(config.tile_counts(problem)) * config.cluster
    per_sm = ceil_div(blocks, usable_sms(problem.target, config.cluster))
    depth, sums = ceil_div(k_blocks(problem), config.splits), tile.tokens * tile.rows / 1024

    busy = CYCLES_TO_MULTIPLY * sums + CYCLES_PER_OPERAND_ROW * (tile.tokens + tile.rows)
    busy += CYCLES_IDLE_ALONE * (tile.groups * min(per_sm, config.resident) == 1)
    column_bytes = min(tile.tokens, problem.m) / config.sharers + tile.rows
    stages = tile.memory(problem).stages(problem.target, config.resident, config.streamed)
    limits = (
        depth * per_sm * busy,
        blocks * depth * SCALE_BLOCK * column_bytes / (L2_BYTES_PER_CYCLE_AND_SM * sms),
        problem.n * problem.k / DRAM_BYTES_PER_CYCLE,
        depth * ceil_div(per_sm, config.resident) * CYCLES_TO_FILL_STAGE / stages,
    )
    main_loop = sum(limit**4 for limit in limits) ** 0.25  # they overlap, but not perfectly

    leaving = CYCLES_TO_STORE * sums
    if config.splits > 1:
        leaving = CYCLES_TO_MEET + CYCLES_TO_GATHER * sums * per_sm
    starts_late = 2 * blocks > sms
    between = CYCLES_BETWEEN_TILES * sums * (per_sm - 1)
    return main_loop + between + leaving + CYCLES_TO_START_LATE * starts_late
