"""`route` as a torch.library op, for torch.compile and tracers. Eager calls skip it."""

from typing import Any

import torch
from torch import Tensor

from scalemul._ops import route_eager
from scalemul._ops.experts_library import refuse_backward
from scalemul._ops.route_problem import Rule
from scalemul._selection.overrides import requested_kernel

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


_library.impl("_route", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_route", _fake, lib=_library)
refuse_backward("_route", "route")
