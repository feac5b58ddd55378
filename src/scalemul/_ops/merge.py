"""The public joining of partial attention."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._kernels.attention.merge_problem import MERGE
from scalemul._ops import merge_eager, merge_library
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
    out, lse = merge_library.run(operands, kernel)
    named = dict(zip(_NAMES, operands, strict=True))
    return without_gradient(out, MERGE, named), without_gradient(lse, MERGE, named)
