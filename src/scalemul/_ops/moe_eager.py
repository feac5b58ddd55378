"""The eager expert layer: build one key, look up its call, allocate and launch."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._kernels.experts import reference
from scalemul._ops import eager
from scalemul._ops.act import checked_act
from scalemul._ops.call_cache import cache_call, call_cache
from scalemul._ops.checks import check_choice
from scalemul._ops.dispatch import key_of
from scalemul._ops.invariance import is_invariant
from scalemul._ops.moe_problem import (
    MoeOperands,
    check_activation,
    check_id_values,
    check_moe,
    checked_activation,
    checked_local_experts,
    moe_problem_of,
)
from scalemul._ops.operands import Operand, destination_of, matrix_of
from scalemul._qtensor import QTensor
from scalemul._selection.expert_problems import MOE
from scalemul._selection.spec import Launch
from scalemul._targets import as_target


class Options(NamedTuple):
    """As the caller gave them. An eager call passes a bare tuple, which is quicker to make."""

    activation: str
    alpha: float | None
    limit: float | None
    local_experts: Any
    act: Any
    out_dtype: torch.dtype | None
    kernel: str | None
    instruction: str | None


_calls: dict[Hashable, eager.Call] = call_cache()


def run(operands: tuple[Any, ...], out: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    """`operands` are those of MoeOperands."""
    x, w_gate_up, w_down, weights, ids, gate_up_bias, down_bias = operands
    try:
        x_key, like = (x._key, ids) if isinstance(x, QTensor) else (key_of(x), x)
        key = (
            x_key,
            w_gate_up._key if isinstance(w_gate_up, QTensor) else key_of(w_gate_up),
            w_down._key if isinstance(w_down, QTensor) else key_of(w_down),
            key_of(weights),
            key_of(ids),
            None if gate_up_bias is None else key_of(gate_up_bias),
            None if down_bias is None else key_of(down_bias),
            None if out is None else key_of(out),
            options,
            is_invariant(),
        )
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):  # no strides, or an option with no hash
        checked(MoeOperands(*operands), out, Options(*options))
        raise
    if call is None:
        call = cache_call(_calls, key, _prepare(MoeOperands(*operands), out, Options(*options)))
    return eager.run(call, operands, like, out)


def checked(operands: MoeOperands, out: Tensor | None, options: Options) -> Options:
    """Checks a call, and gives its options with `act` as a name and the result's dtype."""
    activation, alpha, limit, local_experts, act, out_dtype, kernel, instruction = options
    out_dtype = check_moe(operands, out, out_dtype)
    check_activation(activation, alpha, limit)
    local_experts = checked_local_experts(local_experts, operands.w_down.shape[0])
    check_choice(kernel, instruction)
    act = checked_act(act, isinstance(operands.x, QTensor), "x")
    return Options(activation, alpha, limit, local_experts, act, out_dtype, kernel, instruction)


def _prepare(operands: MoeOperands, out: Tensor | None, options: Options) -> eager.Call:
    name, alpha, limit, local, act, dtype, kernel, instruction = checked(operands, out, options)
    assert dtype is not None
    x, w_gate_up, w_down, _, ids = operands[:5]
    eager.check_launchable(MOE, kernel, {"x": x, "w_gate_up": w_gate_up, "w_down": w_down}, out)
    (experts, hidden, inner), m, top_k = w_down.shape, x.shape[:-1].numel(), ids.shape[-1]
    destination, device = destination_of(out, m, hidden), x.device
    first_expert = 0 if local is None else local[0]
    launch: Launch
    label = eager.EMPTY_LABEL
    if not (m and hidden) or device.type == "meta":
        launch = eager.do_nothing
    elif experts and top_k and inner:
        activation, target = checked_activation(name, alpha, limit), as_target(device)
        asked = moe_problem_of(
            operands, destination, dtype, target, instruction, activation, first_expert
        )
        problem, launch = eager.build_with_act(asked, act, kernel, device)
        label = eager.label_of(problem, kernel)
    else:
        launch = _summing_biases(first_expert, x.dtype if isinstance(x, Tensor) else dtype)
    if len(x.shape) != 2:
        launch = _on_matrices(launch, m, hidden, top_k)
    if ids.is_cpu and local is None:
        launch = _checking_ids(launch, experts)
    return eager.Call(launch, label, x.shape, dtype, eager.extents_of(destination, operands))


def _summing_biases(first_expert: int, inner_dtype: torch.dtype) -> Launch:
    """The layer when there is nothing to multiply."""

    def launch(*arguments: Any) -> None:
        weights, ids, _, down_bias, out = arguments[3:]
        if down_bias is None or not len(down_bias):
            out.zero_()
        else:
            rows = reference.local_ids(ids, first_expert, len(down_bias))
            reference.combine(down_bias.to(inner_dtype), rows, weights, out)

    return launch


def _on_matrices(layer: Launch, m: int, hidden: int, top_k: int) -> Launch:
    def launch(
        x: Operand,
        w_gate_up: Operand,
        w_down: Operand,
        weights: Tensor,
        ids: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        out: Tensor,
    ) -> None:
        x, out = matrix_of(x, m, hidden), out.view(m, hidden)
        weights, ids = weights.reshape(m, top_k), ids.reshape(m, top_k)
        layer(x, w_gate_up, w_down, weights, ids, gate_up_bias, down_bias, out)

    return launch


def _checking_ids(layer: Launch, experts: int) -> Launch:
    def launch(*arguments: Any) -> None:
        check_id_values(MoeOperands(*arguments[:-1]).ids, experts)
        layer(*arguments)

    return launch
