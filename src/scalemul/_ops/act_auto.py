"""Where `act="auto"` quantizes activations, and to what: a pure function of the problem."""

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import TensorFormat, block_of, scaled_format
from scalemul._selection.problem import Problem

GROUP = 128

# With fewer tokens a product waits on reading the weight, which 8-bit activations do not shorten.
MIN_TOKENS = 128
# With a smaller weight the quantizer's launch costs more than the product saves.
MIN_WEIGHT_ELEMENTS = 1 << 22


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
    if (elements := problem.n * problem.k) < MIN_WEIGHT_ELEMENTS:
        return f"the weight has {elements} elements, and it pays from {MIN_WEIGHT_ELEMENTS}"
    fp8 = FP8_ELEMENTS.get(weight.element)
    element = "int8" if fp8 is None else "e4m3fnuz" if fp8.is_fnuz else "e4m3"
    return scaled_format(element, 1, None if side == WHOLE else GROUP)
