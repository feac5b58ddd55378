"""Operands for the expert ops, a plain float64 loop over the experts, and the checks against it.

Checkers take operands as stored, so prepare a stack only for the call. They read wild offsets and
ids as a GPU does. The one thing taken from the library is the quantizer on the CPU, which
`quantizing.py` checks bit for bit.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

import scalemul as sm
from oracle import (
    FP8_SUMMING,
    GRANULARITIES,
    MICROSCALED,
    _is_fp8,
    make_microscaled,
    make_tensor,
    make_weight,
    values_of,
)

DENSE = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")
ROUTINGS = ("even", "skewed", "one", "twice")


def make_matrix(rows, k, name, device="cpu", seed=0):
    """`name` is a format's, or an element and a granularity, as in "e5m2_row"."""
    if name in DENSE:
        values = values_of(make_weight(rows, k, block=(16, 32), seed=seed))
        return values.to(DENSE[name]).to(device)
    if name in MICROSCALED:
        return make_microscaled(rows, k, name, device, seed)
    element, granularity = name.replace("fp8", "e4m3").split("_")
    block = GRANULARITIES[granularity]
    return make_weight(rows, k, device, block=block, seed=seed, element=element)


_drawn = functools.lru_cache(maxsize=256)(make_matrix)  # drawing takes longer than most products


def make_stack(experts, n, k, name, device="cpu", seed=0):
    """Each scale is far from its neighbours', in the next expert too, and so is a global one."""
    each = [_drawn(n, k, name, "cpu", seed + 3 * expert) for expert in range(experts)]
    if name in DENSE:
        return torch.stack(each).to(device)
    data = torch.stack([q.data for q in each]).to(device)
    scale = torch.stack([q.scale for q in each]).to(device)
    whole = (4e-4 * 1.6 ** ((2 * torch.arange(experts) + seed) % 5)).to(device)
    return sm.QTensor(data, scale, each[0].format, global_scale=whole if name == "nvfp4" else None)


def make_offsets(counts, device="cpu"):
    return torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device)


def make_routing(tokens, experts, top_k, kind="even", device="cpu", seed=0):
    """FP32 weights and int32 ids. "skewed" favours expert 0 and leaves expert 1 empty if it can,
    "one" sends every slot to the last expert, and "twice" repeats each token's first choice."""
    generator = torch.Generator().manual_seed(seed + 3000)
    scores = torch.rand(tokens, experts, generator=generator)
    if kind == "skewed":
        scores /= 1 + torch.arange(experts)
        scores[:, 1:2] = -1
    ids = scores.topk(top_k).indices
    if kind == "one":
        ids[:] = experts - 1
    elif kind == "twice":
        ids[:, -1] = ids[:, 0]
    weights = 0.1 + torch.rand(tokens, top_k, generator=generator)
    return weights.to(device), ids.int().to(device)


@dataclass(frozen=True)
class Moe:
    """The arguments of one call, under `moe`'s own names."""

    x: Any
    w_gate_up: Any
    w_down: Any
    weights: torch.Tensor
    ids: torch.Tensor
    activation: str = "swiglu"
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    alpha: float | None = None
    limit: float | None = None
    local_experts: range | tuple[int, int] | None = None
    act: str | None = None

    def run(self, **options):
        return sm.moe(**vars(self) | options)

    def but(self, **changes):
        return replace(self, **changes)


def make_moe(
    name,
    tokens=13,
    device="cpu",
    *,
    experts=5,
    top_k=2,
    hidden=384,
    inner=256,
    dtype=torch.bfloat16,
    routing="even",
    biased=False,
    one_hot=False,
    seed=0,
    **options,
):
    """Gates are a few units in size, so they meet each activation's bend and the clamps.

    A `one_hot` token has one value that is not 0. Its first product then has no sum to round.
    """
    x = make_tensor((tokens, hidden), dtype=torch.float32, seed=seed + 1) * 4 / math.sqrt(hidden)
    if one_hot:
        column = (torch.arange(tokens)[:, None] * 37 + seed) % hidden
        x = (4 * x.sign() + x) * (torch.arange(hidden) == column)
    if biased:
        options["gate_up_bias"] = make_tensor((experts, 2 * inner), device, dtype, seed + 2)
        options["down_bias"] = make_tensor((experts, hidden), device, dtype, seed + 3) * 4
    return Moe(
        x.to(dtype).to(device),
        make_stack(experts, 2 * inner, hidden, name, device, seed),
        make_stack(experts, hidden, inner, name, device, seed + 4),
        *make_routing(tokens, experts, top_k, routing, device, seed),
        **options,
    )


def spans_of(offsets, size):
    """Each group's slice. An offset that falls or passes `size` is clamped."""
    ends = [min(end, size) for end in itertools.accumulate([0, *offsets.tolist()], max)]
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def expert_values(w, expert):
    return values_of(w.narrow(0, expert, 1))[0]


def quantized(x, act):
    return x if act is None else sm.quantize(x.detach().cpu(), act).to(x.device)


