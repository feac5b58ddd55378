"""The public choice of experts."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._ops import route_eager, route_library
from scalemul._ops.dispatch import is_plain, ops_are_intercepted, refuse_tangents
from scalemul._ops.route_problem import Rule, check_operands
from scalemul._selection.overrides import check_kernel_type, requested_kernel


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    groups: int | None = None,
    top_groups: int | None = None,
    correction_bias: Tensor | None = None,
    scale: float = 1.0,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's best `top_k` of `logits[..., experts]`: FP32 weights and int32 ids, for `moe`.

    Scores are the "softmax" or the "sigmoid" of the logits, in FP32. `correction_bias[experts]` is
    added to them for the choice alone. With `groups`, only the experts of the best `top_groups`
    compete: a group counts as its best expert or, with a bias, as the sum of its best two. The
    weights are the chosen scores, divided by their sum if `renormalize`, times `scale`.

    Ids come best first, with ties to the lowest, and are distinct and in range whatever the values.
    A NaN logit makes its token's weights NaN.
    """
    bias, rule = correction_bias, Rule(top_k, scoring, renormalize, groups, top_groups, scale)
    if not torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            refuse_tangents({"logits": logits, "correction_bias": bias})
        if is_plain(logits) and (bias is None or is_plain(bias)) and not ops_are_intercepted():
            return route_eager.run(logits, bias, rule, requested_kernel(kernel))
    check_operands(logits, bias, rule)
    check_kernel_type(kernel)
    return route_library.run(logits, bias, rule, kernel)
