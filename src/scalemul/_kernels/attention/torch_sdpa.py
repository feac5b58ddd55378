"""`attention` on the CPU by PyTorch's own fused kernel, a sequence at a time."""

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import DENSE_FORMATS
from scalemul._kernels.attention import reference
from scalemul._kernels.attention.problem import PACKED, AttentionProblem, signatures_for
from scalemul._selection.spec import PORTABLE, KernelSpec

Partial = tuple[Tensor, Tensor]  # an output and its lse


def _fused(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Partial:
    """scaled_dot_product_attention runs this op, but keeps its lse back."""
    batches = (t.transpose(0, 1)[None] for t in (q, k, v))
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *batches, is_causal=causal, scale=1.0
    )
    return out[0].transpose(0, 1), lse[0].T


def _joined(a: Partial, b: Partial) -> Partial:
    lse = torch.logaddexp(a[1], b[1])
    return a[0] * (a[1] - b[1]).sigmoid()[..., None] + b[0] * (b[1] - a[1]).sigmoid()[
        ..., None
    ], lse


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Partial:
    """Its causal mask starts at the first key, so those before the first query go separately."""
    if not causal or len(k) == len(q):
        return _fused(q, k, v, causal)
    own = len(k) - len(q)
    return _joined(_fused(q, k[:own], v[:own], False), _fused(q, k[own:], v[own:], True))


def _scores_are_finite(q: Tensor, k: Tensor, scale: float) -> bool:
    """It may answer a row that has a NaN or an Inf with zeros."""
    q_peak, k_peak = (t.abs().max().float() for t in (q, k))
    return bool((q_peak * scale * k_peak * q.shape[2]).isfinite())


def _launch(problem: AttentionProblem, *arguments: Any) -> None:
    q, k, v, starts, key_starts, _, sinks, out, lse = arguments
    if not k.numel() or not _scores_are_finite(q, k, problem.scale):
        return reference.launch(problem, *arguments)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if lse is None else lse
    out.zero_()
    lse[:] = -torch.inf if sinks is None else sinks
    for (start, end), (first, stop) in zip(
        *(pairwise(t.tolist()) for t in (starts, key_starts)), strict=True
    ):
        rows = slice(max(start, end - (stop - first)) if problem.causal else start, end)
        if rows.start < end and first < stop:
            keys, values = (t[first:stop].float().contiguous() for t in (k, v))
            found = _attend(
                (q[rows].float() * problem.scale).contiguous(), keys, values, problem.causal
            )
            out[rows], lse[rows] = (
                found if sinks is None else _joined(found, (out[rows], lse[rows]))
            )
    return None


def _rejects(problem: AttentionProblem) -> str | None:
    if problem.target.name != "cpu":
        return f"runs on a CPU, not {problem.target}"
    if problem.window is not None or problem.logit_cap is not None:
        return "takes no window and no logit_cap"
    return None


SPEC = KernelSpec(
    name="torch_sdpa",
    op=PACKED,
    signatures=signatures_for(PACKED, DENSE_FORMATS.values()),
    traits={"backends": "other"},
    rejects=_rejects,
    build=lambda problem, config, device: functools.partial(_launch, problem),
    priority=PORTABLE,
)
