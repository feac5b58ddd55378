"""Chooses the 8-bit kernel's tile and split: a pure function of the shape and the card.

Each candidate gets an estimate of its time, in SM cycles, and the least wins. The constants were
fitted to H100 timings of 12 weight shapes at M from 32 to 2048.
"""

from collections.abc import Iterator
from dataclasses import replace

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda.product import SCALE_BLOCK, k_blocks
from scalemul._kernels.cuda.tile_config import TiledConfig, can_stream, usable_sms
from scalemul._kernels.cuda.tiles8 import EVERY_TILE, Tile8
from scalemul._selection.problem import Problem

SPLITS = (2, 4)
MOST_SPLIT_TOKENS = 192  # a larger tile has too many sums to send


def choose(problem: Problem) -> TiledConfig[Tile8]:
    return min(_candidates(problem), key=lambda config: _cycles(problem, config))


def candidates_to_time(problem: Problem) -> Iterator[TiledConfig[Tile8]]:
    """Also the other side of what `_candidates` rules on."""
    for config in _candidates(problem):
        yield config
        if config.splits == 1 and config.tile.groups > 1 and problem.target.processors > 1:
            yield replace(config, sharers=3 - config.sharers)


def _candidates(problem: Problem) -> Iterator[TiledConfig[Tile8]]:
    target = problem.target
    for tile in EVERY_TILE:
        if tile.tokens >= 2 * max(problem.m, 48):  # half of it would be padding
            continue
        tiles = ceil_div(problem.m, tile.tokens) * ceil_div(problem.n, tile.rows)
        # Sharing x saves power, which limits a long product. It slows the start of a short one.
        sharers = 2 if tile.groups > 1 and tiles > 2 * target.processors > 2 else 1
        for resident in range(1, tile.blocks_per_sm + 1):
            yield TiledConfig(tile, 1, sharers, resident, can_stream(problem))
            for splits in SPLITS if tile.tokens <= MOST_SPLIT_TOKENS else ():
                is_one_wave = tiles * splits <= usable_sms(target, splits) * resident
                if is_one_wave and k_blocks(problem) >= 2 * splits:
                    yield TiledConfig(tile, splits, 1, resident, streamed=False)


def _cycles(problem: Problem, config: TiledConfig[Tile8]) -> float:
    tile, sms = config.tile, problem.target.processors
    token_tiles, row_groups = config.tile_counts(problem)
    blocks = token_tiles * row_groups * config.cluster
    per_sm = ceil_div(blocks, usable_sms(problem.target, config.cluster))
    depth, area = ceil_div(k_blocks(problem), config.splits), tile.tokens * tile.rows / 32
    busy = 0.74 * area + 0.87 * (tile.tokens + tile.rows)
    l2 = (
        blocks
        * depth
        * SCALE_BLOCK
        * (min(tile.tokens, problem.m) / config.sharers + tile.rows)
        / 48
        / sms
    )
    return (
        ((depth * per_sm * busy) ** 4 + l2**4 + (problem.n * problem.k / 1820) ** 4) ** 0.25
        + (config.splits > 1) * (500 + 10 * area)
        + 2.4 * area
    )
