"""A program routes one token: it takes the best key that is left, once for each choice.

The experts lie in `places`, each group padded to a power of two. Keys are compared as integers,
which a warp reduces in one instruction, and which leave room below -Inf for what is GONE.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.body import overlap_with_neighbours

GONE = tl.constexpr(-(2**31) + 1)
NO_PLACE = tl.constexpr(2**31 - 1)
LOWEST = tl.constexpr(float("-inf"))
NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def _ranks(keys, exists):
    """Integers in the order of the keys. NaN ranks as -Inf does, and -0 as 0."""
    bits = tl.where(keys == keys, keys, LOWEST).to(tl.int32, bitcast=True)
    return tl.where(exists, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), GONE)


@triton.jit
def _first_best(ranks, labels):
    return tl.min(tl.where(ranks == tl.max(ranks, 0), labels, NO_PLACE), 0)


@triton.jit
def _scores(logits, peak, total):
    """The softmax with this peak and total or, with none, the sigmoid."""
    return 1 / (1 + tl.exp(-logits)) if total is None else tl.exp(logits - peak) / total


@triton.jit
def _group_keys(keys, exists, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OF_TWO: tl.constexpr):
    """For each place, the best key of its group, or the sum of the best two."""
    keys = tl.reshape(tl.where(exists & (keys == keys), keys, LOWEST), (ROWS, COLUMNS))
    best = tl.max(keys, 1, keep_dims=True)
    if OF_TWO:
        columns = tl.arange(0, COLUMNS)[None, :]
        first = tl.min(tl.where(keys == best, columns, NO_PLACE), 1, keep_dims=True)
        best += tl.max(tl.where(columns == first, LOWEST, keys), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(best, (ROWS, COLUMNS)), (ROWS * COLUMNS,))


@triton.jit
def scalemul_route(
    logits,
    token_stride,
    expert_stride,
    bias,
    bias_stride,
    weights,
    ids,
    scale,
    IS_SOFTMAX: tl.constexpr,
    TINY_SUM: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """ROWS, COLUMNS and CHOICES are GROUPS, GROUP_SIZE and TOP_K, padded.

    It renormalizes unless TINY_SUM is None.
    """
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS * COLUMNS)
    groups, members = places // COLUMNS, places % COLUMNS
    experts, exists = groups * GROUP_SIZE + members, (groups < GROUPS) & (members < GROUP_SIZE)
    logits += token * token_stride
    overlap_with_neighbours(EARLY_START)

    # Logits are in the order of the exact scores, so without a bias they are the keys.
    keys = tl.where(
        exists, tl.load(logits + experts * expert_stride, exists).to(tl.float32), LOWEST
    )
    if bias is not None:
        steering = tl.load(bias + experts * bias_stride, exists).to(tl.float32)
    if IS_SOFTMAX:
        peak = tl.max(keys, 0)
        total = tl.sum(tl.exp(keys - peak), 0)
    else:
        peak, total = None, None
    if bias is not None:
        keys = _scores(keys, peak, total) + steering
    has_nan = tl.max((exists & (keys != keys)).to(tl.int32), 0) != 0
    ranks = _ranks(keys, exists)

    if GROUPS > 1:
        group_ranks = _ranks(_group_keys(keys, exists, ROWS, COLUMNS, bias is not None), exists)
        for _ in range(TOP_GROUPS):
            group_ranks = tl.where(groups == _first_best(group_ranks, groups), GONE, group_ranks)
        ranks = tl.where(group_ranks == GONE, ranks, GONE)

    choices = tl.arange(0, CHOICES)
    chosen = tl.zeros((CHOICES,), tl.int32)
    for choice in range(TOP_K):
        best = _first_best(ranks, experts)
        ranks = tl.where(experts == best, GONE, ranks)
        chosen = tl.where(choices == choice, best, chosen)

    # Loading the few chosen logits again costs less than a third reduction for each choice.
    shares = _scores(tl.load(logits + chosen * expert_stride).to(tl.float32), peak, total)
    if TINY_SUM is not None:
        shares /= tl.sum(tl.where(choices < TOP_K, shares, 0.0), 0) + TINY_SUM
    bits = tl.where(has_nan, NAN_BITS, (shares * scale).to(tl.int32, bitcast=True))
    at = token * TOP_K + choices
    tl.store(weights + at, bits.to(tl.float32, bitcast=True), choices < TOP_K)
    tl.store(ids + at, chosen, choices < TOP_K)
