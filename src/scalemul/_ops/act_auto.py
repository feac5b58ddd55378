"""Where `act="auto"` quantizes activations, and to what: a pure function of the problem."""

import torch

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import GROUP, TensorFormat, block_of, scaled_format
from scalemul._selection.problem import Problem

# With fewer tokens a product waits on reading the weight, which 8-bit activations do not shorten.
MIN_TOKENS = 96
# On an H100, quantizing x takes what 8 bits save on this many rows of the weight,
BREAK_EVEN_ROWS = 1024
# and starting the quantizer what they save on this many multiplications.
BREAK_EVEN_PRODUCTS = 1.2e9


def faster_format(problem: Problem) -> TensorFormat | str:
    """The format that makes a product with dense activations faster, or why none does."""
    weight, target = problem.signature["b"], problem.target
    if weight.scale is None:
        return "the weight is dense"
    if weight.element not in target.features:
        return f"{target} does not multiply {weight.element} natively"
    if problem.a.strides[1] != 1 or problem.b.strides[1] != 1:
        return "an operand is not contiguous along K"
    side = block_of(weight)[1]
    if side % GROUP or problem.b.block_offset[1] % GROUP:
        return f"the weight's scales change inside a run of {GROUP} along K"
    if problem.m < MIN_TOKENS:
        return f"M is {problem.m}, and it pays from {MIN_TOKENS}"
    if problem.m * (problem.n - BREAK_EVEN_ROWS) * problem.k < BREAK_EVEN_PRODUCTS:
        return "the product is too small to repay quantizing"
    fp8 = FP8_ELEMENTS.get(weight.element)
    # Such sums take three or four instructions each to promote, for every 128 of K.
    promotes_slowly = fp8 is None or problem.out_dtype != torch.bfloat16
    if "wgmma" in target.features and block_of(weight) == (1, GROUP) and promotes_slowly:
        return "scaling by groups on both sides would take what 8 bits save"
    element = "int8" if fp8 is None else "e4m3fnuz" if fp8.is_fnuz else "e4m3"
    return scaled_format(element, 1, None if side == WHOLE else GROUP)
