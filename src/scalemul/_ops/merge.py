"""The public joining of partial attention, and its torch.library op, which eager calls skip."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._kernels.attention.merge_problem import MERGE
from scalemul._ops import merge_eager
from scalemul._ops.dispatch import (
    is_plain,
    ops_are_intercepted,
    refuse_tangents,
    without_gradient,
)
from scalemul._ops.merge_problem import check_operands
from scalemul._selection.overrides import check_kernel_type, requested_kernel

_NAMES = ("out_a", "lse_a", "out_b", "lse_b")


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, kernel: str | None = None
) -> tuple[Tensor, Tensor]:
    """Attention over two disjoint sets of keys, and its lse, from those over each.

    The outputs are [..., heads, dim], and each lse is FP32 [..., heads], a natural logarithm. A
    side whose lse is -inf counts for nothing, whatever its output holds. Two such give 0 and -inf.
    """
    operands = out_a, lse_a, out_b, lse_b
    if not torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            refuse_tangents(dict(zip(_NAMES, operands, strict=True)))
        if all(map(is_plain, operands)) and not ops_are_intercepted():
            return merge_eager.run(*operands, requested_kernel(kernel))
    check_operands(*operands)
    check_kernel_type(kernel)
    out, lse = torch.ops.scalemul._merge_attention(*[t.detach() for t in operands], kernel)
    named = dict(zip(_NAMES, operands, strict=True))
    return without_gradient(out, MERGE, named), without_gradient(lse, MERGE, named)


def _run(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, kernel: str | None
) -> tuple[Tensor, Tensor]:
    # Read here, so that compiled code obeys an override.
    return merge_eager.run(out_a, lse_a, out_b, lse_b, requested_kernel(kernel))


def _fake(out_a: Tensor, lse_a: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


# Exported programs hold calls of this op, so it only gains trailing defaults.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, str? kernel) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("_merge_attention", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_merge_attention", _fake, lib=_library)
