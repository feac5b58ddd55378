"""The expert ops as torch.library ops, for torch.compile and autograd. Eager calls skip them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scalemul._ops import grouped_eager, moe_eager
from scalemul._ops.moe_problem import MoeOperands
from scalemul._ops.op_arguments import (
    SPREAD,
    Arguments,
    arguments_of,
    operand_of,
    rows_of,
    schema_of,
)
from scalemul._ops.operands import Operand
from scalemul._selection.overrides import requested_kernel

# Exported programs hold calls of these ops, so they only gain trailing defaults.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    f"_grouped_linear({schema_of('x', 'w')}Tensor offsets, Tensor? bias, str ragged, str? act, "
    "ScalarType out_dtype, str? kernel, str? instruction, bool is_gradient=False) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    f"_moe({schema_of('x', 'w_gate_up', 'w_down')}Tensor weights, Tensor ids, "
    "Tensor? gate_up_bias, Tensor? down_bias, str activation, float? alpha, float? limit, "
    "SymInt[]? local_experts, str? act, ScalarType out_dtype, str? kernel, str? instruction) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def grouped_linear(
    x: Operand, w: Operand, offsets: Tensor, bias: Tensor | None, options: grouped_eager.Options
) -> Tensor:
    """For a call that has been checked."""
    return torch.ops.scalemul._grouped_linear(
        *arguments_of(x), *arguments_of(w), offsets, bias, *options
    )


def moe(operands: MoeOperands, options: moe_eager.Options) -> Tensor:
    """For a call that has been checked."""
    x, w_gate_up, w_down, *routing_and_biases = operands
    spread = *arguments_of(x), *arguments_of(w_gate_up), *arguments_of(w_down)
    return torch.ops.scalemul._moe(*spread, *routing_and_biases, *options)


def _rejoined(arguments: tuple[Any, ...], count: int) -> list[Any]:
    """With the first `count` operands put together again."""
    starts = range(0, count * SPREAD, SPREAD)
    operands = [operand_of(*arguments[start : start + SPREAD]) for start in starts]
    return [*operands, *arguments[count * SPREAD :]]


def _run_grouped(*arguments: Any) -> Tensor:
    x, w, offsets, bias, ragged, act, out_dtype, kernel, instruction, *more = _rejoined(
        arguments, 2
    )
    # Read here, so that compiled code obeys an override. Like `kernel=`, it leaves gradients alone.
    is_gradient = any(more)  # a default is left off the end
    options = (
        ragged,
        act,
        out_dtype,
        kernel if is_gradient else requested_kernel(kernel),
        instruction,
    )
    return grouped_eager.multiply(x, w, offsets, bias, None, options)


def _fake_grouped(*arguments: Any) -> Tensor:
    x, w = Arguments(*arguments[:SPREAD]), Arguments(*arguments[SPREAD : 2 * SPREAD])
    offsets, _, ragged, _, out_dtype = arguments[2 * SPREAD :][:5]
    shape = [rows_of(t.data, t.blocks, t.kind) for t in (x, w)]
    return x.data.new_empty([*offsets.shape, *shape] if ragged == "k" else shape, dtype=out_dtype)


def _run_moe(*arguments: Any) -> Tensor:
    *operands, name, alpha, limit, local, act, dtype, kernel, instruction = _rejoined(arguments, 3)
    local = local and tuple(local)
    options = name, alpha, limit, local, act, dtype, requested_kernel(kernel), instruction
    return moe_eager.run(tuple(operands), None, options)


def _fake_moe(*arguments: Any) -> Tensor:
    down = Arguments(*arguments[2 * SPREAD : 3 * SPREAD])
    weights, *_, out_dtype = arguments[3 * SPREAD :][:10]
    hidden = rows_of(down.data, down.blocks, down.kind)
    return weights.new_empty((*weights.shape[:-1], hidden), dtype=out_dtype)


def register_backward(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(f"scalemul::{name}", backward, setup_context=save, lib=_library)


for _name, _run, _fake in (
    ("_grouped_linear", _run_grouped, _fake_grouped),
    ("_moe", _run_moe, _fake_moe),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"scalemul::{_name}", _fake, lib=_library)
