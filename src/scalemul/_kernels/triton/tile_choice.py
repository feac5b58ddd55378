"""Chooses the portable kernel's tile: a pure function of the shape and the card."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from scalemul._formats.blocks import ceil_div
from scalemul._selection.problem import Problem
from scalemul._targets.instruction import Instruction, infer_instruction

SPLITS = (1, 2, 4, 8)
MIN_SPLIT_K = 512  # a shorter split does not pay for the kernel that adds the splits up
MAX_SUMS_PER_THREAD = 64  # a second set of accumulators holds each block's product


@dataclass(frozen=True)
class PortableConfig:
    tokens: int
    rows: int
    tile_k: int
    warps: int
    stages: int
    splits: int

    def __str__(self) -> str:
        split = f", K split {self.splits} ways" * (self.splits > 1)
        return f"tiles of {self.tokens} tokens x {self.rows} rows{split}"


def instruction_of(problem: Problem, config: PortableConfig) -> Instruction | None:
    """The weight is the left operand."""
    tile = config.rows, config.tokens, config.tile_k
    x, w = problem.signature["a"], problem.signature["b"]
    return infer_instruction(problem.target, w, x, tile=tile, warps=config.warps)


def choose(problem: Problem) -> PortableConfig:
    target, tokens = problem.target, _most_tokens(problem)
    rows, warps, stages, programs_per_sm = 64, 4, 4 if tokens <= 64 else 3, 2
    if tokens == 16:  # memory-bound, so it wants many small programs with their loads in flight
        is_short = problem.n <= 32 * target.processors
        is_short &= problem.instruction not in ("wgmma", "tcgen05")
        rows, warps, stages, programs_per_sm = (32, 2, 5, 4) if is_short else (64, 4, 4, 8)
    if rows > _most_rows(problem):
        rows, warps, programs_per_sm = 32, 2, 2 * programs_per_sm

    tiles = ceil_div(problem.m, tokens) * ceil_div(problem.n, rows)
    room = min(target.processors * programs_per_sm // tiles, problem.k // MIN_SPLIT_K)
    splits = max(count for count in SPLITS if count <= max(room, 1))
    return _fitted(
        problem, PortableConfig(tokens, rows, _longest_k(problem), warps, stages, splits)
    )


def candidates(problem: Problem) -> Iterator[PortableConfig]:
    """The neighbours of `choose`'s tile."""
    target, chosen = problem.target, choose(problem)
    for tokens, (rows, warps), stages, splits in itertools.product(
        {chosen.tokens, max(16, chosen.tokens // 2)},
        ((32, 2), (64, 4), (128, 4), (128, 8)),
        (chosen.stages, chosen.stages + 1),
        SPLITS,
    ):
        programs = ceil_div(problem.m, tokens) * ceil_div(problem.n, rows) * splits
        can_split = programs <= 8 * target.processors and problem.k >= splits * MIN_SPLIT_K
        has_registers = tokens * rows <= MAX_SUMS_PER_THREAD * warps * target.lanes
        if rows <= _most_rows(problem) and has_registers and (splits == 1 or can_split):
            tile_k = _longest_k(problem)
            yield _fitted(problem, PortableConfig(tokens, rows, tile_k, warps, stages, splits))


def _most_rows(problem: Problem) -> int:
    """Triton takes the newest instruction that a tile allows, and 32 rows allow none after mma."""
    features = problem.target.features
    # Triton 3.6 gives FP32 to tcgen05, which rounds it to TF32, even when asked for IEEE.
    would_round = "tcgen05" in features and problem.signature["a"].element == "fp32"
    is_held_back = problem.instruction == "mma" and features & {"wgmma", "tcgen05"}
    return 32 if would_round or is_held_back else 128


def _most_tokens(problem: Problem) -> int:
    itemsize = problem.signature["a"].dtype.itemsize
    is_rdna = problem.target.backend == "hip" and problem.target.lanes == 32
    most = 64 if itemsize == 4 or is_rdna else 128  # any more would spill registers
    return min(max(16, 1 << (problem.m - 1).bit_length()), most)


def _longest_k(problem: Problem) -> int:
    scale, itemsize = problem.signature["b"].scale, problem.signature["a"].dtype.itemsize
    return min(128 if itemsize == 2 else 32, scale.block[1] if scale else 64)


def _fitted(problem: Problem, config: PortableConfig) -> PortableConfig:
    """Shortens the K tile until three stages fit in shared memory, and drops stages that do not."""
    x, w = (problem.signature[role].dtype.itemsize for role in "ab")
    # Every stage holds both tiles as stored. One more is set aside, for the widened weights and
    # for changes of layout.
    columns = problem.target.shared_memory // (config.tokens * x + config.rows * w)
    stages, tile_k = config.stages, config.tile_k
    if problem.target.backend == "hip":  # its loads wait in registers, so more stages only spill
        stages = min(stages, 2)
    while tile_k > 16 and columns // tile_k - 1 < min(stages, 3):
        tile_k //= 2
    return replace(config, tile_k=tile_k, stages=max(1, min(stages, columns // tile_k - 1)))
