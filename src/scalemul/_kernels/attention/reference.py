"""The definition of attention, in PyTorch: a running softmax over slices of the keys.

Keys are numbered through all sequences, so each query sees one run of them. On the CPU only those
runs are visited. Anywhere else reading the lengths would synchronize, so a mask does all the work.
"""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._formats.blocks import block_spans
from scalemul._formats.tensor_format import DENSE_FORMATS
from scalemul._kernels.attention.heads import Cache
from scalemul._kernels.attention.problem import (
    PACKED,
    PAGED,
    AttentionProblem,
    Operands,
    signatures_for,
)
from scalemul._qtensor import QTensor
from scalemul._selection.spec import REFERENCE, KernelSpec

SLICE_ELEMENTS = 1 << 21  # of the scores, and of the widened keys
SLICE_ROWS = 4096  # query heads


class Runs(NamedTuple):
    """For each token."""

    first: Tensor
    stop: Tensor
    is_spoilt: Tensor


def are_sound(cu_seqlens: Tensor, tokens: int) -> Tensor:
    rises = (cu_seqlens[1:] >= cu_seqlens[:-1]).all()
    return rises & (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= tokens)


def _runs(problem: AttentionProblem, operands: Operands) -> Runs:
    def with_padding(each: Tensor) -> Tensor:
        """Tokens past the last sequence make one more, with no keys."""
        return torch.cat((each.long(), each.new_zeros(1)))

    tokens = torch.arange(problem.m, device=operands.q.device)
    starts, counts = operands.cu_seqlens_q, operands.key_counts
    if starts is None:
        starts = torch.arange(problem.m + 1, device=tokens.device)
    sequence = torch.searchsorted(starts[1:].long(), tokens, right=True)
    is_spoilt = ~are_sound(starts, problem.m).expand(problem.m)
    if problem.page_size:
        length, origin = with_padding(counts)[sequence].clamp_min(0), sequence * problem.n
        is_spoilt = is_spoilt | (length > problem.n)
    else:
        length, origin = with_padding(counts.diff())[sequence], counts[sequence]
        is_spoilt = is_spoilt | ~are_sound(counts, problem.n)
    position = length - (with_padding(starts[1:])[sequence] - tokens)
    first, stop = torch.zeros_like(length), length
    if problem.causal:
        stop = stop.minimum(position + 1)
    if problem.window is not None:
        first = (position - problem.window + 1).clamp_min(0)
        stop = stop.minimum(position + problem.window)
    first, stop = ((origin + end).masked_fill(is_spoilt, 0) for end in (first, stop))
    return Runs(first, stop, is_spoilt)


def _blocks(
    problem: AttentionProblem, operands: Operands, runs: Runs
) -> Iterator[tuple[slice, range]]:
    """Each slice of the tokens, with keys that cover its runs."""
    cuts = {problem.m, *range(0, problem.m, max(1, SLICE_ROWS // problem.heads))}
    if operands.cu_seqlens_q is None:
        cuts.update(range(problem.m))
    elif operands.q.is_cpu:
        cuts.update(operands.cu_seqlens_q.clamp(0, problem.m).tolist())
    for start, end in pairwise(sorted(cuts)):
        tokens = slice(start, end)
        if operands.q.is_cpu:
            yield tokens, range(int(runs.first[tokens].min()), int(runs.stop[tokens].max()))
        elif problem.is_decode:
            yield tokens, range(start * problem.n, end * problem.n)
        else:
            yield tokens, range(problem.n * (problem.sequences if problem.page_size else 1))


def _gathered(problem: AttentionProblem, t: Cache, table: Tensor | None, keys: Tensor) -> Tensor:
    """As [kv_heads, keys, dim] in FP32. A page that does not exist is NaN."""
    if table is None:
        assert isinstance(t, Tensor)
        return t[keys].float().transpose(0, 1)
    if not problem.pages:
        return torch.full((problem.kv_heads, len(keys), problem.k), torch.nan, device=keys.device)
    position = keys % problem.n
    named = table[keys // problem.n, position // problem.page_size].long()
    at = named.clamp(0, problem.pages - 1), position % problem.page_size
    if isinstance(t, QTensor):
        values = t.data.view(torch.uint8)[at].view(t.format.dtype).float() * t.scale[at]
    else:
        values = t[at].float()
    return values.where((named == at[0])[:, None, None], torch.nan).transpose(0, 1)


def _product(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(*a.shape[:2], b.shape[2])
    return torch.bmm(a, b, out=out)  # `out` keeps autocast off


def _attend(
    problem: AttentionProblem, operands: Operands, runs: Runs, tokens: slice, keys: range
) -> tuple[Tensor, Tensor]:
    """The output and its lse, as [kv_heads, tokens x group, dim or 1]."""

    def by_kv_head(t: Tensor) -> Tensor:
        return t.float().unflatten(1, (problem.kv_heads, -1)).transpose(0, 1).flatten(1, 2)

    q = by_kv_head(operands.q[tokens])
    first, stop = (each[tokens].repeat_interleave(problem.group)[:, None] for each in runs[:2])
    lowest = torch.finfo(torch.float32).min
    peak = q.new_full((*q.shape[:2], 1), lowest)
    total, sums = torch.zeros_like(peak), torch.zeros_like(q)
    if operands.sinks is not None:
        sinks = by_kv_head(operands.sinks[:, None].expand(tokens.stop - tokens.start, -1, 1))
        peak = sinks.clamp_min(lowest)
        total = (sinks - peak).exp()
    step = max(1, SLICE_ELEMENTS // (problem.kv_heads * max(q.shape[1:])))
    for span in block_spans(len(keys), step):
        at = torch.arange(keys.start + span.start, keys.start + span.stop, device=q.device)
        k, v = (_gathered(problem, t, operands.page_table, at) for t in (operands.k, operands.v))
        scores = _product(q, k.mT).mul_(problem.scale)
        if problem.logit_cap is not None:
            scores.div_(problem.logit_cap).tanh_().mul_(problem.logit_cap)
        is_seen = (at >= first) & (at < stop)
        # A value that is not finite spoils only those who see it, which a weight of 0 would not do.
        is_finite = v.abs().amax(-1, keepdim=True) < torch.inf
        scores.masked_fill_(~is_finite.mT, torch.nan).masked_fill_(~is_seen, -torch.inf)
        earlier, peak = peak, peak.maximum(scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(peak).exp_(), (earlier - peak).exp_()
        total = total * decay + weights.sum(-1, keepdim=True)
        sums = sums * decay + _product(weights, v.where(is_finite, 0))
    return sums / total.where(total != 0, 1), peak + total.log()


def launch(problem: AttentionProblem, *arguments: Tensor) -> None:
    *given, out, lse = arguments
    operands = Operands(*given)
    runs = _runs(problem, operands)
    for tokens, keys in _blocks(problem, operands, runs):
        is_spoilt = runs.is_spoilt[tokens, None, None]
        found, found_lse = (
            each.unflatten(1, (-1, problem.group)).transpose(0, 1).flatten(1, 2)
            for each in _attend(problem, operands, runs, tokens, keys)
        )
        out[tokens] = found.masked_fill(is_spoilt, torch.nan)
        if lse is not None:
            lse[tokens] = found_lse.masked_fill(is_spoilt, torch.nan).squeeze(-1)


SPECS = tuple(
    KernelSpec(
        name="reference",
        op=op,
        signatures=signatures_for(op, DENSE_FORMATS.values()),
        build=lambda problem, config, device: functools.partial(launch, problem),
        priority=REFERENCE,
    )
    for op in (PACKED, PAGED)
)
