"""How the portable kernels multiply two formats: when scales apply, and in which types.

`triton` multiplies exact codes and scales the product of each K tile, which must therefore lie
inside one scale block of each operand. Where no tile can, `triton_dequant` scales the elements.
MX and NVFP4 blocks are too short to be tiles, so their scales are folded into the codes.
"""

import math

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import (
    NAMED_FORMATS,
    SCALED_ELEMENTS,
    block_of,
    has_global_scale,
    is_microscaled,
    long_axis,
)
from scalemul._kernels.triton import ragged
from scalemul._kernels.triton.operands import Moment
from scalemul._selection.expert_problems import GROUPED_K
from scalemul._selection.problem import Problem
from scalemul._targets.instruction import multiplied_as
from scalemul._targets.target import Target, why_too_old

MIN_TILE_K = 16
MIN_8_BIT_TILE_K = 32
MIN_FOLDED_TILE_K = 32  # Triton gives each of mma's four threads along K eight 4-bit codes
# Two BF16 pieces can be 2^-15 off in a product, which from this K on is what FP32 sums may lose.
MIN_K_FOR_TWO_PIECES = 256
MAX_ROWS_CUT_UP = 32


def microscaled(problem: Problem) -> list[str]:
    """The roles whose scales are bytes."""
    return [role for role, format in problem.signature.roles if is_microscaled(format)]


def per_byte(problem: Problem, role: str) -> tuple[int, int]:
    """How many of the operand's rows, and of its columns, share a stored element."""
    if (format := problem.signature[role]).element != "e2m1":
        return 1, 1
    return (1, 2) if long_axis(format) == -1 else (2, 1)


def _k_blocks(problem: Problem) -> dict[str, tuple[int, int]]:
    """The side and the offset along K of the blocks of each operand with FP32 scales."""
    return {
        role: (block_of(format)[1], getattr(problem, role).block_offset[1])
        for role, format in problem.signature.roles
        if format.scale and not is_microscaled(format)
    }


def _common_run(blocks: list[tuple[int, int]]) -> int:
    """The longest power of two of columns by which K can be cut at the end of every block."""
    ending = [(side, offset) for side, offset in blocks if side != WHOLE]
    apart = ending[0][1] - ending[-1][1] if ending else 0
    return min([apart & -apart or WHOLE, *(side for side, _ in ending)])


def scaled_by_element(problem: Problem) -> list[str]:
    """The roles whose scales cannot wait for the product of a tile."""
    blocks = _k_blocks(problem)
    if roles := [role for role, (side, _) in blocks.items() if side < MIN_TILE_K]:
        return roles
    if microscaled(problem):
        is_packed = any(per_byte(problem, role)[1] == 2 for role in "ab")
        return [  # no tile may begin inside a byte
            role
            for role, (side, offset) in blocks.items()
            if side < MIN_FOLDED_TILE_K or (is_packed and offset % 2)
        ]
    return ["b"] if _common_run([*blocks.values()]) < MIN_TILE_K else []


def why_scaled_by_element(problem: Problem) -> str | None:
    blocks, roles = _k_blocks(problem), scaled_by_element(problem)
    if not roles or microscaled(problem):
        return None
    if blocks[roles[0]][0] < MIN_TILE_K:
        return f"the scale blocks of {' and '.join(roles)} do not run along the summed axis"
    return (
        f"a and b start {blocks['a'][1]} and {blocks['b'][1]} columns into their scale blocks "
        f"along the summed axis; it needs a difference that is a multiple of {MIN_TILE_K}"
    )


def _blocks_over_tiles(problem: Problem) -> list[tuple[int, int]]:
    early = scaled_by_element(problem)
    return [block for role, block in _k_blocks(problem).items() if role not in early]


def longest_run(problem: Problem) -> int:
    """The longest K tile whose product has one scale."""
    return _common_run(_blocks_over_tiles(problem))


