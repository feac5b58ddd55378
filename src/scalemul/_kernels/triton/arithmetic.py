"""How the portable kernels multiply two formats: when scales apply, and in which types.

`triton` multiplies exact codes and scales the product of each K tile, which must therefore lie
inside one scale block of each operand. Where no tile can, `triton_dequant` scales the elements.
"""

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import SCALED_ELEMENTS, block_of
from scalemul._kernels.triton.operands import Moment
from scalemul._selection.problem import Problem
from scalemul._targets.instruction import multiplied_as
from scalemul._targets.target import Target, why_too_old

MIN_TILE_K = 16
MIN_8_BIT_TILE_K = 32
# Two BF16 pieces can be 2^-15 off in a product, which from this K on is what FP32 sums may lose.
MIN_K_FOR_TWO_PIECES = 256


def _k_blocks(problem: Problem) -> dict[str, tuple[int, int]]:
    """The side and the offset along K of each quantized operand's blocks."""
    return {
        role: (block_of(format)[1], getattr(problem, role).block_offset[1])
        for role, format in problem.signature.roles
        if format.scale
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
    return ["b"] if _common_run([*blocks.values()]) < MIN_TILE_K else []


def why_scaled_by_element(problem: Problem) -> str | None:
    blocks, roles = _k_blocks(problem), scaled_by_element(problem)
    if not roles:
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
    return max((offset % tile_k for _, offset in _blocks_over_tiles(problem)), default=0)


def scaled_at(problem: Problem, role: str) -> Moment | None:
    """Two scales are applied together, as their product: either alone may overflow the sums."""
    if problem.signature[role].scale is None:
        return None
    if role in scaled_by_element(problem):
        return "element"
    return "end" if longest_run(problem) == WHOLE else "tile"


def dot_elements(problem: Problem, tile_k: int) -> tuple[str, str]:
    """The types in which `b` and `a` reach the dot."""
    target, (a, b) = problem.target, (problem.signature[role].element for role in "ab")
    if scaled_by_element(problem):  # BF16 has FP32's range, and pieces make up the precision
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
    if not early or dot_elements(problem, MIN_TILE_K)[0] != "bf16":
        return 1
    if role in early:
        return 2 if problem.k >= MIN_K_FOR_TWO_PIECES else 3
    return 2 if problem.signature[role].element == "fp16" else 1
