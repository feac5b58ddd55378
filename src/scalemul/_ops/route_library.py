"""`route` as a torch.library op, for torch.compile and autograd. Eager inference skips it."""

from typing import Any

import torch
from torch import Tensor

from scalemul._ops import route_eager
from scalemul._ops.route_problem import Rule
from scalemul._selection.overrides import requested_kernel
from scalemul._selection.route_problem import TINY_SUM

# Exported programs hold calls of this op, so it only gains trailing defaults.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_route(Tensor logits, Tensor? correction_bias, str? kernel, int top_k, str scoring, "
    "bool renormalize, int? groups, int? top_groups, float scale) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def run(
    logits: Tensor, bias: Tensor | None, rule: Rule, kernel: str | None
) -> tuple[Tensor, Tensor]:
    """For operands that have been checked."""
    return torch.ops.scalemul._route(logits, bias, kernel, *rule)


def _run(
    logits: Tensor, bias: Tensor | None, kernel: str | None, *rule: Any
) -> tuple[Tensor, Tensor]:
    # Read here, so that compiled code obeys an override.
    return route_eager.run(logits, bias, Rule(*rule), requested_kernel(kernel))


def _fake(
    logits: Tensor, bias: Tensor | None, kernel: str | None, top_k: int, *options: Any
) -> tuple[Tensor, Tensor]:
    shape = *logits.shape[:-1], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rule = Rule(*inputs[3:])
    if inputs[0].requires_grad:
        ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, grad: Tensor, grad_ids: object) -> tuple[Tensor | None, ...]:
    """The choice is held fixed. The correction bias sways nothing else, so it has no gradient."""
    rest = [None] * (len(ctx.needs_input_grad) - 1)
    if not ctx.needs_input_grad[0]:
        return None, *rest
    (logits, ids), rule = ctx.saved_tensors, ctx.rule
    wide, ids = logits.float().contiguous(), ids.long()
    scores = wide.softmax(-1) if rule.scoring == "softmax" else wide.sigmoid()
    shares = scores.gather(-1, ids)
    if rule.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + TINY_SUM)
        grad = grad - (grad * shares).sum(-1, keepdim=True)
    # For the logarithm of each score, which needs no division by a score that may be tiny.
    chosen = grad * shares * rule.scale
    found = torch.zeros_like(scores).scatter(-1, ids, chosen)
    if rule.scoring == "softmax":
        found = found - scores * chosen.sum(-1, keepdim=True)
    else:
        found = found * (-wide).sigmoid()
    return found.to(logits.dtype), *rest


_library.impl("_route", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_route", _fake, lib=_library)
torch.library.register_autograd("scalemul::_route", _backward, setup_context=_save, lib=_library)
