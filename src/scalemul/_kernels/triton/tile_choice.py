"""Chooses the portable kernel's tile: a pure function of the shape and the card."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import ELEMENTS, block_of
from scalemul._kernels.triton import arithmetic, ragged
from scalemul._kernels.triton.demands import padded
from scalemul._selection.expert_problems import GroupedProblem
from scalemul._selection.problem import Problem
from scalemul._targets.instruction import Instruction, infer_instruction
from scalemul._targets.table import GPUS
from scalemul._targets.target import why_too_old

SPLITS = (1, 2, 4, 8)
MIN_SPLIT_K = 512  # a shorter split does not pay for the kernel that adds the splits up
MAX_SUMS_PER_THREAD = 64  # a second set of accumulators holds each block's product
TALLEST_TILE = 256  # the gates and ups of a block of 128 results
MAX_TOKENS_OF_32_ROWS = 64  # two warps spill with more
ONE_TILE_TOKENS = 48  # whose tile is neither slow for a few nor for many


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
    w, x = arithmetic.dot_elements(problem, config.tile_k)
    # Triton turns a tile that is not contiguous along K as it stores it, so all are K-major.
    infer = functools.partial(infer_instruction, problem.target, tile=tile, warps=config.warps)
    is_before_3_8 = why_too_old(problem.target, "triton", (3, 8)) is not None
    if w == "int8" and "tcgen05" in problem.target.features and is_before_3_8:
        return infer(w, x, instruction="mma")
    found = infer(w, x)
    # Triton turns FP8 into FP16 for the mma of a card whose own has none, and once did for sm_121.
    converts = _has_newer_than_mma(problem) or (problem.target.name == "sm_121" and is_before_3_8)
    if found and found.family == "mma" and w in FP8_ELEMENTS and converts:
        return infer("fp16", "fp16")
    return found


def _has_newer_than_mma(problem: Problem) -> bool:
    return bool(problem.target.features & {"wgmma", "tcgen05"})


def has_one_scale(problem: Problem, role: str, side: int) -> bool:
    """Whether the `side` rows of each of the operand's tiles lie in one scale block."""
    format, offset = problem.signature[role], getattr(problem, role).block_offset[0]
    if ragged.is_picked(problem, role):
        return format.scale is not None and block_of(format)[0] == WHOLE
    return format.scale is not None and block_of(format)[0] % side == offset % side == 0


def choose(problem: Problem) -> PortableConfig:
    return _invariant(problem) if problem.batch_invariant else _fastest(problem)


def _invariant(problem: Problem) -> PortableConfig:
    """mma and wgmma sum alike in tiles of any size, if scaled as often. Others get one tile."""
    groups = problem.groups if isinstance(problem, GroupedProblem) else 1
    if problem.target.backend != "cuda" or "tcgen05" in problem.target.features:
        return _fastest(replace(problem, m=ONE_TILE_TOKENS * groups))
    if _stands_in_for_cublas(problem):
        return _dense_on_hopper(problem)
    largest = _fastest(replace(problem, m=ragged.MANY_TOKENS * groups))
    return _fitted(problem, replace(_fastest(problem), tile_k=largest.tile_k))


def _stands_in_for_cublas(problem: Problem) -> bool:
    """On aligned 16-bit operands and an H100's shared memory, where its tiles were timed."""
    target = problem.target
    is_hopper = "wgmma" in target.features and target.shared_memory >= GPUS["sm_90"].shared_memory
    is_plain = all(
        problem.signature[role].dtype.itemsize == 2
        and getattr(problem, role).strides[1] == 1
        and getattr(problem, role).row_alignment(2) == 16
        for role in "ab"
    )
    return is_hopper and is_plain and problem.op == "matmul" and _most_rows(problem) > 32


def _dense_on_hopper(problem: Problem) -> PortableConfig:
    """The largest tile that nearly fills the card. With no split, the smallest needs a deep ring.

    Unscaled, the products go into one sum 16 at a time, so here a tile's K changes no bits.
    """
    for tokens, stages in ((256, 3), (128, 5)):
        tiles = ragged.likely_tiles(problem, tokens, 128)
        if problem.m > tokens // 2 and tiles >= 0.8 * problem.target.processors:
            return PortableConfig(tokens, 128, 64, 8, stages, 1)
    tokens = _most_tokens(problem)
    return PortableConfig(tokens, 64, 128, 4, {128: 4, 64: 5}.get(tokens, 6), 1)


