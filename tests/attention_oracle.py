"""Attention in float64, on the operands' device, and what a result may differ from it by."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

import scalemul as sm
from oracle import VALUES

SCORES_AT_ONCE = 2**25
# Of the sum of a score's |products|: FP32 additions that truncate, and the scaling after them.
SCORING = 2.0**-19


@dataclass(frozen=True)
class Call:
    """Of `paged_attention` if it has a table, and then k and v are the caches."""

    q: Tensor
    k: Tensor | sm.QTensor
    v: Tensor | sm.QTensor
    cu_q: Tensor | None
    cu_k: Tensor | None = None
    table: Tensor | None = None
    lengths: Tensor | None = None
    options: dict = field(default_factory=dict)

    @property
    def op(self):
        return "attention" if self.table is None else "paged_attention"

    @property
    def arguments(self):
        if self.table is None:
            rest = {"k": self.k, "v": self.v, "cu_seqlens": self.cu_q, "cu_seqlens_k": self.cu_k}
        else:
            rest = {"k_cache": self.k, "v_cache": self.v, "cu_seqlens_q": self.cu_q}
            rest |= {"page_table": self.table, "cache_seqlens": self.lengths}
        return {"q": self.q} | rest | self.options

    def but(self, **changes):
        """With other operands or options."""
        operands = {name: changes.pop(name) for name in vars(self) if name in changes}
        return replace(self, **operands, options=self.options | changes)

    def run(self, **options):
        return getattr(sm, self.op)(**{"return_lse": True} | self.arguments | options)

    def sequences(self):
        """Each one's tokens of q, and its count of keys."""
        ends = range(len(self.q) + 1) if self.cu_q is None else self.cu_q.tolist()
        if self.table is None:
            lengths = (self.cu_q if self.cu_k is None else self.cu_k).diff()
        else:
            lengths = self.lengths.clamp_min(0)
        tokens = itertools.starmap(range, itertools.pairwise(ends))
        return list(zip(tokens, lengths.tolist(), strict=True))

    def slots(self, sequence, positions):
        """Where those keys of a sequence lie: an index into k and v."""
        if self.table is None:
            return ((self.cu_q if self.cu_k is None else self.cu_k)[sequence].long() + positions,)
        size = self.k.shape[1]
        return self.table[sequence].long()[positions // size], positions % size

    def used(self, queries, length):
        """The positions of a sequence that a kernel may use."""
        window = self.options.get("window")
        first = 0 if window is None else max(0, length - queries - window + 1)
        return torch.arange(min(first, length), length, device=self.q.device)

    def sees(self, query_positions, key_positions):
        distance = query_positions[:, None] - key_positions
        seen = distance.abs() < min(self.options.get("window") or 2**62, 2**62)
        return seen & (distance >= 0) if self.options.get("causal", True) else seen


class Exact(NamedTuple):
    out: Tensor
    lse: Tensor
    magnitude: Tensor  # the weighted sum of |v|
    drift: Tensor  # how far FP32 scores can move `out`
    lse_drift: Tensor


def values_at(t, slots):
    if isinstance(t, Tensor):
        return t.detach()[slots].double()
    codes = t.data.view(torch.uint8)[slots].long()
    return VALUES[t.format.element].to(t.device)[codes] * t.scale[slots].double()


def exact_attention(call):
    tokens, heads, _ = call.q.shape
    q = call.q.detach().double()
    sinks = call.options.get("sinks")
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks.detach().double()
    out, magnitude, drift = q.new_zeros(3, *q.shape)
    exact = Exact(out, sinks.repeat(tokens, 1), magnitude, drift, q.new_zeros(tokens, heads))
    for index, (rows, length) in enumerate(call.sequences()):
        if not rows or not length:
            continue
        keys = call.used(len(rows), length)
        k, v = (values_at(t, call.slots(index, keys)).transpose(0, 1) for t in (call.k, call.v))
        step = max(1, SCORES_AT_ONCE // (heads * len(keys)))
        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            positions = torch.arange(start, stop, device=q.device) + length - rows.stop
            parts = _attend(q[start:stop], k, v, call.sees(positions, keys), sinks, call.options)
            for whole, part in zip(exact, parts, strict=True):
                whole[start:stop] = part
    return exact


def _attend(q, k, v, seen, sinks, options):
    """k and v are [kv_heads, keys, dim]."""
    tokens, heads, dim = q.shape
    scale, cap = options.get("softmax_scale"), options.get("logit_cap")
    q = q.transpose(0, 1).reshape(len(k), -1, dim) * (dim**-0.5 if scale is None else scale)
    scores = (q @ k.mT).view(heads, tokens, -1)
    slack = (q.abs() @ k.abs().mT).view_as(scores) * SCORING
    if cap is not None:
        bent = (scores / cap).tanh()
        scores = cap * bent
        slack = slack * (1 - bent**2) + 2.0**-16 * scores.abs() + 2.0**-21 * min(cap, 64)
    scores = scores.masked_fill(~seen, -math.inf)
    lse = torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
    weights = (scores - lse.nan_to_num(math.nan, math.inf, 0)[..., None]).exp()
    slack = slack * weights

    def summed(weights, values):
        return (weights.view(len(k), -1, weights.shape[-1]) @ values).view(heads, tokens, dim)

    out, lse_drift = summed(weights, v), slack.sum(-1)
    # A key that has all the weight keeps it, whatever the error of its score.
    drift = summed(slack * (1 - weights), v.abs())
    drift += summed(weights * (lse_drift[..., None] - slack), v.abs())
    return [t.transpose(0, 1) for t in (out, lse, summed(weights, v.abs()), drift, lse_drift)]


def assert_attention(result, call, *, spoilt=None, roundings=1):
    """Holds `out`, or `(out, lse)`, to the accuracy contract.

    Where `spoilt[tokens, heads]` is set a value may be non-finite instead. `roundings` counts how
    often the terms of an output were rounded to q's dtype: once, as weights, in a single call.
    """
    out, lse = (result, None) if isinstance(result, Tensor) else result
    q = call.q
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    assert out.is_contiguous()
    exact, found = exact_attention(call), out.detach().double()
    if spoilt is not None:
        found = torch.where(spoilt[..., None] & ~found.isfinite(), exact.out, found)
    error, faults = (found - exact.out).abs(), []

    output = torch.finfo(q.dtype)
    longest = max((length for _, length in call.sequences()), default=0)
    rounding, summing = output.eps / 2, (longest / 8 + 16) * 2.0**-23
    # The row's mean stands for weights that are too small for FP16's full precision.
    magnitude = exact.magnitude + exact.magnitude.mean(-1, keepdim=True) / 8
    unavoidable = exact.drift + output.tiny * rounding
    bound = (roundings * rounding + summing) * magnitude + 2 * rounding * exact.out.abs()
    if (wrong := ~(error <= bound + unavoidable)).any():  # true of a NaN too
        faults.append(_report("values of out", wrong, found, exact.out, call))

    # Short sequences have the largest outputs, and would hide a long one in the whole's norm.
    tolerance = 5e-3 if q.dtype == torch.bfloat16 else 1e-3
    errors, norms = error.norm(dim=-1), exact.out.norm(dim=-1)
    if (wrong := errors > 2 * tolerance * norms + unavoidable.norm(dim=-1)).any():
        relative = errors / norms
        faults.append(_report("rows' relative errors", wrong, relative, relative * 0, call))
    if errors.norm() > tolerance * norms.norm():
        relative = float(errors.norm() / norms.norm())
        faults.append(f"the relative Frobenius error is {relative:.3g}, over {tolerance}")

    if lse is not None:
        assert (lse.shape, lse.dtype, lse.device) == (q.shape[:2], torch.float32, q.device)
        found = lse.detach().double()
        bound = exact.lse_drift + 2.0**-21 * exact.lse.abs().nan_to_num(0, 0, 0) + 2e-4
        wrong = ~((found == exact.lse) | ((found - exact.lse).abs() <= bound))
        if spoilt is not None:
            wrong &= ~spoilt | found.isfinite()
        if wrong.any():
            faults.append(_report("values of lse", wrong, found, exact.lse, call))
        else:
            faults += ["lse is right"] * bool(faults)
    if faults:
        raise AssertionError("\n".join([*faults, _described(call)]))


def assert_not_finite(values, where, call):
    """`where` is a mask that broadcasts to `values`, which is out or lse."""
    assert where.any()
    if (wrong := where & values.isfinite()).any():
        report = _report("values", wrong, values, torch.full_like(values, math.nan), call)
        raise AssertionError(f"{report}\n{_described(call)}")


def _report(what, wrong, found, expected, call):
    at = tuple(wrong.nonzero()[0].tolist())
    first = (
        f"{int(wrong.sum())} of {wrong.numel()} {what} are wrong "
        f"({int(found[wrong].isnan().sum())} NaN, {int(found[wrong].isinf().sum())} Inf, "
        f"{int((found[wrong] == 0).sum())} zero). The first, at {at}, is {found[at].item():.6g}; "
        f"expected {expected[at].item():.6g}"
    )
    lines = [first]
    sequences = call.sequences()
    last = sequences[-1][0].stop if sequences else 0
    spans = [
        (f"sequence {i} ({len(r)} queries, {n} keys)", r) for i, (r, n) in enumerate(sequences)
    ]
    has_fault = wrong.flatten(1).any(1).tolist()
    spans.append(("padding", range(last, len(wrong))))
    faulty = [(i, *span) for i, span in enumerate(spans) if any(has_fault[t] for t in span[1])]
    for _, name, rows in faulty[:6]:
        part = slice(rows.start, rows.stop)
        places, ours, theirs = wrong[part].nonzero(), found[part].double(), expected[part].double()
        axes = zip(("queries", "heads", "dims"), places.T, strict=False)
        where = ", ".join(f"{axis} {_runs(indices.unique().tolist())}" for axis, indices in axes)
        ours, theirs = ours[wrong[part]], theirs[wrong[part]]
        factor = float((ours * theirs).sum() / (theirs * theirs).sum())
        lines.append(
            f"  {name}, from token {rows.start}: {where}; off by up to "
            f"{float((ours - theirs).abs().max()):.3g}"
            + f", and {factor:.4g} times the expected at best fit"
            * math.isfinite(factor)
        )
    lines.append(f"  sequences {_runs([i for i, *_ in faulty])} of {len(sequences)}")
    return "\n".join(lines)


def _runs(indices):
    """Such as "0-15 32 40-47"."""
    runs = [
        [index for _, index in run]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    texts = [f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs]
    return " ".join(texts if len(texts) <= 12 else [*texts[:10], "...", texts[-1]])


def _described(call):
    k = call.k.format if isinstance(call.k, sm.QTensor) else call.k.dtype
    options = {n: "given" if isinstance(v, Tensor) else v for n, v in call.options.items()}
    table = "" if call.table is None else f", table {list(call.table.shape)}"
    return (
        f"{call.op}: q {call.q.dtype} {list(call.q.shape)}, k {k} {list(call.k.shape)}{table}, "
        f"{options}"
    )
