"""Chooses a tiled kernel's tile and split: a pure function of the shape and the card.

Each configuration gets an estimate of its time, and the least wins. A weight is first given a few
compiled variants, those that win at some usual M, and every M chooses among their configurations.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import tiles, tiles8
from scalemul._kernels.cuda.decode_choice import SHORT_K
from scalemul._kernels.cuda.product import SCALE_BLOCK, k_blocks
from scalemul._kernels.cuda.tile_config import TiledConfig, can_stream, stages_of, usable_sms
from scalemul._kernels.cuda.tile_costs import Estimate, estimator
from scalemul._selection.problem import Layout, Problem

CLUSTERS, TEAMS = (1, 2, 3, 4, 6), (1, 2, 4)
# With the decode kernel's, a weight needs at most 10 kernels, or 12 for 8-bit activations.
MOST_VARIANTS, MOST_8_BIT_VARIANTS = 8, 11
USUAL_TOKENS = (4096, 64, 256, 32, 128, 1024, 512, 16, 2048, 96, 48, 192, 384, 768, 1536)
ONE_FROM_EACH_BAND = (16, 64, 256, 4096)
WAVES_TO_SHARE_X = 3  # sharing slows the start of a short product
DECODE_KERNEL_FACTOR = 0.85  # its time for a few tokens, over the best tile's
MAX_CACHED_WEIGHTS = 256


class Offer(NamedTuple):
    config: TiledConfig[Any]
    ring: float  # the scale blocks that it holds


def choose(problem: Problem) -> TiledConfig[Any]:
    offers, estimate = _shortlist(_weight_of(problem), can_stream(problem))
    return best_of(offers, estimate, problem)[1]


def best_of(
    offers: Iterable[Offer], estimate: Estimate, problem: Problem
) -> tuple[float, TiledConfig[Any]]:
    suited = [offer for offer in offers if _suits(problem, offer.config)]
    likely = [offer for offer in suited if _is_in_proportion(problem, offer.config.tile.tokens)]
    timed = ((estimate(config, ring, problem.m), config) for config, ring in likely or suited)
    return min(timed, key=lambda pair: pair[0])


def candidates_to_time(problem: Problem) -> Iterator[TiledConfig[Any]]:
    """Every tile, not only the weight's few, and both sides of what `_suits` rules on."""
    for config, _ in offers_for(problem, can_stream(problem)):
        if _is_half_padding(problem, config.tile.tokens):
            continue
        packed = replace(config, resident=min(2, config.tile.blocks_per_sm // config.teams))
        if config.splits == config.teams or _is_one_wave(problem, packed):
            yield config


def _is_half_padding(problem: Problem, tokens: int) -> bool:
    return tokens >= 2 * max(problem.m, 48 if problem.signature["a"].scale else 32)


def _is_in_proportion(problem: Problem, tokens: int) -> bool:
    """The estimates were fitted to no other tiles."""
    return not _is_half_padding(problem, tokens) and (tokens >= 64 or 3 * tokens >= problem.m)


def offers_for(problem: Problem, streams: bool) -> Iterator[Offer]:
    """Every configuration that can run, whatever M."""
    target, length = problem.target, k_blocks(problem)
    for tile in (tiles8 if problem.signature["a"].scale else tiles).EVERY_TILE:
        memory = tile.memory(problem)
        for teams, cluster, resident in itertools.product(TEAMS, CLUSTERS, (1, 2)):
            splits = teams * cluster
            if splits > length or not tile.takes(problem, splits, teams, resident):
                continue
            streamed = streams and splits == 1
            config = TiledConfig(tile, splits, 1, resident, streamed, teams)
            stages = stages_of(problem, config)
            ring = stages * tile.stage_k / SCALE_BLOCK
            fours = ceil_div(tile.fours(tile.tokens), splits) * splits
            has_inbox = streamed or fours * 2048 * tile.groups <= stages * memory.operands
            if ring < tile.shortest_ring or not has_inbox:
                continue
            for sharers in (1, 2) if splits == 1 and tile.tokens >= 128 else (1,):
                if usable_sms(target, cluster * sharers):
                    yield Offer(replace(config, sharers=sharers), ring)


def _tiles(problem: Problem, config: TiledConfig[Any]) -> int:
    return ceil_div(problem.m, config.tile.tokens) * ceil_div(problem.n, config.tile.rows)


def _is_one_wave(problem: Problem, config: TiledConfig[Any]) -> bool:
    room = usable_sms(problem.target, config.cluster) * config.resident
    return _tiles(problem, config) * config.cluster <= room


def _suits(problem: Problem, config: TiledConfig[Any]) -> bool:
    if config.sharers > 1:
        waves = _tiles(problem, config) / problem.target.processors
        return (
            waves > WAVES_TO_SHARE_X and problem.k > SHORT_K and not _pairs_badly(problem, config)
        )
    return config.cluster == 1 or problem.batch_invariant or _is_one_wave(problem, config)


def _pairs_badly(problem: Problem, config: TiledConfig[Any]) -> bool:
    """Where x is the lesser part of a stage, sharing it does not repay a block with no rows."""
    tile = config.tile
    is_odd = ceil_div(problem.n, tile.rows) % 2 == 1
    return is_odd and tile.tokens * problem.signature["a"].dtype.itemsize < tile.rows


def _weight_of(problem: Problem) -> Problem:
    """Without what differs among the calls on one weight."""
    a = Layout((problem.k, 1), block_offset=(0, problem.a.block_offset[1]))
    return replace(problem, m=1, a=a, out=Layout((problem.n, 1)), bias_dtype=None)


@functools.lru_cache(maxsize=MAX_CACHED_WEIGHTS)
def _shortlist(weight: Problem, streams: bool) -> tuple[Sequence[Offer], Estimate]:
    offers, estimate = list(offers_for(weight, streams)), estimator(weight)
    if weight.batch_invariant:
        splits = _splits_for_every_m(weight)
        offers = [offer for offer in offers if offer.config.splits == splits]
    is_8_bit = weight.signature["a"].scale is not None

    def variant(config: TiledConfig[Any]) -> Hashable:
        return config.tile, is_8_bit and config.splits > 1

    # The first serves the longest prompts, which no usual M may stand for on a narrow weight.
    variants = set()
    for m in (1 << 24, *USUAL_TOKENS):
        variants.add(variant(best_of(offers, estimate, replace(weight, m=m))[1]))
        if len(variants) == (MOST_8_BIT_VARIANTS if is_8_bit else MOST_VARIANTS):
            break
    return [offer for offer in offers if variant(offer.config) in variants], estimate


def _splits_for_every_m(weight: Problem) -> int:
    """Only the split changes a sum's bits. This one costs the least in its worst band."""
    offers, estimate = list(offers_for(weight, can_stream(weight))), estimator(weight)
    bands = [replace(weight, m=m) for m in ONE_FROM_EACH_BAND]
    by_splits = {
        splits: [offer for offer in offers if offer.config.splits == splits]
        for splits in sorted({offer.config.splits for offer in offers})
    }
    times = {
        splits: [best_of(own, estimate, band)[0] for band in bands]
        for splits, own in by_splits.items()
    }
    least = [min(each) for each in zip(*times.values(), strict=True)]
    least[0] *= DECODE_KERNEL_FACTOR
    return min(times, key=lambda splits: max(map(operator.truediv, times[splits], least)))