def _fastest(problem: Problem) -> PortableConfig:
    target, tokens, tile_k = problem.target, _most_tokens(problem), _longest_k(problem)
    rows, warps, stages, programs_per_sm = 64, 4, 4 if tokens <= 64 else 3, 2
    if tokens == 16:  # memory-bound, so it wants many small programs with their loads in flight
        is_short = ragged.likely_tiles(problem, 16, 32) <= target.processors
        is_short &= problem.instruction not in ("wgmma", "tcgen05") and not problem.batch_invariant
        rows, warps, stages, programs_per_sm = (32, 2, 5, 4) if is_short else (64, 4, 4, 8)
    # Where one set of sums will do, a taller tile reads x, and folds it, less often.
    is_wide = (
        tokens >= 64 if _is_grouped_16_bit(problem) else tokens == 128 and _only_folds(problem)
    )
    if is_wide and ragged.likely_tiles(problem, tokens, 128) >= target.processors:
        rows, warps = 128, 8
        if tokens == 128 and "mma" in target.features and not _has_newer_than_mma(problem):
            warps, stages, tile_k = 4, 4, 32  # each warp folds all that it multiplies for itself
    if rows > _most_rows(problem):
        rows, warps, programs_per_sm = 32, 2, 2 * programs_per_sm
        tokens = min(tokens, MAX_TOKENS_OF_32_ROWS)
    if rows < (fewest := ragged.fewest_rows(problem)):
        rows, warps = fewest, 8 if fewest >= 128 else 4
        tokens = min(tokens, MAX_SUMS_PER_THREAD * warps * 32 // rows)

    tiles = ragged.likely_tiles(problem, tokens, rows)
    room = min(
        target.processors * programs_per_sm // tiles, ragged.splittable_k(problem) // MIN_SPLIT_K
    )
    splits = max(count for count in SPLITS if count <= max(room, 1))
    return _fitted(problem, PortableConfig(tokens, rows, tile_k, warps, stages, splits))


def candidates(problem: Problem) -> Iterator[PortableConfig]:
    """The neighbours of `choose`'s tile."""
    target, chosen = problem.target, choose(problem)
    fewest, k = ragged.fewest_rows(problem), ragged.splittable_k(problem)
    most = max(fewest, _most_rows(problem))
    for tokens, (rows, warps), stages, splits in itertools.product(
        {chosen.tokens, max(16, chosen.tokens // 2)},
        ((32, 2), (64, 4), (128, 4), (128, 8), (TALLEST_TILE, 8)),
        (chosen.stages, chosen.stages + 1),
        SPLITS,
    ):
        programs = ragged.likely_tiles(problem, tokens, rows) * splits
        can_split = programs <= 8 * target.processors and k >= splits * MIN_SPLIT_K
        has_registers = tokens * rows <= MAX_SUMS_PER_THREAD * warps * target.lanes
        if fewest <= rows <= most and has_registers and (splits == 1 or can_split):
            tile_k = _longest_k(problem)
            yield _fitted(problem, PortableConfig(tokens, rows, tile_k, warps, stages, splits))


def tallest_tile(problem: Problem) -> int:
    """The most rows that a tile can be made to have, so that it holds whole blocks of results."""
    if _most_rows(problem) == 32 or _is_fp32(problem) or _gathers_scales(problem):
        return 32
    is_cut_up = any(arithmetic.pieces(problem, role) > 1 for role in "ab")
    features = problem.target.features
    would_spill = "tcgen05" in features and ragged.deciding_tokens(problem) > 32
    is_crowded = is_cut_up or would_spill or "wmma" in features
    # A block-scaled tile has 128 rows, and a pair of byte-scaled formats may get one.
    return 128 if is_crowded or len(arithmetic.microscaled(problem)) == 2 else TALLEST_TILE


def _most_rows(problem: Problem) -> int:
    """Triton takes the newest instruction that a tile allows, and 32 rows allow none after mma."""
    features = problem.target.features
    # Triton 3.6 gives FP32 to tcgen05, which rounds it to TF32, even when asked for IEEE.
    would_round = "tcgen05" in features and _is_fp32(problem)
    is_held_back = problem.instruction == "mma" and _has_newer_than_mma(problem)
    return 32 if would_round or is_held_back else 128


def _is_fp32(problem: Problem) -> bool:
    return arithmetic.dot_elements(problem, arithmetic.MIN_TILE_K)[0] == "fp32"


def _is_grouped_16_bit(problem: Problem) -> bool:
    """A plain 16-bit product goes to cuBLAS."""
    is_16_bit = all(format.dtype.itemsize == 2 for _, format in problem.signature.roles)
    return is_16_bit and problem.op != "matmul"


def _only_folds(problem: Problem) -> bool:
    """Whether it has byte scales, and one dot adds each K tile to the sums."""
    moments = {arithmetic.scaled_at(problem, role) for role in "ab"}
    is_whole = all(arithmetic.pieces(problem, role) == 1 for role in "ab")
    return is_whole and moments - {None, "end"} == {"fold"}


def _gathers_scales(problem: Problem) -> bool:
    """Whether a tile may load a scale for every one of its elements, or for every few."""
    pieces = (
        arithmetic.per_scale(problem, role, 32, 32) for role in arithmetic.microscaled(problem)
    )
    return any(max(piece) < 16 for piece in pieces) or not all(
        has_one_scale(problem, role, 64) for role in arithmetic.scaled_by_element(problem)
    )


def _most_tokens(problem: Problem) -> int:
    """Any more would spill registers."""
    features = problem.target.features
    is_rdna = problem.target.backend == "hip" and problem.target.lanes == 32
    is_crowded = _is_fp32(problem) or is_rdna or _gathers_scales(problem)
    if arithmetic.scaled_by_element(problem) or arithmetic.pieces(problem, "a") > 1:
        # mma holds both operands' pieces in registers.
        is_crowded |= "mma" in features and not _has_newer_than_mma(problem)
        is_crowded |= arithmetic.pieces(problem, "a") > 1
    tokens = ragged.tokens_per_group(problem)
    return min(max(16, padded(tokens)), 64 if is_crowded else 128)


def _longest_k(problem: Problem) -> int:
    a, b = (problem.signature[role].scale for role in "ab")
    # Over 128 products of one sign, a coarse sum loses most of what FP16 and FP32 results may.
    would_drift = arithmetic.sums_coarsely(problem) and problem.out_dtype != torch.bfloat16
    would_spill = (a and "wmma" in problem.target.features) or arithmetic.scaled_by_element(problem)
    longest = 64 if would_drift or would_spill or not (a or b) else 128
    if arithmetic.microscaled(problem) and ragged.tokens_per_group(problem) > 32:
        longest = 64  # its values pass through registers
    if _is_fp32(problem) or _gathers_scales(problem) or arithmetic.scaled_by_block(problem):
        longest = 32
    return min(longest, arithmetic.longest_run(problem))


def _most_stages(problem: Problem, config: PortableConfig) -> int:
    """Every stage holds both tiles as stored, and the scales of their elements if they have any.

    One more is set aside for the widened weights and for changes of layout, and room for the
    activations as they are multiplied, if that is not as they are stored. With byte scales the
    weights get such room instead, and on AMD one stage is in registers.
    """
    early, stage = arithmetic.scaled_by_element(problem), 0
    for role, side in (("a", config.tokens), ("b", config.rows)):
        scales = (role in early) * (1 if has_one_scale(problem, role, side) else side)
        stage += side * problem.signature[role].dtype.itemsize + 4 * scales
    x = arithmetic.dot_elements(problem, config.tile_k)[1]
    widened = config.tokens * ELEMENTS[x].itemsize * arithmetic.pieces(problem, "a")
    widened *= x != problem.signature["a"].element
    if arithmetic.microscaled(problem):
        widened += config.rows * ELEMENTS[x].itemsize * arithmetic.pieces(problem, "b")
        stages = ((problem.target.shared_memory - 2048) // config.tile_k - widened) // stage
        return stages + (problem.target.backend == "hip")
    return (problem.target.shared_memory // config.tile_k - widened) // stage - 1


def _fitted(problem: Problem, config: PortableConfig) -> PortableConfig:
    """Shortens the K tile until three stages fit in shared memory, and drops stages that do not."""
    stages = config.stages
    if problem.target.backend == "hip":  # its loads wait in registers, so more stages only spill
        stages = min(stages, 2)
    shortest = (
        arithmetic.MIN_FOLDED_TILE_K if arithmetic.microscaled(problem) else arithmetic.MIN_TILE_K
    )
    while config.tile_k > shortest and _most_stages(problem, config) < min(stages, 3):
        config = replace(config, tile_k=config.tile_k // 2)
    return replace(config, stages=max(1, min(stages, _most_stages(problem, config))))
