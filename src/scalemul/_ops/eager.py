"""What the eager ops share: building a launch, and running it into `out` or a new result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler

from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.act import AUTO, choose_act
from scalemul._ops.checks import check_writable
from scalemul._ops.invariance import in_scope, plain_copy
from scalemul._ops.operands import Operand
from scalemul._ops.quantize import activation_quantizer
from scalemul._qtensor import QTensor, check_intact
from scalemul._selection.plan import build_launch, candidates_for, plan_for
from scalemul._selection.problem import Problem
from scalemul._selection.spec import Launch

EMPTY_LABEL = "scalemul::empty"

Inputs = tuple[Operand | None, ...]
# Makes, of a launch for quantized x, one for the dense x of a problem.
Quantizing = Callable[[Launch, Problem, TensorFormat, torch.device], Launch]


class Call(NamedTuple):
    """What stays the same among calls with one key. It holds no tensor."""

    launch: Launch  # of the inputs, then the result
    label: str  # for torch.profiler
    shape: tuple[int, ...]
    dtype: torch.dtype
    extents: tuple[int, ...]  # from `extents_of`


def run(call: Call, inputs: Inputs, like: Tensor, out: Tensor | None) -> Tensor:
    """A new result is on the device of `like`."""
    launch, label, shape, dtype, extents = call
    if profiler._is_profiler_enabled:
        launch = profiler.record_function(label)(launch)
    if out is not None and extents and not may_overlap(out, inputs, extents):
        launch(*inputs, out)
        torch.autograd.graph.increment_version(out)
        return out
    # Torch parses sizes faster when they are separate arguments, and a dtype costs more still.
    result = like.new_empty(*shape) if dtype is like.dtype else like.new_empty(*shape, dtype=dtype)
    launch(*inputs, result)
    return result if out is None else out.copy_(result)


def check_launchable(
    op: str, kernel: str | None, operands: dict[str, Operand], out: Tensor | None
) -> None:
    """The checks that need real tensors, or the registry."""
    for name, operand in operands.items():
        if isinstance(operand, QTensor):
            check_intact(operand, name)
    candidates_for(op, kernel)  # a wrong name is an error even with nothing to multiply
    if out is not None:
        check_writable(out)


def quantizing_x(
    product: Launch, asked: Problem, format: TensorFormat, device: torch.device
) -> Launch:
    quantize = activation_quantizer(asked, format, device)
    return lambda x, *rest: product(quantize(x), *rest)


def build_with_act(
    asked: Problem,
    act: str | None,
    kernel: str | None,
    device: torch.device,
    quantizing: Quantizing = quantizing_x,
) -> tuple[Problem, Launch]:
    """The problem that the kernel gets, and a launch that may first quantize or copy x."""
    asked = in_scope(asked)
    choice = choose_act(asked, act, kernel)
    problem, format = choice.problem, choice.format
    product = build_launch(problem, kernel, device)
    if format is None and problem.a != asked.a:
        return problem, lambda x, *rest: product(plain_copy(x), *rest)
    if format is None:
        return problem, product
    if act == AUTO and choose_act(asked, act, kernel).format is None:  # its kernel did not load
        return build_with_act(asked, None, kernel, device)
    return problem, quantizing(product, asked, format, device)


def label_of(problem: Problem, kernel: str | None) -> str:
    return f"scalemul::{plan_for(problem, kernel).kernel} {problem}"


def do_nothing(*operands: Any) -> None:
    """The launch for a result with no memory."""


def extents_of(destination: Tensor | None, inputs: Inputs) -> tuple[int, ...]:
    """The bytes that `out` and each input span, if the kernel writes `out`."""
    return () if destination is None else tuple(map(_extent, (destination, *_parts(inputs))))


def may_overlap(out: Tensor, inputs: Inputs, extents: tuple[int, ...]) -> bool:
    """By address, since two storages can share memory, as they do through DLPack."""
    start = out.data_ptr()
    for index, t in enumerate(_parts(inputs), 1):
        if -extents[index] < t.data_ptr() - start < extents[0]:
            return True
    return False


def _parts(inputs: Inputs) -> list[Tensor]:
    parts: list[Tensor] = []
    for operand in inputs:
        if isinstance(operand, QTensor):
            parts += operand._parts
        elif operand is not None:
            parts.append(operand)
    return parts


def _extent(t: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return (last + 1) * t.element_size() if t.numel() else 0
