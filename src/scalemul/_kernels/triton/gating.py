"""A tile of gate and up rows, and the activation that makes one value of each pair.

The tile has 8 gates, then their 8 ups, and so on. NVIDIA's mma and wgmma give a thread rows r and
r + 8 of the sums, so there a pair needs no shuffle.
"""

import math

import triton
import triton.language as tl

RUN = tl.constexpr(8)
SQRT_HALF = tl.constexpr(math.sqrt(0.5))
TWICE_TANH_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def gated_rows(first_column, n, ROWS: tl.constexpr):
    """The rows of a weight [2 n, K], whether each is wanted, and the nearest one that is."""
    places = tl.arange(0, ROWS)
    columns = first_column + places // (2 * RUN) * RUN + places % RUN
    half = tl.where(places // RUN % 2 == 0, 0, n)
    return half + columns, columns < n, half + tl.minimum(columns, n - 1)


@triton.jit
def activated(sums, ACTIVATION: tl.constexpr):
    """Half as many rows as `sums` has. `Activation` gives the formulas."""
    HALF: tl.constexpr = sums.shape[0] // 2
    TOKENS: tl.constexpr = sums.shape[1]
    pairs = sums.reshape(HALF // RUN, 2, RUN, TOKENS).permute(0, 2, 3, 1)
    gate, up = tl.split(pairs.reshape(HALF, TOKENS, 2))
    if ACTIVATION.name == "swiglu":
        opening = tl.sigmoid(gate)
    elif ACTIVATION.name == "geglu":
        opening = 0.5 + 0.5 * tl.erf(gate * SQRT_HALF)
    elif ACTIVATION.name == "geglu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        opening = tl.sigmoid(gate * TWICE_TANH_SLOPE * (1 + 0.044715 * gate * gate))
    else:
        tl.static_assert(ACTIVATION.name == "clamped_swiglu")
        limit = tl.full((), ACTIVATION.limit, tl.float32)
        gate = tl.where(gate > limit, limit, gate)  # which a NaN passes
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        opening = tl.sigmoid(gate * tl.full((), ACTIVATION.alpha, tl.float32))
    return up * (gate * opening)
