"""A layer of experts as steps that autograd can follow: sort, gather, products, weighted sum.

No step reads a value on the host or adds atomically, forward or backward.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._kernels.experts.reference import activated, gated_by_rows
from scalemul._ops.invariance import is_invariant
from scalemul._selection.expert_problems import Activation


class Groups(NamedTuple):
    """There is a row for each choice of each token, sorted by expert."""

    offsets: Tensor  # int32 [experts], as `grouped_linear` takes them
    experts: Tensor  # [rows]: each one's place in the stack. Past the last offset, the last place
    tokens: Tensor  # [rows]: each one's token


# One that `moe` has, or any function of the gates (None if there are none) and the ups.
Gating = Activation | Callable[[Tensor | None, Tensor], Tensor]
# Multiplies rows by the named stack. Those past the last offset must get a zero gradient.
Product = Callable[[str, Tensor, Groups], Tensor]


def run_steps(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    product: Product,
    gating: Gating,
    *,
    experts: int,
    first: int = 0,
    stacks: Collection[str] = ("gate_up", "down"),
) -> Tensor:
    """`moe` of checked operands, in FP32. It has `moe`'s roundings if `product` gives FP32.

    The stacks are "gate_up", or "up" and any "gate"; and "down". They hold `experts` experts from
    the id `first` on, and any other id adds nothing.
    """
    matrix, top_k = x.unsqueeze(0).flatten(0, -2), ids.shape[-1]
    slots = ids.flatten().long() - first
    is_local = (slots >= 0) & (slots < experts)
    keys, order = slots.where(is_local, experts).int().sort(stable=True)
    every = torch.arange(experts, device=ids.device, dtype=torch.int32)
    offsets = torch.searchsorted(keys, every, right=True, out_int32=True)
    groups = Groups(offsets, keys.clamp(max=experts - 1), order // max(top_k, 1))
    places = order.scatter(0, order, torch.arange(order.shape[0], device=ids.device))

    rows = _gathered(matrix, groups.tokens, places.view(matrix.shape[0], top_k))
    gate: Any
    if "gate_up" in stacks:
        both = product("gate_up", rows, groups)
        gate, up = both.unflatten(1, (2, both.shape[1] // 2)).unbind(1)
    else:
        gate = product("gate", rows, groups) if "gate" in stacks else None
        up = product("up", rows, groups)
    gated = (
        functools.partial(activated, activation=gating)
        if isinstance(gating, Activation)
        else gating
    )
    is_steady = not torch.compiler.is_compiling() and is_invariant() and len(up) > 0
    h = gated_by_rows(gated, gate, up) if is_steady and up.is_cpu else gated(gate, up)
    y = _gathered(product("down", h.to(x.dtype), groups).to(x.dtype), places, order)

    # Any other slot adds nothing, even under a NaN weight, and has no gradient.
    y = y.where(is_local[:, None], 0) * weights.flatten().float().where(is_local, 0)[:, None]
    terms = y.view(*ids.shape, y.shape[1])
    # PyTorch orders a sum by the tensor's shape.
    return functools.reduce(torch.add, terms.unbind(-2)) if is_steady else terms.sum(-2)


def _gathered(t: Tensor, picks: Tensor, places: Tensor) -> Tensor:
    """`t[picks]`. `places` says where each row of `t` lands: one place each, or a row of them."""
    # torch.export would keep only the Function's forward pass.
    if t.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_exporting():
        return _Gather.apply(t, picks, places)
    return t.index_select(0, picks)


class _Gather(torch.autograd.Function):
    """PyTorch's own would scatter the gradient, whose sums then come in no fixed order."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, picks: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return t.index_select(0, picks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (places,) = ctx.saved_tensors
        found = grads[0][places]
        return found if places.ndim == 1 else found.sum(1), None, None
