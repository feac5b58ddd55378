"""`merge_attention` as a torch.library op, for torch.compile and tracers. Eager calls skip it."""

from typing import Any

import torch
from torch import Tensor

from scalemul._ops import merge_eager
from scalemul._selection.overrides import requested_kernel

# Exported programs hold calls of this op, so it only gains trailing defaults.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, str? kernel) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def run(operands: tuple[Tensor, ...], kernel: str | None) -> tuple[Tensor, Tensor]:
    """For operands that have been checked."""
    return torch.ops.scalemul._merge_attention(*[t.detach() for t in operands], kernel)


def _run(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, kernel: str | None
) -> tuple[Tensor, Tensor]:
    # Read here, so that compiled code obeys an override.
    return merge_eager.run(out_a, lse_a, out_b, lse_b, requested_kernel(kernel))


def _fake(out_a: Tensor, lse_a: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


_library.impl("_merge_attention", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_merge_attention", _fake, lib=_library)
