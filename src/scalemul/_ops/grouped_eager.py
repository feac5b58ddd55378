"""The eager grouped product: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.experts import reference
from scalemul._kernels.experts.layer import rows_share_a_scale
from scalemul._ops import eager
from scalemul._ops.act import checked_act
from scalemul._ops.call_cache import cache_call, call_cache
from scalemul._ops.checks import check_choice
from scalemul._ops.dispatch import key_of
from scalemul._ops.grouped_problem import (
    check_grouped,
    check_offset_values,
    grouped_op,
    grouped_problem_of,
    grouped_shape,
)
from scalemul._ops.invariance import is_invariant, plain_destination
from scalemul._ops.operands import Operand
from scalemul._ops.quantize import quantize_activations
from scalemul._qtensor import QTensor
from scalemul._selection.expert_problems import GROUPED
from scalemul._selection.problem import Problem
from scalemul._selection.spec import Launch
from scalemul._targets import as_target


class Options(NamedTuple):
    """As the caller gave them. An eager call passes a bare tuple, which is quicker to make."""

    ragged: str
    act: Any
    out_dtype: torch.dtype | None
    kernel: str | None
    instruction: str | None


_calls: dict[Hashable, eager.Call] = call_cache()


def multiply(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: tuple[Any, ...],
) -> Tensor:
    try:
        x_key, like = (x._key, offsets) if isinstance(x, QTensor) else (key_of(x), x)
        key = (
            x_key,
            w._key if isinstance(w, QTensor) else key_of(w),
            key_of(offsets),
            None if bias is None else key_of(bias),
            None if out is None else key_of(out),
            options,
            is_invariant(),
        )
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):  # no strides, or an option with no hash
        checked(x, w, offsets, bias, out, Options(*options))
        raise
    if call is None:
        call = cache_call(_calls, key, _prepare(x, w, offsets, bias, out, Options(*options)))
    return eager.run(call, (x, w, offsets, bias), like, out)


def checked(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> Options:
    """Checks a call, and gives its options with `act` as a name and the result's dtype."""
    ragged, act, out_dtype, kernel, instruction = options
    out_dtype = check_grouped(x, w, offsets, bias, out, out_dtype, ragged)
    check_choice(kernel, instruction)
    act = checked_act(act, isinstance(x, QTensor), "x")
    return Options(ragged, act, out_dtype, kernel, instruction)


def _prepare(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> eager.Call:
    ragged, act, dtype, kernel, instruction = checked(x, w, offsets, bias, out, options)
    assert dtype is not None
    op, shape, device = grouped_op(ragged), grouped_shape(x, w, offsets), x.device
    eager.check_launchable(op, kernel, {"x": x, "w": w}, out)
    out = plain_destination(out)
    launch: Launch
    label = eager.EMPTY_LABEL
    if 0 in shape or device.type == "meta":
        launch = eager.do_nothing
    elif x.shape[1] and len(offsets):
        asked = grouped_problem_of(x, w, offsets, bias, out, dtype, as_target(device), instruction)
        problem, launch = eager.build_with_act(asked, act, kernel, device, _quantizing_what_is_used)
        label = eager.label_of(problem, kernel)
    else:
        launch = _write_zeros if bias is None else reference.multiply_rows
    if not offsets.is_contiguous() or offsets.is_cpu:
        size, axis = (x.shape[0], "rows") if op == GROUPED else (x.shape[1], "columns")
        launch = _with_sound_offsets(launch, size, axis)
    return eager.Call(launch, label, shape, dtype, eager.extents_of(out, (x, w, offsets, bias)))


def _quantizing_what_is_used(
    product: Launch, asked: Problem, format: TensorFormat, device: torch.device
) -> Launch:
    """What lies past the last offset may hold anything, and must not sway a scale."""
    if asked.op == GROUPED and not rows_share_a_scale(format):
        return eager.quantizing_x(product, asked, format, device)
    size, shape = (asked.m, (-1, 1)) if asked.op == GROUPED else (asked.k, (1, -1))

    def launch(x: Tensor, w: Operand, offsets: Tensor, bias: Tensor | None, out: Tensor) -> None:
        is_used = torch.arange(size, dtype=torch.int32, device=device) < offsets.amax()
        used = x.where(is_used.view(*shape), 0)
        product(quantize_activations(used, format), w, offsets, bias, out)

    return launch


def _with_sound_offsets(product: Launch, size: int, axis: str) -> Launch:
    def launch(x: Operand, w: Operand, offsets: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if offsets.is_cpu:
            check_offset_values(offsets, size, axis)
        product(x, w, offsets.contiguous(), bias, out)

    return launch


def _write_zeros(x: Operand, w: Operand, offsets: Tensor, bias: None, out: Tensor) -> None:
    out.zero_()
