"""Chooses the decode kernel's shape: a pure function of the problem and the card.

It spreads the weight over as many warps as the card holds at once, each with its loads out. The
rules come from H100 timings of fourteen weights.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import block_of, is_microscaled
from scalemul._kernels.cuda import product
from scalemul._selection.problem import Problem

SHORT_K, LONG_K = 512, 8192

Shape = tuple[int, int, int, int]  # rows, warps, slice_k, blocks_per_sm

# For each count of codes in a byte and of tokens, the shapes that have enough registers.
_SHAPES: dict[tuple[int, int], tuple[Shape, ...]] = {
    (1, 8): ((16, 16, 64, 2), (16, 8, 64, 4), (16, 4, 128, 4), (16, 8, 128, 2), (32, 4, 64, 4)),
    (1, 16): ((16, 8, 128, 2), (16, 4, 128, 4), (32, 4, 64, 4), (32, 8, 64, 2), (16, 16, 128, 1)),
    (2, 8): ((16, 16, 128, 2), (16, 8, 128, 4), (16, 8, 128, 3), (32, 4, 128, 4), (32, 8, 128, 2)),
    (2, 16): ((16, 8, 128, 2), (32, 16, 128, 1), (32, 8, 128, 2), (32, 4, 128, 4)),
}


@dataclass(frozen=True)
class DecodeConfig:
    """Tuned tables store these fields, so whatever else a variant needs follows from them."""

    tokens: int
    rows: int  # of the weight, for one block
    warps: int
    slice_k: int  # what a warp loads at once
    blocks_per_sm: int
    prefetch_k: int  # bytes of each row

    def __str__(self) -> str:
        return f"{self.rows} rows to a block, K split among {self.warps} warps"


class Pipeline(NamedTuple):
    """How slices reach a warp. decode_shape.cuh explains the bytes."""

    depth: int  # slices that it has in flight
    stages_x: bool  # activations go through shared memory
    warp_line_bytes: int
    token_bytes: int


def _stages_16_tokens(problem: Problem) -> bool:
    """Beside FP32 scales that was timed only on Hopper, which has the shared memory to spare."""
    is_worth_it = is_microscaled(problem.signature["b"]) or "wgmma" in problem.target.features
    return problem.signature["a"].scale is None and is_worth_it


def pipeline_of(problem: Problem, config: DecodeConfig) -> Pipeline:
    per_byte = product.codes_per_byte(problem)
    stages_x = _stages_16_tokens(problem) if config.tokens == 16 else per_byte == 2
    staged = config.slice_k * 2 * stages_x
    is_crowded = config.warps * config.blocks_per_sm > 24
    is_heavy = config.tokens == 16 and config.rows == 32 and config.slice_k == 128
    is_short_of_registers = (per_byte == 2 and is_crowded) or (
        is_heavy and (config.warps == 8 or not product.is_prepared(problem))
    )
    lines = config.tokens * config.warps * config.blocks_per_sm
    depth = 1 if is_short_of_registers or 2 * staged * lines > problem.target.shared_memory else 2
    line = max(config.rows * 4, 128, depth * staged)
    return Pipeline(depth, stages_x, line, line * config.warps + 16 * per_byte)


def row_tiles_per_sm(problem: Problem) -> float:
    return ceil_div(problem.n, 16) / problem.target.processors


def choose(problem: Problem) -> DecodeConfig:
    tiles_per_sm = row_tiles_per_sm(problem)
    if problem.m <= 8:
        tokens, shape = 8, _for_8_tokens(problem, tiles_per_sm)
    else:
        tokens, shape = 16, _for_16_tokens(problem, tiles_per_sm)
    # After an ordinary kernel the prefetch competes with the loads, most of all for short rows.
    divisor = 4 if problem.k <= SHORT_K else product.codes_per_byte(problem)
    return fitted(problem, DecodeConfig(tokens, *shape, _longest_prefetch(problem) // divisor))


def _longest_prefetch(problem: Problem) -> int:
    if product.codes_per_byte(problem) == 2:
        # Whole, the prefetch of a small weight would hold up the loads of the kernel before.
        return max(product.PREFETCH_BYTES * 3 // 4 // problem.n, 256)
    is_short = row_tiles_per_sm(problem) <= 2
    return max(product.PREFETCH_BYTES // problem.n, problem.k // 4 if is_short else 512)


def _for_8_tokens(problem: Problem, tiles_per_sm: float) -> Shape:
    piece = 64 * product.codes_per_byte(problem)
    if tiles_per_sm <= 2:
        return 16, 16, piece, 2
    if piece == 64 and "wgmma" in problem.target.features:
        if problem.k <= SHORT_K:
            return 32, 4, 64, 4
        if problem.signature["a"].scale or tiles_per_sm > 12:
            return 16, 4, 128, 4
    if piece == 64 or 3 < tiles_per_sm <= 4:
        return 16, 8, piece, 4
    return (16, 8, piece, 3) if tiles_per_sm <= 6 else (32, 4, piece, 4)


def _for_16_tokens(problem: Problem, tiles_per_sm: float) -> Shape:
    """They take twice the registers, so half the warps fit. Taller blocks read x half as often."""
    piece, stages_x = 64 * product.codes_per_byte(problem), _stages_16_tokens(problem)
    if tiles_per_sm > 4:
        return 32, 4, piece, 4
    if tiles_per_sm > 2:
        return (32, 8, 128, 2) if stages_x else (16, 4, 128, 4)
    if 2 / 3 < tiles_per_sm <= 1 and stages_x and not is_microscaled(problem.signature["b"]):
        return 16, 16, 128, 1
    is_long = stages_x and tiles_per_sm > 1 and problem.k >= LONG_K
    return (32, 16, piece, 1) if is_long else (16, 8, 128, 2)


def candidates_to_time(problem: Problem) -> Iterator[DecodeConfig]:
    chosen, per_byte = choose(problem), product.codes_per_byte(problem)
    shapes = _SHAPES[per_byte, chosen.tokens]
    if (per_byte, chosen.tokens) == (1, 16) and _stages_16_tokens(problem):
        shapes += ((32, 8, 128, 2), (32, 16, 64, 1))  # only with x out of the registers
    longest = _longest_prefetch(problem) * ("early_start" in problem.target.features)
    prefetches = sorted({longest, chosen.prefetch_k, longest // 4, 0})
    for shape, prefetch_k in itertools.product(shapes, prefetches):
        yield fitted(problem, DecodeConfig(chosen.tokens, *shape, prefetch_k))


def fitted(problem: Problem, config: DecodeConfig) -> DecodeConfig:
    features, w = problem.target.features, problem.signature["b"]
    if "early_start" not in features:  # there is no earlier kernel to prefetch under
        config = replace(config, prefetch_k=0)
    if "nvfp4" in features and config.tokens == 16 and product.codes_per_byte(problem) == 1:
        config = replace(config, slice_k=64)  # Blackwell's code would spill the long slice
    is_tight = block_of(w)[0] == 1 or problem.b.is_tiled  # and a scale a row, or a tile's addresses
    if "nvfp4" in features and config.tokens == 8 and is_tight:
        config = replace(config, blocks_per_sm=config.blocks_per_sm // 2)
    return config
