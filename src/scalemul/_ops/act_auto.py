"""Where `act="auto"` quantizes activations, and to what: a pure function of the problem."""

import torch

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import (
    GROUP,
    NAMED_FORMATS,
    TensorFormat,
    block_of,
    has_global_scale,
    is_microscaled,
    scaled_format,
)
from scalemul._selection.expert_problems import GROUPED_K, GroupedProblem, MoeProblem
from scalemul._selection.problem import Problem

# With fewer tokens a product waits on reading the weight, which 8-bit activations do not shorten.
MIN_TOKENS = 96
MIN_ROWS_OF_AN_EXPERT = 64  # on average, so that many experts have more
# On an H100, quantizing x takes what 8 bits save on this many rows of the weight,
BREAK_EVEN_ROWS = 1024
# and starting the quantizer what they save on this many multiplications.
BREAK_EVEN_PRODUCTS = 1.2e9

_MXFP8 = NAMED_FORMATS["mxfp8"]


def faster_format(problem: Problem) -> TensorFormat | str:
    """The format that makes a product with dense activations faster, or why none does."""
    weight, target = problem.signature["b"], problem.target
    if weight.scale is None:
        return "the weight is dense"
    is_micro = is_microscaled(weight)
    if reason := _why_not_mx(problem) if is_micro else _why_not_8_bits(problem):
        return reason
    if reason := _why_too_few_rows(problem):
        return reason
    if _multiplications_gained(problem) < 0:
        return "the product is too small to repay quantizing"
    if is_micro:
        return _MXFP8
    fp8 = FP8_ELEMENTS.get(weight.element)
    # Such sums take three or four instructions each to promote, for every 128 of K.
    result = problem.inner_dtype if isinstance(problem, MoeProblem) else problem.out_dtype
    promotes_slowly = fp8 is None or result != torch.bfloat16
    if "wgmma" in target.features and block_of(weight) == (1, GROUP) and promotes_slowly:
        return "scaling by groups on both sides would take what 8 bits save"
    element = "int8" if fp8 is None else "e4m3fnuz" if fp8.is_fnuz else "e4m3"
    return scaled_format(element, 1, None if block_of(weight)[1] == WHOLE else GROUP)


def _why_too_few_rows(problem: Problem) -> str | None:
    if problem.op == GROUPED_K:
        return "the groups cut K, and so would cut the blocks that share a scale"
    if not isinstance(problem, GroupedProblem | MoeProblem):
        return (
            f"M is {problem.m}, and it pays from {MIN_TOKENS}" if problem.m < MIN_TOKENS else None
        )
    rows = (problem.slots if isinstance(problem, MoeProblem) else problem.m) // problem.groups
    if rows < MIN_ROWS_OF_AN_EXPERT:
        return f"the rows for each expert are {rows}, and it pays from {MIN_ROWS_OF_AN_EXPERT}"
    return None


def _multiplications_gained(problem: Problem) -> float:
    """Beyond those that it takes to repay quantizing."""
    m, n, k = problem.m, problem.n, problem.k
    if not isinstance(problem, MoeProblem):
        return m * (n - BREAK_EVEN_ROWS) * k - BREAK_EVEN_PRODUCTS
    quantized = m * k + problem.slots * n  # x once for all its experts, and the input of `down`
    return 3 * problem.slots * n * k - quantized * BREAK_EVEN_ROWS - 2 * BREAK_EVEN_PRODUCTS


def _why_not_8_bits(problem: Problem) -> str | None:
    weight = problem.signature["b"]
    if weight.element not in problem.target.features:
        return f"{problem.target} does not multiply {weight.element} natively"
    return _why_not_along_k(problem, GROUP)


def _why_not_mx(problem: Problem) -> str | None:
    weight = problem.signature["b"]
    if has_global_scale(weight):
        return f"only 4-bit activations would speed up {weight}, and those must be asked for"
    if "mx" not in problem.target.features:
        return f"{problem.target} does not multiply {weight} natively"
    return _why_not_along_k(problem, block_of(_MXFP8)[1])


def _why_not_along_k(problem: Problem, run: int) -> str | None:
    layouts = [getattr(problem, role) for role in problem.OPERANDS]
    if any(layout.strides[1] != 1 for layout in layouts):
        return "an operand is not contiguous along K"
    starts_inside = any(layout.block_offset[1] % run for layout in layouts)
    if block_of(problem.signature["b"])[1] % run or starts_inside:
        return f"the weight's scales change inside a run of {run} along K"
    return None