def lead_in(problem: Problem, tile_k: int) -> int:
    """How far before column 0 the first tile begins, so that tiles end where blocks do."""
    if longest_run(problem) != WHOLE:
        return max(offset % tile_k for _, offset in _blocks_over_tiles(problem))
    # Byte scales can follow any tile, but 4-bit codes must have it begin with a byte.
    roles = sorted(microscaled(problem), key=lambda role: per_byte(problem, role)[1])
    return getattr(problem, roles[-1]).block_offset[1] % tile_k if roles else 0


def per_scale(problem: Problem, role: str, side: int, tile_k: int) -> tuple[int, int]:
    """The rows and the columns of each piece of a tile that is sure to have just one byte scale."""
    rows, columns = block_of(problem.signature[role])
    row_offset, k_offset = getattr(problem, role).block_offset
    apart = k_offset - lead_in(problem, tile_k)
    down = 1 if ragged.is_picked(problem, role) else math.gcd(rows, side, row_offset)
    return down, math.gcd(columns, tile_k, apart)


def scaled_by_block(problem: Problem) -> bool:
    """Whether each MX block is a K tile. FP16 has no range to fold its scale into.

    Cutting the FP16 operand into BF16 pieces is the cheaper way only while it has few rows.
    """
    a, b = (problem.signature[role] for role in "ab")
    tokens = ragged.deciding_tokens(problem)
    dense, other, rows = (a, b, tokens) if a.scale is None else (b, a, problem.n)
    is_mx_along_k = other.scale == NAMED_FORMATS["mxfp8"].scale
    return dense.element == "fp16" and is_mx_along_k and rows > MAX_ROWS_CUT_UP


def scaled_at(problem: Problem, role: str) -> Moment | None:
    """Two scales are applied together, as their product: either alone may overflow the sums."""
    if problem.signature[role].scale is None:
        return None
    if role in microscaled(problem):
        return "block" if scaled_by_block(problem) else "fold"
    if role in scaled_by_element(problem):
        return "element"
    return "end" if longest_run(problem) == WHOLE else "tile"


def dot_elements(problem: Problem, tile_k: int) -> tuple[str, str]:
    """The types in which `b` and `a` reach the dot."""
    target, (a, b) = problem.target, (problem.signature[role].element for role in "ab")
    has_nvfp4 = any(has_global_scale(format) for _, format in problem.signature.roles)
    if scaled_by_block(problem) or (has_nvfp4 and "fp16" in (a, b)):
        return "fp16", "fp16"  # which holds any code, and any e2m1 code times any e4m3 scale
    if scaled_by_element(problem) or microscaled(problem):
        # BF16 has FP32's range, and pieces make up the precision.
        wide = "bf16" if "bf16" in target.features and "fp32" not in (a, b) else "fp32"
        return wide, wide
    pair = multiplied_as(b, a, target)
    if pair[0] not in SCALED_ELEMENTS:
        return pair
    is_native = tile_k >= MIN_8_BIT_TILE_K and (a == b or _can_mix_fp8(target, tile_k))
    return pair if is_native else ("fp16", "fp16")


def _can_mix_fp8(target: Target, tile_k: int) -> bool:
    """Triton 3.6 fails to for wmma, and for gfx950's instructions that take a short K.

    On gfx942 it does worse: it swaps the operands but not their types, and the product is wrong.
    """
    if "mfma" not in target.features:
        return "wmma" not in target.features
    return tile_k >= 128 if "mx" in target.features else not why_too_old(target, "triton", (3, 7))


def sums_coarsely(problem: Problem) -> bool:
    """NVIDIA's FP8 tensor cores cut each product to 13 bits below the largest sum so far."""
    is_fp8 = dot_elements(problem, MIN_8_BIT_TILE_K)[0] in FP8_ELEMENTS
    return is_fp8 and problem.target.backend == "cuda"


def pieces(problem: Problem, role: str) -> int:
    """How many BF16 numbers it takes to stand for one of the operand's values."""
    early = scaled_by_element(problem)
    if dot_elements(problem, MIN_TILE_K)[0] != "bf16":
        return 1
    if role in early:
        is_long = problem.k >= MIN_K_FOR_TWO_PIECES and problem.op != GROUPED_K  # of any length
        return 2 if is_long else 3
    return 2 if problem.signature[role].element == "fp16" else 1
