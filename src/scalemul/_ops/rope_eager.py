"""The eager `rope`: build one key, look up its call, allocate and launch."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from scalemul._errors import FormatError
from scalemul._kernels.attention.rope_problem import ROPE, RopeProblem
from scalemul._ops import eager
from scalemul._ops.call_cache import cache_call, call_cache
from scalemul._ops.checks import check_writable
from scalemul._ops.dispatch import operand_key
from scalemul._ops.overlap import footprint_of, share_a_byte
from scalemul._ops.rope_problem import Operands, check_operands, problem_of
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import check_kernel_type
from scalemul._selection.plan import MAX_CACHED_PLANS, build_launch
from scalemul._selection.spec import Launch
from scalemul._targets import as_target

_PART_NAMES = (*Operands._fields, "k_cache.scale", "v_cache.scale")

_calls: dict[Hashable, eager.Call] = call_cache()


def run(
    operands: tuple[Any, ...], style: str, inplace: bool, kernel: str | None
) -> tuple[Tensor, Tensor]:
    try:
        key = *map(operand_key, operands), style, inplace, type(inplace), kernel
        call = _calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strides, or an option with no hash
        check_kernel_type(kernel)
        check_operands(Operands(*operands), style, inplace)
        raise
    if call is None:
        call = cache_call(_calls, key, _prepare(Operands(*operands), style, inplace, kernel))

    launch, q, k = call.launch, operands[1], operands[2]
    if profiler._is_profiler_enabled:
        launch = profiler.record_function(call.label)(launch)
    if not inplace:
        q, k = q.new_empty(*call.shape), k.new_empty(*k.shape)
    launch(*operands, q, k)
    return q, k


def store(name: str, x: Tensor, cache: Any, slots: Tensor, kernel: str | None) -> None:
    """Writes one cache of a checked call: as both caches, by a call that turns nothing."""
    if not x.numel():
        return
    x = x.data  # so that its version stays
    operands = Operands(slots, x[:, :0], x, x.new_empty(1, 0), x, cache, cache, slots)
    problem = problem_of(operands, "neox", True, as_target(x.device))
    check_writable(cache.data if isinstance(cache, QTensor) else cache, name)
    if problem.has_row_scales:
        check_writable(cache.scale, f"{name}.scale")
    build_launch(problem, kernel, x.device)(*operands, operands.q, x)


def _prepare(operands: Operands, style: str, inplace: bool, kernel: str | None) -> eager.Call:
    check_operands(operands, style, inplace)
    check_kernel_type(kernel)
    eager.check_launchable(ROPE, kernel, operands._asdict(), None)
    q, launch, label = operands.q, eager.do_nothing, eager.EMPTY_LABEL
    if (q.numel() or operands.k.numel()) and not q.is_meta:
        problem = problem_of(operands, style, inplace, as_target(q.device))
        launch = build_launch(problem, kernel, q.device)
        if inplace or problem.write:
            launch = _writing(launch, _Writes(problem, _parts(operands)))
        label = eager.label_of(problem, kernel)
    return eager.Call(launch, label, q.shape, q.dtype, ())


def _parts(operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The tensors that there are, in the order of _PART_NAMES."""
    k_cache, v_cache, slots = operands[5:8]
    if k_cache is None:
        return operands[:4]
    if not isinstance(k_cache, QTensor):
        return operands[:8]
    return *operands[:5], k_cache.data, v_cache.data, slots, k_cache.scale, v_cache.scale


class _Writes:
    """Which of a call's parts are written, and the bytes that each part covers."""

    def __init__(self, problem: RopeProblem, parts: tuple[Tensor, ...]) -> None:
        names = ["q", "k"] * problem.inplace + ["k_cache", "v_cache"] * bool(problem.write)
        names += _PART_NAMES[-2:] * problem.has_row_scales
        self.written = [_PART_NAMES.index(name) for name in names]
        self.footprints = {at: footprint_of(t) for at, t in enumerate(parts) if t.numel()}
        for at in self.written:
            check_writable(parts[at], _PART_NAMES[at])


@functools.lru_cache(maxsize=MAX_CACHED_PLANS)  # a model's steps come back to the same addresses
def _check_apart(writes: _Writes, *addresses: int) -> None:
    footprints = writes.footprints
    for a, b in itertools.permutations(footprints, 2):
        distance = addresses[b] - addresses[a]
        if a in writes.written and share_a_byte(footprints[a], footprints[b], distance):
            raise FormatError(
                f"{_PART_NAMES[a]} overlaps {_PART_NAMES[b]}; expected memory of its own, since "
                "it is written"
            )


def _writing(launch: Launch, writes: _Writes) -> Launch:
    """The key does not say where the operands lie, so each call must look."""

    def write(*operands: Any) -> None:
        parts = _parts(operands)
        _check_apart(writes, *[t.data_ptr() for t in parts])
        launch(*operands)
        torch.autograd.graph.increment_version([parts[at] for at in writes.written])

    return write