def _truncates(y, x, w):
    return y.is_cuda and _is_fp8(x) and _is_fp8(w)


def _product(inputs, weights, bias, truncates):
    """`inputs @ weights.T + bias`, and the most that FP32 sums lose, as in `assert_product`."""
    exact, magnitude = inputs @ weights.T, inputs.abs() @ weights.abs().T
    if bias is not None:
        exact, magnitude = exact + values_of(bias), magnitude + values_of(bias).abs()
    terms = (inputs != 0).sum(1, keepdim=True).double()  # adding 0 is exact
    return exact, ((terms + 16) * 2.0**-23 + FP8_SUMMING * truncates * (terms > 1)) * magnitude


def _after_rounding(exact, bound, dtype):
    kept, size = torch.finfo(dtype), exact.abs() + bound
    return bound + size.clamp_min(kept.tiny) * (size > 0) * kept.eps / 2


def _tolerance(*tensors):
    is_bf16 = any(isinstance(t, torch.Tensor) and t.dtype == torch.bfloat16 for t in tensors)
    return 5e-3 if is_bf16 else 1e-3


def assert_close(y, exact, bound, tolerance):
    """Element by element, by norm, and row by row, where a large row cannot hide a small one."""
    assert (y.shape, y.device) == (exact.shape, exact.device)
    error = (values_of(y) - exact).abs()
    wrong = ~(error <= bound)  # true of a NaN too
    if wrong.any():
        at, last = (tuple(index) for index in wrong.nonzero()[[0, -1]].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {y.numel()} values are wrong, up to {last}. The first, at "
            f"{at}, is {y[at].item()}; expected {exact[at].item()} within {bound[at].item():.3g}"
        )
    if error.norm() > tolerance * exact.norm():
        relative = float(error.norm() / exact.norm())
        raise AssertionError(f"the relative Frobenius error is {relative:.3g}, over {tolerance}")
    # The contract is an average over the whole. One row is a small sample, and a short one is none.
    errors, sizes = error.norm(dim=-1), exact.norm(dim=-1)
    if y.shape[-1] >= 16 and (wrong := errors > 2 * tolerance * sizes).any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"row {at} has a relative error of {errors[at] / sizes[at]:.3g}")


def assert_grouped(y, x, w, offsets, bias=None, *, act=None):
    """Holds `y` to the contract for `grouped_linear`. Rows past the last offset must be 0."""
    tolerance, spans = _tolerance(y, x, w, bias), spans_of(offsets, x.shape[0])
    if act is not None:  # unused rows must sway no scale
        x = quantized(torch.cat([x[: spans[-1].stop], torch.zeros_like(x[spans[-1].stop :])]), act)
    inputs = values_of(x)
    exact, bound = inputs.new_zeros(2, len(inputs), w.shape[1])
    for expert, rows in enumerate(spans):
        if rows.start < rows.stop:
            weights, own_bias = expert_values(w, expert), None if bias is None else bias[expert]
            exact[rows], bound[rows] = _product(
                inputs[rows], weights, own_bias, _truncates(y, x, w)
            )
    assert_close(y, exact, _after_rounding(exact, bound, y.dtype), tolerance)


def assert_grouped_k(y, x, w, offsets):
    """The same for `ragged="k"`. An empty group must be 0."""
    inputs, weights = values_of(x), values_of(w)
    products = [
        _product(inputs[:, columns], weights[:, columns], None, _truncates(y, x, w))
        for columns in spans_of(offsets, x.shape[1])
    ]
    exact, bound = map(torch.stack, zip(*products, strict=True))
    assert_close(y, exact, _after_rounding(exact, bound, y.dtype), _tolerance(y, x, w))


def activated(gate, up, activation="swiglu", alpha=None, limit=None):
    """h's two factors: what the gate becomes, and what multiplies that."""
    if activation == "swiglu":
        return gate / (1 + (-gate).exp()), up
    if activation == "geglu":
        return gate * (-gate / math.sqrt(2)).erfc() / 2, up
    if activation == "geglu_tanh":
        return gate * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2, up
    assert activation == "clamped_swiglu"
    alpha, limit = 1.702 if alpha is None else alpha, 7.0 if limit is None else limit
    gate = gate.clamp(max=limit)
    return gate / (1 + (-alpha * gate).exp()), up.clamp(-limit, limit) + 1


def _slots_by_expert(call):
    """For each local expert that has any: its index, its slots, and their rows in sorted order."""
    local = call.local_experts or (0,)
    first = local.start if isinstance(local, range) else local[0]
    ids, start, found = call.ids.flatten(), 0, []
    for expert in range(call.w_down.shape[0]):
        if len(slots := (ids == first + expert).nonzero()[:, 0]):
            found.append((expert, slots, slice(start, start + len(slots))))
            start += len(slots)
    return found


