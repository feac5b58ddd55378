"""A running softmax in Triton, on scores in units of log 2.

FP8 caches are multiplied in FP16, whose range is short. So a row of BF16 queries is brought into it
by a power of two, and the weights, with their values' scales, are counted in a `unit` that follows
the largest so far.
"""

import math

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))
LOWEST = tl.constexpr(-3e38)  # the peak of no scores: -Inf would not cancel
# FP16 weights are lifted by this power of two, or many small ones would all round to 0.
LIFT = tl.constexpr(14)
SMALLEST_UNIT = tl.constexpr(2.0**-110)


@triton.jit
def in_fp16_range(queries):
    """Each row as FP16, and the power of two that it has been divided by."""
    wide = queries.to(tl.float32)
    exponent = tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) & 0x7F800000
    size = tl.maximum(exponent - (LIFT << 23), 1 << 23)
    inverse = (0x7F000000 - size).to(tl.float32, bitcast=True)
    return (wide * inverse[:, None]).to(tl.float16), size.to(tl.float32, bitcast=True)


@triton.jit
def capped(ratios, cap):
    """cap * tanh(ratios). The hardware's tanh is too rough, and the formula cancels near 0."""
    square = ratios * ratios
    near = ratios + ratios * square * (square * (2.0 / 15) - 1.0 / 3)
    far = 1 - 2 / (tl.exp2(ratios * (2 * LOG2_E)) + 1)
    return cap * tl.where(square < 0.01, near, far)


@triton.jit
def weighed(scores, scales, peak, total, unit, HAS_SCALES: tl.constexpr, HALF: tl.constexpr):
    """The weights, the factor for the sums so far, and the new peak, total and unit."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    decay, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
    total = total * decay + tl.sum(weights, 1)
    if HAS_SCALES:
        weights, earlier = weights * scales[None, :], unit * decay
        unit = tl.maximum(tl.maximum(earlier, tl.max(tl.abs(weights), 1)), SMALLEST_UNIT)
        weights *= (1 / unit * 2.0**LIFT)[:, None]
        decay = tl.where(earlier == unit, 1.0, earlier / unit)  # which is rough, and would drift
    elif tl.float16 == HALF:
        weights *= 2.0**LIFT
    return weights, decay, higher, total, unit


@triton.jit
def normalized(peak, total, unit, sink, HAS_SCALES: tl.constexpr, HALF: tl.constexpr):
    """What turns the sums into the output, and the natural log of the softmax's denominator."""
    higher = tl.maximum(peak, sink)
    decay = tl.exp2(peak - higher)
    total = total * decay + tl.exp2(sink - higher)
    factor = decay / tl.where(total == 0, 1.0, total)
    if tl.float16 == HALF:
        factor *= 2.0**-LIFT
    if HAS_SCALES:
        factor *= unit
    return factor, (higher + tl.log2(total)) * LN_2
