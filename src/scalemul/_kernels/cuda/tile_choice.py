"""Chooses the tiled kernel's tile and split: a pure function of the shape and the card.

Each candidate gets an estimate of its time, in SM cycles, and the least wins. The constants were
fitted to H100 timings at M from 17 to 2048: of 16 weight shapes with FP32 scales, and of 12 with
byte scales.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import is_microscaled
from scalemul._kernels.cuda.product import SCALE_BLOCK, codes_per_byte, k_blocks
from scalemul._kernels.cuda.tile_config import TiledConfig, can_stream, usable_sms
from scalemul._kernels.cuda.tiles import EVERY_TILE, Tile, tiles_for
from scalemul._selection.problem import Problem

SPLITS = (1, 2, 3, 4, 6)

DRAM_BYTES_PER_CYCLE = 1700
CYCLES_TO_MEET = 1300
STACKING_SLOWDOWN = 1.25  # large clusters get placed two to an SM while other SMs idle


class _Costs(NamedTuple):
    """In cycles. The first four are for one warpgroup's scale block."""

    per_token: float  # its wgmma
    to_widen: float  # what wgmma does not hide
    least_per_token: float  # once it hides all
    idle_alone: float  # waits that only another warpgroup can fill
    to_stream_token: float
    to_gather_token: float
    to_start_late: float  # a block that fills its SM cannot start under the previous kernel
    l2_bytes_per_cycle_and_sm: float


_WITH_FP32_SCALES = _Costs(3.3, 260, 0, 100, 9.3, 20, 560, 56)
_WITH_BYTE_SCALES = _Costs(2.0, 300, 4.1, 82, 8.1, 16, 400, 72)


def choose(problem: Problem) -> TiledConfig[Tile]:
    return min(
        (c for c in candidates(problem) if c.splits == 1 or not problem.batch_invariant),
        key=lambda config: _cycles(problem, config),
    )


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
            is_long = depth > 32 and codes_per_byte(problem) == 1
            needs_deep_ring = tile.tokens > 64 or (tile.tokens == 64 and is_long)
            can_pair = tile.blocks_per_sm == 2 and (tile.tokens <= 64 or token_tiles <= 2)
            streamed = splits == 1 and can_stream(problem)
            if tile.overlaps(problem):
                stages = tile.memory(problem).stages(target, 2, streamed)
                can_pair, needs_deep_ring = can_pair and stages > 2, needs_deep_ring or stages < 4
                if tile.groups * tile.blocks_per_sm > 2 and stages <= 2 and not tiles_to_try:
                    continue  # it is short of registers for the sake of a pair that does not fit
            resident = 2 if can_pair and not (needs_deep_ring and tiles * splits <= sms) else 1
            if splits == 1:
                sharers = 2 if tile.tokens >= 128 and tiles > sms > 1 else 1
                yield TiledConfig(tile, 1, sharers, resident, streamed)
            elif tiles * splits <= sms * resident:  # a split pays only within one wave
                yield TiledConfig(tile, splits, 1, resident, streamed)


def _cycles(problem: Problem, config: TiledConfig[Tile]) -> float:
    tile, sms = config.tile, problem.target.processors
    token_tiles, row_groups = config.tile_counts(problem)
    blocks = token_tiles * row_groups * config.cluster
    per_sm = ceil_div(blocks, usable_sms(problem.target, config.cluster))
    depth = ceil_div(k_blocks(problem), config.splits)

    w = problem.signature["b"]
    costs = _WITH_BYTE_SCALES if is_microscaled(w) else _WITH_FP32_SCALES
    weight_bytes = 1 / codes_per_byte(problem) + is_microscaled(w) / 32

    busy = max(costs.per_token * tile.tokens + costs.to_widen, costs.least_per_token * tile.tokens)
    rounds = ceil_div(per_sm, config.resident)
    math = depth * max(per_sm * tile.groups * busy, rounds * (busy + costs.idle_alone))
    if config.cluster > 2 and config.resident > per_sm and blocks > sms / 2:
        math *= STACKING_SLOWDOWN
    column_bytes = 2 * min(tile.tokens, problem.m) / config.sharers + tile.rows * weight_bytes
    l2 = blocks * depth * SCALE_BLOCK * column_bytes / (costs.l2_bytes_per_cycle_and_sm * sms)
    dram = problem.n * problem.k * weight_bytes / DRAM_BYTES_PER_CYCLE
    main_loop = (math**4 + l2**4 + dram**4) ** 0.25  # they overlap, but not perfectly

    is_split = config.splits > 1
    per_token = costs.to_gather_token if is_split else costs.to_stream_token
    leaving = per_sm * tile.groups * tile.tokens * per_token + CYCLES_TO_MEET * is_split
    return main_loop + leaving + costs.to_start_late * (config.resident == 1)
