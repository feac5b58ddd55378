"""Eager attention: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable

from torch import Tensor
from torch.autograd import profiler

from scalemul._kernels.attention.problem import Operands, new_results
from scalemul._ops import eager
from scalemul._ops.attention_problem import Options, check_operands, check_start_values, problem_of
from scalemul._ops.call_cache import cache_call, call_cache
from scalemul._ops.dispatch import operand_key
from scalemul._selection.overrides import check_kernel_type
from scalemul._selection.plan import build_launch
from scalemul._targets import as_target

_calls: dict[Hashable, eager.Call] = call_cache()


def run(
    op: str, operands: Operands, options: Options, kernel: str | None
) -> tuple[Tensor, Tensor | None]:
    try:
        types = tuple(map(type, options))  # 1 equals True, but only one of them is a window
        key = op, *map(operand_key, operands), options, types, kernel
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strides, or an option with no hash
        check_kernel_type(kernel)
        check_operands(op, operands, options)
        raise
    if call is None:
        call = cache_call(_calls, key, _prepare(op, operands, options, kernel))

    q, k, v, starts, counts, table, sinks = operands
    if q.is_cpu:
        check_start_values(operands)
    launch = call.launch
    if profiler._is_profiler_enabled:
        launch = profiler.record_function(call.label)(launch)
    results = new_results(q, options.return_lse)
    launch(q, k, v, _whole(starts), _whole(counts), table, _whole(sinks), *results)
    return results


def _whole(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _prepare(op: str, operands: Operands, options: Options, kernel: str | None) -> eager.Call:
    check_operands(op, operands, options)
    check_kernel_type(kernel)
    eager.check_launchable(op, kernel, {"k_cache": operands.k, "v_cache": operands.v}, None)
    q = operands.q
    if not len(q) or q.is_meta:
        return eager.Call(eager.do_nothing, eager.EMPTY_LABEL, q.shape, q.dtype, ())
    problem = problem_of(operands, options, as_target(q.device))
    launch = build_launch(problem, kernel, q.device)
    return eager.Call(launch, eager.label_of(problem, kernel), q.shape, q.dtype, ())
