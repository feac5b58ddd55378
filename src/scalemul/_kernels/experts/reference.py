"""The definition of the expert ops, in PyTorch, for any device.

On the CPU a group is a slice. Anywhere else reading the offsets would synchronize, so each group
takes the whole product, under a mask.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu

from scalemul._formats.blocks import block_spans
from scalemul._kernels import signatures
from scalemul._kernels.experts.layer import Layer, Routing
from scalemul._kernels.reference import TILE, sums
from scalemul._qtensor import QTensor, matrix_at
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, Activation
from scalemul._selection.spec import REFERENCE, KernelSpec

Operand = QTensor | Tensor


def _host_can_read(t: Tensor) -> bool:
    return t.is_cpu


def _groups(offsets: Tensor, size: int) -> Iterator[tuple[int, slice, Tensor | None]]:
    """Each group that may hold something, a span around it, and any mask of its own indices."""
    ends = pad(offsets.cummax(0).values.long().clamp(0, size), (1, 0))
    if _host_can_read(offsets):
        for group, (start, end) in enumerate(pairwise(ends.tolist())):
            if start < end:
                yield group, slice(start, end), None
        return
    indices = torch.arange(size, device=offsets.device)
    for group in range(len(offsets)):
        yield group, slice(0, size), (indices >= ends[group]) & (indices < ends[group + 1])


def activated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    name, alpha, limit = activation.name, activation.alpha, activation.limit
    if name == "clamped_swiglu":
        gate = gate.clamp_max(limit)
        return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)
    if name == "swiglu":
        return up * silu(gate)
    return up * gelu(gate, approximate="tanh" if name == "geglu_tanh" else "none")


def gated_by_rows(
    gating: Callable[[Any, Tensor], Tensor], gate: Tensor | None, up: Tensor
) -> Tensor:
    """A CPU's exp has other bits in the tail of a vectorized loop."""
    rows = block_spans(len(up), 1)
    return torch.cat([gating(None if gate is None else gate[row], up[row]) for row in rows])


def _biased_sums(
    a: Operand,
    w: Operand,
    bias: Tensor | None,
    tokens: slice,
    sources: Tensor | None,
    by_rows: bool,
    rows: slice,
) -> Tensor:
    if sources is None:
        total = sums(a, w, tokens, rows, by_rows=by_rows)
    else:  # past the last offset they may hold anything
        picks = sources[tokens].clamp(0, a.shape[0] - 1)
        total = sums(a, w, slice(0, a.shape[0]), rows, picks=picks, by_rows=by_rows)
    return total if bias is None else total.add_(bias[rows])


def multiply_rows(
    a: Operand,
    b: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out: Tensor,
    sources: Tensor | None = None,
    counters: Tensor | None = None,
    activation: Activation | None = None,
    by_rows: bool = False,
) -> None:
    m, n = out.shape
    out.zero_()
    for group, span, is_own in _groups(offsets, m):
        w = b[group] if isinstance(b, Tensor) else matrix_at(b, group)._standard()
        own_bias = None if bias is None else bias[group]
        for start in range(span.start, span.stop, TILE):
            tokens = slice(start, min(start + TILE, span.stop))
            sums_of = functools.partial(_biased_sums, a, w, own_bias, tokens, sources, by_rows)
            for rows in block_spans(n, TILE):
                total = sums_of(rows)
                if activation is not None:
                    up = sums_of(slice(n + rows.start, n + rows.stop))
                    gating = functools.partial(activated, activation=activation)
                    halves = total.float(), up.float()
                    total = gated_by_rows(gating, *halves) if by_rows else gating(*halves)
                piece = out[tokens, rows]
                piece.copy_(total if is_own is None else total.where(is_own[tokens, None], piece))


def _multiply_columns(a: Operand, b: Operand, offsets: Tensor, bias: None, out: Tensor) -> None:
    out.zero_()
    for group, span, is_own in _groups(offsets, a.shape[1]):
        for tokens in block_spans(out.shape[1], TILE):
            for rows in block_spans(out.shape[2], TILE):
                out[group, tokens, rows] = sums(a, b, tokens, rows, columns=span, is_summed=is_own)


def local_ids(ids: Tensor, first_expert: int, experts: int) -> Tensor:
    """Each slot's place in the stack, or -1 if its expert is not there."""
    local = ids.flatten().long() - first_expert
    return local.where((local >= 0) & (local < experts), -1)


def _sort(first_expert: int, experts: int, ids: Tensor) -> Routing:
    local = local_ids(ids, first_expert, experts)
    keys, slots = local.where(local >= 0, experts).sort(stable=True)
    every_expert = torch.arange(experts, device=ids.device)
    offsets = torch.searchsorted(keys, every_expert, right=True, out_int32=True)
    positions = slots.argsort().where(local >= 0, -1)
    return Routing(offsets, (slots // ids.shape[1]).int(), positions.int(), offsets.new_zeros(2))


def combine(y: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
    positions = positions.view(weights.shape)
    for tokens in block_spans(len(out), TILE):
        total = torch.zeros_like(out[tokens], dtype=torch.float32)
        for rows, weight in zip(positions[tokens].T, weights[tokens].T, strict=True):
            term = weight[:, None].float() * y[rows.clamp_min(0)]
            total += term.where(rows[:, None] >= 0, 0)
        out[tokens] = total


def _rejects(problem: Any) -> str | None:
    return None if problem.requantized is None else "does not quantize its result"


SPEC = KernelSpec(
    name="reference",
    op=GROUPED,
    signatures=signatures.EVERY,
    rejects=_rejects,
    build=lambda problem, config, device: functools.partial(
        multiply_rows, activation=problem.activation, by_rows=problem.batch_invariant
    ),
    priority=REFERENCE,
    batch_invariant=True,
    _reads_packing=lambda problem, role: role == "b",  # it restores one expert at a time
)
RAGGED_K_SPEC = KernelSpec(
    name="reference",
    op=GROUPED_K,
    signatures=signatures.EVERY,
    build=lambda problem, config, device: _multiply_columns,
    priority=REFERENCE,
)
MOE_SPEC = Layer(
    SPEC,
    build_sort=lambda problem, device: functools.partial(
        _sort, problem.first_expert, problem.groups
    ),
    build_combine=lambda problem, device: combine,
).spec()
SPECS = (SPEC, RAGGED_K_SPEC, MOE_SPEC)
