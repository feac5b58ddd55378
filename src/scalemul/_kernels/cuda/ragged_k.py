"""tiled8.cu over groups of K: the gradient of a stack of weights."""

from collections.abc import Iterator
from dataclasses import replace

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import SignatureGrids
from scalemul._kernels.cuda import product, tile_choice, tile_launch, tiled8
from scalemul._kernels.cuda.tile_choice import Offer
from scalemul._kernels.cuda.tile_config import TiledConfig, can_stream
from scalemul._kernels.cuda.tile_costs import estimator
from scalemul._kernels.cuda.tiles8 import Tile8
from scalemul._selection.expert_problems import GROUPED_K, GroupedProblem


def _rejects(problem: GroupedProblem) -> str | None:
    if reason := tile_launch.rejects(problem):
        return reason
    if problem.groups > 1 and problem.out.stack_stride != problem.m * problem.out.strides[0]:
        return "the output's matrices do not lie one right below the other"
    if problem.groups * problem.m * ceil_div(problem.n, 32) > product.MAX_EXTENT:
        return "the output has too many tiles to count in 32 bits"
    return None


def _as_one_product(problem: GroupedProblem, tokens: int) -> GroupedProblem:
    """With as many tiles of `tokens`, each as long as an average group's and its two edges."""
    m = problem.groups * ceil_div(problem.m, tokens) * tokens
    return replace(problem, m=m, k=problem.k // problem.groups + product.SCALE_BLOCK)


def _offers(problem: GroupedProblem) -> Iterator[Offer]:
    """A tile that is taller than a group's result cannot be streamed: it would reach the next."""
    for config, ring in tile_choice.offers_for(problem, can_stream(problem)):
        if config.splits == 1 and config.tile.tokens <= max(problem.m, 64):
            streamed = config.streamed and config.tile.tokens <= problem.m
            yield Offer(replace(config, streamed=streamed), ring)


def _candidates(problem: GroupedProblem) -> Iterator[TiledConfig[Tile8]]:
    return (offer.config for offer in _offers(problem))


def _choose(problem: GroupedProblem) -> TiledConfig[Tile8]:
    def best_with(tokens: int) -> tuple[float, TiledConfig[Tile8]]:
        whole = _as_one_product(problem, tokens)
        own = (offer for offer in offers if offer.config.tile.tokens == tokens)
        return tile_choice.best_of(own, estimator(whole), whole)

    offers = list(_offers(problem))
    heights = sorted({offer.config.tile.tokens for offer in offers})
    return min(map(best_with, heights), key=lambda pair: pair[0])[1]


SPEC = replace(
    tiled8.SPEC,
    op=GROUPED_K,
    signatures=SignatureGrids((tiled8.FP8, tiled8.FP8)),
    rejects=_rejects,
    configure=_choose,
    candidates=_candidates,
    _reads_tiles=False,
)
