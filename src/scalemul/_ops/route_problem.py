"""Checks `route`'s operands and options, and describes them as a RouteProblem."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import FormatLike, TensorFormat, as_format, dense_format
from scalemul._ops.checks import check_devices, is_finite_in_fp32
from scalemul._ops.operands import layout_of
from scalemul._qtensor import check_tensor
from scalemul._selection.problem import Layout, checked_size
from scalemul._selection.route_problem import ROUTE, SCORINGS, RouteProblem
from scalemul._targets import Target


class Rule(NamedTuple):
    """The options as the caller gave them."""

    top_k: Any
    scoring: Any = "softmax"
    renormalize: Any = False
    groups: Any = None
    top_groups: Any = None
    scale: Any = 1.0


def check_operands(logits: Tensor, bias: Tensor | None, rule: Rule) -> None:
    check_tensor(logits, "logits")
    dense_format(logits.dtype, "logits")
    if not logits.shape or logits.shape[-1] == 0:
        raise FormatError(
            f"logits has shape {list(logits.shape)}; expected [..., experts], with 1 or more"
        )
    experts = logits.shape[-1]
    if bias is not None:
        check_tensor(bias, "correction_bias")
        dense_format(bias.dtype, "correction_bias")
        check_devices(logits, "logits", {"correction_bias": bias})
        if bias.shape != (experts,):
            raise FormatError(f"correction_bias has shape {list(bias.shape)}; expected [{experts}]")
    _check_rule(rule, experts, bias is not None)


def _check_rule(rule: Rule, experts: int, has_bias: bool) -> None:
    if not isinstance(rule.scoring, str) or rule.scoring not in SCORINGS:
        raise FormatError(f"scoring is {rule.scoring!r}; expected one of {', '.join(SCORINGS)}")
    if not isinstance(rule.renormalize, bool):
        raise FormatError(f"renormalize is {rule.renormalize!r}; expected True or False")
    if not is_finite_in_fp32(rule.scale):
        raise FormatError(f"scale is {rule.scale!r}; expected a number that is finite in FP32")
    _check_count("top_k", rule.top_k, experts, "the number of experts")
    if rule.groups is None and rule.top_groups is None:
        return
    _check_count("groups", rule.groups, experts, "the number of experts")
    _check_count("top_groups", rule.top_groups, rule.groups, "the number of groups")
    if experts % rule.groups:
        raise FormatError(f"groups is {rule.groups}; expected a divisor of the {experts} experts")
    size = experts // rule.groups
    if has_bias and size < 2 and rule.top_groups < rule.groups:
        raise FormatError(
            f"groups is {rule.groups}; expected at most {experts // 2}, since with a "
            "correction_bias a group's score is the sum of its best two"
        )
    _check_count("top_k", rule.top_k, rule.top_groups * size, "the experts in top_groups groups")


def _check_count(name: str, count: object, most: int, meaning: str) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or not 1 <= count <= most:
        raise FormatError(f"{name} is {count!r}; expected an int from 1 to {most}, {meaning}")


def problem_of(logits: Tensor, bias: Tensor | None, rule: Rule, target: Target) -> RouteProblem:
    """For a checked matrix of logits."""
    format, (m, experts) = dense_format(logits.dtype, "logits"), logits.shape
    bias_dtype = None if bias is None else bias.dtype
    return _problem(target, format, m, experts, layout_of(logits), bias_dtype, rule)


def described(
    target: Target,
    *,
    a: FormatLike,
    m: object,
    experts: object,
    top_k: object,
    bias_dtype: torch.dtype | None = None,
    **options: Any,
) -> RouteProblem:
    """For contiguous logits [m, experts] of the format `a`. The options are Rule's."""
    tokens, count = checked_size("m", m), checked_size("experts", experts)
    rule = Rule(top_k, **options)
    _check_rule(rule, count, bias_dtype is not None)
    if bias_dtype is not None:
        dense_format(bias_dtype, "correction_bias")
    return _problem(target, as_format(a, "a"), tokens, count, Layout((count, 1)), bias_dtype, rule)


def _problem(
    target: Target,
    format: TensorFormat,
    m: int,
    experts: int,
    layout: Layout,
    bias_dtype: torch.dtype | None,
    rule: Rule,
) -> RouteProblem:
    keeps_all = rule.groups == rule.top_groups
    return RouteProblem(
        op=ROUTE,
        signature=format_signature(a=format),
        target=target,
        m=m,
        n=experts,
        k=rule.top_k,
        a=layout,
        b=Layout((0, 1)),
        out=Layout((rule.top_k, 1)),
        out_dtype=torch.float32,
        bias_dtype=bias_dtype,
        scoring=rule.scoring,
        renormalize=rule.renormalize,
        groups=1 if keeps_all else rule.groups,
        top_groups=1 if keeps_all else rule.top_groups,
        scale=float(rule.scale),
    )
