"""The eager `route`: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler

from scalemul._ops.call_cache import cache_call, call_cache
from scalemul._ops.dispatch import key_of
from scalemul._ops.eager import EMPTY_LABEL, do_nothing, label_of
from scalemul._ops.route_problem import Rule, check_operands, problem_of
from scalemul._selection.overrides import check_kernel_type
from scalemul._selection.plan import build_launch, candidates_for
from scalemul._selection.route_problem import ROUTE
from scalemul._selection.spec import Launch
from scalemul._targets import as_target


class _Call(NamedTuple):
    """What stays the same among calls with one key. It holds no tensor."""

    launch: Launch
    label: str  # for torch.profiler
    tokens: int
    shape: tuple[int, ...]  # of each result


_calls: dict[Hashable, _Call] = call_cache()


def run(
    logits: Tensor, bias: Tensor | None, rule: Rule, kernel: str | None
) -> tuple[Tensor, Tensor]:
    try:
        types = tuple(map(type, rule))  # 2.0 equals 2, but only one of them is a top_k
        key = key_of(logits), None if bias is None else key_of(bias), rule, types, kernel
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strides, or an option with no hash
        check_kernel_type(kernel)
        check_operands(logits, bias, rule)
        raise
    if call is None:
        call = cache_call(_calls, key, _prepare(logits, bias, rule, kernel))

    launch, label, tokens, shape = call
    if profiler._is_profiler_enabled:
        launch = profiler.record_function(label)(launch)
    weights = logits.new_empty(*shape, dtype=torch.float32)
    ids = logits.new_empty(*shape, dtype=torch.int32)
    if len(shape) == 2:
        launch(logits, bias, weights, ids)
    elif tokens:
        launch(logits.reshape(tokens, -1), bias, weights.view(tokens, -1), ids.view(tokens, -1))
    return weights, ids


def _prepare(logits: Tensor, bias: Tensor | None, rule: Rule, kernel: str | None) -> _Call:
    check_operands(logits, bias, rule)
    check_kernel_type(kernel)
    candidates_for(ROUTE, kernel)  # a wrong name is an error even with no tokens
    tokens, shape = logits.shape[:-1].numel(), (*logits.shape[:-1], rule.top_k)
    if not tokens or logits.is_meta:
        return _Call(do_nothing, EMPTY_LABEL, tokens, shape)
    problem = problem_of(logits.reshape(tokens, -1), bias, rule, as_target(logits.device))
    launch = build_launch(problem, kernel, logits.device)
    return _Call(launch, label_of(problem, kernel), tokens, shape)