def _hidden(call, x, truncates):
    """h[slots, I] in sorted order, with unused rows 0, and how far an FP32 one may be from it."""
    inputs = values_of(x).flatten(0, -2)
    h, doubt = inputs.new_zeros(2, call.ids.numel(), call.w_down.shape[2])
    for expert, slots, rows in _slots_by_expert(call):
        bias = None if call.gate_up_bias is None else call.gate_up_bias[expert]
        tokens, weights = inputs[slots // call.ids.shape[-1]], expert_values(call.w_gate_up, expert)
        both, bounds = _product(tokens, weights, bias, truncates)
        (gate, up), (gate_doubt, up_doubt) = both.chunk(2, 1), bounds.chunk(2, 1)
        bent, factor = activated(gate, up, call.activation, call.alpha, call.limit)
        # No activation's slope passes 1.13. Evaluating one in FP32 may lose a few bits.
        bent_doubt = 1.13 * gate_doubt + 2.0**-20 * gate.abs()
        up_doubt = up_doubt + 2.0**-23 * factor.abs()
        h[rows] = bent * factor
        doubt[rows] = bent_doubt * (factor.abs() + up_doubt) + bent.abs() * up_doubt
    return h, doubt


def _combined(call, h, doubt, inner_dtype, truncates):
    """The layer's result [tokens, H] from `h`, and a bound before the last rounding."""
    top_k, weights = call.ids.shape[-1], values_of(call.weights).reshape(-1, 1)
    exact, bound = h.new_zeros(2, len(h) // top_k, call.w_down.shape[1])
    for expert, slots, rows in _slots_by_expert(call):
        down = expert_values(call.w_down, expert)
        bias = None if call.down_bias is None else call.down_bias[expert]
        y, lost = _product(h[rows], down, bias, truncates)
        lost = _after_rounding(y, lost + doubt[rows] @ down.abs().T, inner_dtype)
        lost += (top_k + 1) * 2.0**-24 * y.abs()
        exact.index_add_(0, slots // top_k, weights[slots] * y)
        bound.index_add_(0, slots // top_k, weights[slots].abs() * lost)
    return exact, bound


def assert_moe(out, call):
    """Holds `out` to the plain loop, and returns the share of tokens that met the contract.

    That is all of them, unless h is quantized. Then it is those whose h no FP32 error can move to
    another code, as most `one_hot` ones are, and the whole is held to `_assert_within_flips`.
    """
    assert out.shape == call.x.shape
    out, is_quantized = out.reshape(-1, out.shape[-1]), isinstance(call.x, sm.QTensor)
    act = call.x.format if is_quantized else call.act
    x = call.x if is_quantized else quantized(call.x.reshape(out.shape), act)
    dtype, truncates = (out if is_quantized else call.x).dtype, _truncates(out, x, call.w_down)
    tolerance = _tolerance(out, call.x, call.w_down, call.gate_up_bias, call.down_bias)
    h, doubt = _hidden(call, x, truncates)
    if act is None:
        exact, bound = _combined(call, h, _after_rounding(h, doubt, dtype), dtype, truncates)
        assert_close(out, exact, _after_rounding(exact, bound, out.dtype), tolerance)
        return 1.0

    least, likeliest, most = (
        values_of(quantized((h.sign() * (h.abs() + side * doubt).clamp_min(0)).to(dtype), act))
        for side in (-1, 0, 1)
    )
    moves = (most - likeliest).abs() + (least - likeliest).abs()
    exact, bound = _combined(call, likeliest, moves, dtype, truncates)
    is_steady = torch.ones(len(out), dtype=torch.bool, device=out.device)
    for _, slots, rows in _slots_by_expert(call):
        flips = moves[rows].norm(dim=1) > 1e-4 * h[rows].norm(dim=1)
        is_steady[slots[flips] // call.ids.shape[-1]] = False
    bound = _after_rounding(exact, bound, out.dtype)
    assert_close(out[is_steady], exact[is_steady], bound[is_steady], tolerance)
    noise = _combined(call, h, doubt, dtype, truncates)[0] - exact
    _assert_within_flips(out, exact, noise, tolerance, truncates)
    return float(is_steady.double().mean())


def _assert_within_flips(out, exact, noise, tolerance, truncates):
    """What passes the contract must be small beside `noise`, the effect of quantizing h at all.

    An error d in h moves it to the next code with chance d / step, which costs a step. That is a
    mean square of d * step, where the noise's is step^2 / 12, so their ratio is sqrt(12 d / step).
    With FP32 sums d is about 1e-6 of h, and the finest step, int8's, is 1e-2: 0.035. FP8 tensor
    cores make d about 3e-4, and e4m3's step is 9e-2: 0.2. Leaving h unquantized gives 1.

    One token may meet a flip that outweighs its other values. That value lay at a tie, half a step
    from either code, so the flip is twice its noise.
    """
    excess = (values_of(out) - exact).norm(dim=1) - tolerance * exact.norm(dim=1)
    ratios = (excess / noise.norm(dim=1)).where(~(excess <= 0), 0)
    assert ratios.max() <= 2.5, f"token {ratios.argmax()} is {ratios.max():.3g} times the noise out"
    allowed = (0.3 if truncates else 0.05) + 1 / len(out)
    assert ratios.mean() <= allowed, f"the error is {ratios.mean():.3g} of the noise"
