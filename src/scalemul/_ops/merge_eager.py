"""The eager `merge_attention`: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.autograd import profiler

from scalemul._kernels.attention.merge_problem import MERGE
from scalemul._ops import eager
from scalemul._ops.call_cache import cache_call, call_cache
from scalemul._ops.dispatch import key_of
from scalemul._ops.merge_problem import check_operands, problem_of, sizes_of
from scalemul._selection.overrides import check_kernel_type
from scalemul._selection.plan import build_launch, candidates_for
from scalemul._selection.spec import Launch
from scalemul._targets import as_target

_calls: dict[Hashable, eager.Call] = call_cache()


def run(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, kernel: str | None
) -> tuple[Tensor, Tensor]:
    try:
        key = key_of(out_a), key_of(lse_a), key_of(out_b), key_of(lse_b), kernel
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strides, or a name with no hash
        check_kernel_type(kernel)
        check_operands(out_a, lse_a, out_b, lse_b)
        raise
    if call is None:
        check_operands(out_a, lse_a, out_b, lse_b)
        call = cache_call(_calls, key, _prepare(out_a, out_b, kernel))

    launch, label, shape, _, _ = call
    if profiler._is_profiler_enabled:
        launch = profiler.record_function(label)(launch)
    out, lse = out_a.new_empty(*shape), lse_a.new_empty(*shape[:-1])
    launch(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


def _prepare(out_a: Tensor, out_b: Tensor, kernel: str | None) -> eager.Call:
    check_kernel_type(kernel)
    candidates_for(MERGE, kernel)  # a wrong name is an error even with no tokens
    shape, launch, label = out_a.shape, eager.do_nothing, eager.EMPTY_LABEL
    if shape[:-1].numel() and not out_a.is_meta:
        problem = problem_of(out_a, out_b, as_target(out_a.device))
        launch = build_launch(problem, kernel, out_a.device)
        if len(shape) != 3:
            launch = _reshaping(launch, sizes_of(out_a))
        label = eager.label_of(problem, kernel)
    return eager.Call(launch, label, shape, out_a.dtype, ())


def _reshaping(launch: Launch, sizes: tuple[int, int, int]) -> Launch:
    """The results are contiguous, so theirs are views."""
    shapes = (sizes, sizes[:2]) * 3
    return lambda *operands: launch(*map(torch.reshape, operands, shapes))
