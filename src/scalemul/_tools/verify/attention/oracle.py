"""Attention in float64, a sequence at a time. It shares no arithmetic with any kernel."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from scalemul._tools.verify.attention.cases import AttentionCase
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.oracle import BF16_TOLERANCE, TOLERANCE, Bounds, check_each, first_of

# Weights that are rounded to FP16 lose what is below 2^-25 of the largest. Summed over the keys,
# that may cost this share of the largest value.
UNDERFLOW = 2.0**-18


def visible(case: AttentionCase, queries: int, keys: int) -> Tensor:
    """[queries, keys]."""
    back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return ((back >= 0) | (not case.causal)) & (back.abs() < (case.window or keys + queries))


class AttentionOracle(Bounds):
    """`sequences` has each one's keys and values, or is None if the ends break their rule."""

    def __init__(
        self,
        q: Tensor,
        sequences: Sequence[tuple[Tensor, Tensor]] | None,
        sinks: Tensor | None,
        case: AttentionCase,
    ) -> None:
        self._case, self._has_bf16 = case, q.dtype == torch.bfloat16
        self._sinks = torch.full((case.n,), -torch.inf) if sinks is None else sinks
        self._exact, self._spread, self._summing = torch.zeros(3, *q.shape, dtype=torch.float64)
        self._lse = self._sinks.double().repeat(case.m, 1)
        # A NaN must show where it is seen, and may in the rest of its sequence and KV head.
        self.finite = torch.full(q.shape, sequences is not None)
        if sequences is None:
            self._exact.fill_(torch.nan), self._lse.fill_(torch.nan)
        ends = itertools.pairwise([0, *itertools.accumulate(case.query_counts)])
        for (start, end), (k, v) in zip(ends, sequences or (), strict=False):
            if end > start and len(k):
                self._attend(slice(start, end), q[start:end].double(), k, v)
        self._sees_nan, self._finite_rows = self._exact.isnan(), torch.tensor(True)
        self._exact, self._spread = (t.where(self.finite, 0) for t in (self._exact, self._spread))

    def _attend(self, rows: slice, q: Tensor, k: Tensor, v: Tensor) -> None:
        case, sees = self._case, visible(self._case, len(q), len(k))
        k, v = (t.where(sees.any(0)[:, None, None], 0) for t in (k, v))
        q = q.unflatten(1, (case.kv_heads, -1))
        scale = case.k**-0.5 if case.softmax_scale is None else case.softmax_scale
        scores = torch.einsum("qhgd,khd->hgqk", q, k) * scale
        if case.logit_cap is not None:
            scores = case.logit_cap * (scores / case.logit_cap).tanh()
        scores = scores.where(sees, -torch.inf)
        lse = scores.logsumexp(-1).logaddexp(self._sinks.double().view(case.kv_heads, -1, 1))
        weights = (scores - lse[..., None]).exp().where(sees, 0)

        def weighted(by: Tensor, values: Tensor) -> Tensor:
            return torch.einsum("hgqk,khd->qhgd", by, values).flatten(1, 2)

        known = v.nan_to_num(0)
        out = weighted(weights, known)
        if v.isnan().any():
            out[weighted(sees.double().expand_as(weights), v.isnan().double()) > 0] = torch.nan
        self._exact[rows], self._lse[rows] = out, lse.flatten(0, 1).T
        self._spread[rows] = weighted(weights.square(), known.square()).sqrt()
        assert isinstance(self._summing, Tensor)
        self._summing[rows] = UNDERFLOW * known.abs().max() * sees.any(1)[:, None, None]
        is_spoiled = out.isnan().view_as(q).any(3).any(2).any(0)
        self.finite[rows] = ~is_spoiled.repeat_interleave(q.shape[2])[:, None]

    def check(self, result: Tensor, lse: Tensor | None = None) -> float:
        check_shown("out", result, self._sees_nan)
        share = super().check(result)
        if lse is None:
            return share
        check_shown("lse", lse, self._lse.isnan())
        # An error in a logarithm is a relative one in the sum.
        bound = BF16_TOLERANCE if self._has_bf16 else TOLERANCE
        return max(share, check_each("lse", lse, self._lse, bound, self.finite[..., 0]))


def check_shown(name: str, result: Tensor, sees_nan: Tensor) -> None:
    if (is_lost := result.isfinite() & sees_nan).any():
        raise KernelFaultError(
            f"{int(is_lost.sum())} values are finite, though they see a NaN or a bad index, from "
            f"{name}{list(first_of(is_lost))} on"
        )
