"""The eager product: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._ops.matmul_problem import (
    Names,
    Operand,
    check_operands,
    check_types,
    check_writable,
    problem_of,
)
from scalemul._qtensor import QTensor
from scalemul._selection import registry
from scalemul._selection.plan import MAX_CACHED_PLANS, build_launch
from scalemul._selection.registry import Launch
from scalemul._targets import as_target


class _Call(NamedTuple):
    """What stays the same among calls with one key. It holds no tensor."""

    launch: Launch
    a_matrix: tuple[int, int]
    out_matrix: tuple[int, int]
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    writes_out: bool  # `out` was given and can be viewed as a matrix


_calls: dict[Hashable, _Call] = {}
registry.clear_on_change(_calls.clear)


def _key(t: Tensor) -> Hashable:
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16


def multiply(
    a: Tensor,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    names: Names,
) -> Tensor:
    """a[..., K] @ b[N, K].T + bias."""
    try:
        key = (
            _key(a),
            b._key if isinstance(b, QTensor) else _key(b),
            None if bias is None else _key(bias),
            None if out is None else _key(out),
            out_dtype,
            kernel,
        )
    except AttributeError:
        check_types(a, b, bias, out, names)
        raise
    call = _calls.get(key)
    if call is None:
        call = _prepare(a, b, bias, out, out_dtype, kernel, names)
        if len(_calls) >= MAX_CACHED_PLANS:
            _calls.clear()  # atomic, and a call is quick to prepare again
        _calls[key] = call

    is_matrix = len(call.out_shape) == 2
    matrix = a if is_matrix else a.reshape(call.a_matrix)
    if out is not None and call.writes_out:
        if _may_overlap(out, matrix, b, bias):  # a kernel would overwrite what it has yet to read
            return out.copy_(multiply(a, b, bias, None, out.dtype, kernel, names))
        call.launch(matrix, b, bias, out if is_matrix else out.view(call.out_matrix))
        torch.autograd.graph.increment_version(out)
        return out
    result = a.new_empty(call.out_shape, dtype=call.out_dtype)
    call.launch(matrix, b, bias, result if is_matrix else result.view(call.out_matrix))
    return result if out is None else out.copy_(result)


def _prepare(
    a: Tensor,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    names: Names,
) -> _Call:
    out_dtype = check_operands(a, b, bias, out, out_dtype, names)
    m, (n, k) = a.shape[:-1].numel(), b.shape
    destination = None
    if out is not None:
        check_writable(out)
        destination = out.reshape(m, n)
        if destination.data_ptr() != out.data_ptr():  # reshape had to copy
            destination = None
    launch: Launch = _write_bias
    if m and n and k and not a.is_meta:
        problem = problem_of(a.reshape(m, k), b, bias, destination, out_dtype, as_target(a.device))
        launch = build_launch(problem, kernel, a.device)
    return _Call(launch, (m, k), (m, n), (*a.shape[:-1], n), out_dtype, destination is not None)


def _write_bias(a: Tensor, b: Operand, bias: Tensor | None, out: Tensor) -> None:
    """The product when there is nothing to sum."""
    if bias is None:
        out.zero_()
    else:
        out.copy_(bias)


def _may_overlap(out: Tensor, a: Tensor, b: Operand, bias: Tensor | None) -> bool:
    storage = out.untyped_storage().data_ptr()
    inputs = (a, bias, b.data, b.scale) if isinstance(b, QTensor) else (a, bias, b)
    return any(
        t is not None and t.untyped_storage().data_ptr() == storage and _spans_meet(t, out)
        for t in inputs
    )


def _spans_meet(first: Tensor, second: Tensor) -> bool:
    def end(t: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    return first.data_ptr() < end(second) and second.data_ptr() < end(first)
