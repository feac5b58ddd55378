"""The eager product: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler

from scalemul._formats.tensor_format import FormatLike
from scalemul._ops.act import AUTO, act_name, checked_act, choose_act
from scalemul._ops.dispatch import key_of
from scalemul._ops.matmul_problem import (
    Names,
    Operand,
    check_choice,
    check_operands,
    check_writable,
    destination_of,
    matrix_of,
    problem_of,
)
from scalemul._ops.quantize import activation_quantizer
from scalemul._qtensor import QTensor, check_intact
from scalemul._selection import registry
from scalemul._selection.capture import capture
from scalemul._selection.plan import MAX_CACHED_PLANS, build_launch, candidates_for, plan_for
from scalemul._selection.problem import Problem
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
    extents: tuple[int, ...]  # the bytes that `out` and each input span, if the kernel writes `out`


_calls: dict[Hashable, _Call] = {}
registry.clear_on_change(_calls.clear)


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
        )
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strides, or an option with no hash
        check_choice(kernel, instruction)
        act_name(act)
        check_operands(a, b, bias, out, out_dtype, names)
        raise
    if call is None:
        call = _prepare(a, b, bias, out, out_dtype, kernel, instruction, names, act)
        if len(_calls) >= MAX_CACHED_PLANS:
            _calls.clear()  # atomic, and a call is quick to prepare again
        _calls[key] = call

    # Torch parses sizes faster when they are separate arguments, and a dtype costs more still.
    launch, label, a_matrix, out_matrix, shape, dtype, extents = call
    if profiler._is_profiler_enabled:
        launch = profiler.record_function(label)(launch)
    is_matrix = len(shape) == 2
    matrix = a if is_matrix else matrix_of(a, *a_matrix)
    if out is not None and extents:
        if _may_overlap(out, _inputs(a, b, bias), extents):  # it would overwrite what it must read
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
    for name, operand in ((names.a, a), (names.b, b)):
        if isinstance(operand, QTensor):
            check_intact(operand, name)
    check_choice(kernel, instruction)
    act = checked_act(act, isinstance(a, QTensor), names.a)
    candidates_for("matmul", kernel)  # a wrong name is an error even with nothing to multiply
    m, (n, k) = a.shape[:-1].numel(), b.shape
    if out is not None:
        check_writable(out)
    destination = destination_of(out, m, n)
    extents = (
        () if destination is None else tuple(map(_extent, (destination, *_inputs(a, b, bias))))
    )
    launch: Launch = _write_bias
    label = "scalemul::empty"
    if m and n and k and a.device.type != "meta":
        target = as_target(a.device)
        problem = problem_of(
            matrix_of(a, m, k), b, bias, destination, out_dtype, target, instruction
        )
        problem, launch = _build(problem, act, kernel, a.device)
        label = f"scalemul::{plan_for(problem, kernel).kernel} {problem}"
        capture(problem)
    return _Call(launch, label, (m, k), (m, n), (*a.shape[:-1], n), out_dtype, extents)


def _build(
    asked: Problem, act: str | None, kernel: str | None, device: torch.device
) -> tuple[Problem, Launch]:
    """The problem that the kernel gets, and a launch that first quantizes x if it should."""
    choice = choose_act(asked, act, kernel)
    problem, format = choice.problem, choice.format
    product = build_launch(problem, kernel, device)
    if format is None:
        return problem, product
    if act == AUTO and choose_act(asked, act, kernel).format is None:  # its kernel did not load
        return asked, build_launch(asked, kernel, device)
    quantize = activation_quantizer(asked, format, device)

    def launch(a: Tensor, b: Operand, bias: Tensor | None, out: Tensor) -> None:
        product(quantize(a), b, bias, out)

    return problem, launch


def _write_bias(a: Operand, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    """The product when there is nothing to sum."""
    if bias is None:
        out.zero_()
    else:
        out.copy_(bias)


def _inputs(a: Operand, b: Operand, bias: Tensor | None) -> tuple[Tensor, ...]:
    left = a._parts if isinstance(a, QTensor) else (a,)
    operands = (*left, *b._parts) if isinstance(b, QTensor) else (*left, b)
    return operands if bias is None else (*operands, bias)


def _extent(t: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return (last + 1) * t.element_size() if t.numel() else 0


def _may_overlap(out: Tensor, inputs: tuple[Tensor, ...], extents: tuple[int, ...]) -> bool:
    """By address, since two storages can share memory, as they do through DLPack."""
    start = out.data_ptr()
    for index, t in enumerate(inputs, 1):
        if -extents[index] < t.data_ptr() - start < extents[0]:
            return True
    return False
