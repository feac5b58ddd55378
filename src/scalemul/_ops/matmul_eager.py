"""The eager product: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler

from scalemul._formats.tensor_format import FormatLike
from scalemul._ops.act import act_name, checked_act
from scalemul._ops.call_cache import cache_call, call_cache
from scalemul._ops.checks import check_choice
from scalemul._ops.dispatch import key_of
from scalemul._ops.eager import (
    EMPTY_LABEL,
    build_with_act,
    check_launchable,
    extents_of,
    label_of,
    may_overlap,
)
from scalemul._ops.invariance import is_invariant, plain_destination
from scalemul._ops.matmul_problem import Names, check_operands, problem_of
from scalemul._ops.operands import Operand, destination_of, matrix_of
from scalemul._qtensor import QTensor
from scalemul._selection.capture import capture
from scalemul._selection.spec import Launch
from scalemul._targets import as_target


class _Call(NamedTuple):
    """What stays the same among calls with one key. It holds no tensor."""

    launch: Launch
    label: str  # for torch.profiler
    a_matrix: tuple[int, int]
    out_matrix: tuple[int, int]
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    extents: tuple[int, ...]  # from `extents_of`


_calls: dict[Hashable, _Call] = call_cache()


def multiply(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    instruction: str | None,
    names: Names,
    act: FormatLike | None = None,
) -> Tensor:
    """a[..., K] @ b[N, K].T + bias."""
    try:
        a_key, elements = (a._key, a._held[0]) if isinstance(a, QTensor) else (key_of(a), a)
        key = (
            a_key,
            b._key if isinstance(b, QTensor) else key_of(b),
            None if bias is None else key_of(bias),
            None if out is None else key_of(out),
            out_dtype,
            kernel,
            instruction,
            act,
            is_invariant(),
        )
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strides, or an option with no hash
        check_choice(kernel, instruction)
        act_name(act)
        check_operands(a, b, bias, out, out_dtype, names)
        raise
    if call is None:
        call = _prepare(a, b, bias, out, out_dtype, kernel, instruction, names, act)
        cache_call(_calls, key, call)

    # This is `eager.run` with the reshaping, written out since decoding pays for every call.
    launch, label, a_matrix, out_matrix, shape, dtype, extents = call
    if profiler._is_profiler_enabled:
        launch = profiler.record_function(label)(launch)
    is_matrix = len(shape) == 2
    matrix = a if is_matrix else matrix_of(a, *a_matrix)
    if out is not None and extents:
        if may_overlap(out, (a, b, bias), extents):  # it would overwrite what it must read
            return out.copy_(multiply(a, b, bias, None, dtype, kernel, instruction, names, act))
        launch(matrix, b, bias, out if is_matrix else out.view(*out_matrix))
        torch.autograd.graph.increment_version(out)
        return out
    if dtype is elements.dtype:
        result = elements.new_empty(*shape)
    else:
        result = elements.new_empty(*shape, dtype=dtype)
    launch(matrix, b, bias, result if is_matrix else result.view(*out_matrix))
    return result if out is None else out.copy_(result)


def _prepare(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    instruction: str | None,
    names: Names,
    act: FormatLike | None,
) -> _Call:
    out_dtype = check_operands(a, b, bias, out, out_dtype, names)
    check_choice(kernel, instruction)
    act = checked_act(act, isinstance(a, QTensor), names.a)
    check_launchable("matmul", kernel, {names.a: a, names.b: b}, out)
    m, (n, k) = a.shape[:-1].numel(), b.shape
    destination = plain_destination(destination_of(out, m, n))
    extents = extents_of(destination, (a, b, bias))
    launch: Launch = _write_bias
    label = EMPTY_LABEL
    if m and n and k and a.device.type != "meta":
        target = as_target(a.device)
        problem = problem_of(
            matrix_of(a, m, k), b, bias, destination, out_dtype, target, instruction
        )
        problem, launch = build_with_act(problem, act, kernel, a.device)
        label = label_of(problem, kernel)
        capture(problem)
    return _Call(launch, label, (m, k), (m, n), (*a.shape[:-1], n), out_dtype, extents)


def _write_bias(a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    """The product when there is nothing to sum."""
    if bias is None:
        out.zero_()
    else:
        out.copy_(bias)
