"""Checks the operands of an expert layer and describes them as a MoeProblem."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import TensorFormat, check_even
from scalemul._ops.checks import (
    check_dense_dtypes,
    check_devices,
    check_operand_type,
    check_same_dtype,
    is_finite_in_fp32,
    is_past_int32,
    result_dtype,
)
from scalemul._ops.operands import Operand, format_of, layout_of, matrix_of
from scalemul._qtensor import QTensor, check_tensor
from scalemul._qtensor.grid import with_fixed_sides
from scalemul._selection.described_experts import MAX_ROWS, inner_format
from scalemul._selection.expert_problems import (
    MOE,
    Activation,
    MoeProblem,
    check_activation_name,
)
from scalemul._selection.problem import Layout
from scalemul._targets import Target


class MoeOperands(NamedTuple):
    """In the order in which a launch takes them."""

    x: Operand
    w_gate_up: Operand
    w_down: Operand
    weights: Tensor
    ids: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def check_moe_types(operands: MoeOperands, out: object) -> None:
    x, w_gate_up, w_down, weights, ids, gate_up_bias, down_bias = operands
    for name, operand in (("x", x), ("w_gate_up", w_gate_up), ("w_down", w_down)):
        check_operand_type(operand, name)
    check_tensor(weights, "weights")
    check_tensor(ids, "ids")
    for name, optional in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias), ("out", out)):
        if optional is not None:
            check_tensor(optional, name)


def check_moe(
    operands: MoeOperands, out: Tensor | None, out_dtype: torch.dtype | None
) -> torch.dtype:
    """Checks all but the values of `ids`, and returns the dtype of the result."""
    check_moe_types(operands, out)
    x, w_gate_up, w_down, weights, ids, gate_up_bias, down_bias = operands
    _check_shapes(operands)
    check_routing(x, weights, ids)
    floats = {"w_gate_up": w_gate_up, "w_down": w_down, "weights": weights}
    optional: dict[str, Any] = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "out": out}
    check_dense_dtypes({"x": x, **floats, **optional})
    check_devices(x, "x", {**floats, "ids": ids, **optional})
    check_same_dtype(x, w_gate_up, "x", "w_gate_up")
    first, second = _fixed_format(w_gate_up, "w_gate_up"), _fixed_format(w_down, "w_down")
    if first != second:
        raise FormatError(f"w_down is {second}; expected {first}, as w_gate_up is")
    if isinstance(x, QTensor):
        check_even(w_down.shape, inner_format(x.format), "the input of w_down")
    return result_dtype(x, w_gate_up, out, out_dtype, tuple(x.shape))


def _fixed_format(w: Operand, name: str) -> TensorFormat:
    return with_fixed_sides(w.format) if isinstance(w, QTensor) else format_of(w, name)


def _check_shapes(operands: MoeOperands) -> None:
    x, w_gate_up, w_down, _, _, gate_up_bias, down_bias = operands
    check_stacks(w_gate_up, w_down, gate_up_bias, down_bias)
    hidden = w_gate_up.shape[2]
    if not x.shape or x.shape[-1] != hidden:
        raise FormatError(
            f"x has shape {list(x.shape)}; expected [..., {hidden}], since w_gate_up has "
            f"H = {hidden}"
        )


def check_stacks(
    w_gate_up: Operand, w_down: Operand, gate_up_bias: Tensor | None, down_bias: Tensor | None
) -> None:
    if len(w_gate_up.shape) != 3 or w_gate_up.shape[1] % 2:
        raise FormatError(
            f"w_gate_up has shape {list(w_gate_up.shape)}; expected [E, 2 * I, H], with each "
            "expert's gate rows and then its up rows"
        )
    experts, rows, hidden = w_gate_up.shape
    for name, operand, shape in (
        ("w_down", w_down, (experts, hidden, rows // 2)),
        ("gate_up_bias", gate_up_bias, (experts, rows)),
        ("down_bias", down_bias, (experts, hidden)),
    ):
        if operand is not None and operand.shape != shape:
            raise FormatError(
                f"{name} has shape {list(operand.shape)}; expected {list(shape)}, since w_gate_up "
                f"has shape {list(w_gate_up.shape)}"
            )


def check_routing(x: Operand, weights: Tensor, ids: Tensor) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise FormatError(f"ids has dtype {ids.dtype}; expected torch.int32 or torch.int64")
    if not ids.ndim or ids.shape[:-1] != x.shape[:-1]:
        expected = ", ".join([*map(str, x.shape[:-1]), "top_k"])
        raise FormatError(
            f"ids has shape {list(ids.shape)}; expected [{expected}], since x has shape "
            f"{list(x.shape)}"
        )
    if weights.shape != ids.shape:
        raise FormatError(
            f"weights has shape {list(weights.shape)}; expected {list(ids.shape)}, as ids has"
        )
    if is_past_int32(ids.numel()):
        raise FormatError(f"ids has shape {list(ids.shape)}; expected at most {MAX_ROWS} entries")


def check_id_values(ids: Tensor, experts: int) -> None:
    """It reads them, so it is for the CPU."""
    if len(strays := ids[(ids < 0) | (ids >= experts)]):
        raise FormatError(
            f"ids holds {int(strays[0])}; expected ids in range({experts}), the experts of "
            "w_gate_up. To pass over other ids, give local_experts"
        )


def check_activation(name: object, alpha: Any, limit: Any) -> None:
    check_activation_name(name)
    for option, value in (("alpha", alpha), ("limit", limit)):
        if value is None:
            continue
        if name != "clamped_swiglu":
            raise FormatError(
                f"{option} is {value!r}; expected None for {name}, since only clamped_swiglu has it"
            )
        if not (is_finite_in_fp32(value) and value > 0):
            raise FormatError(
                f"{option} is {value!r}; expected a positive number that is finite in FP32"
            )


def checked_activation(name: str, alpha: float | None, limit: float | None) -> Activation:
    check_activation(name, alpha, limit)
    return Activation(
        name,
        Activation.alpha if alpha is None else float(alpha),
        Activation.limit if limit is None else float(limit),
    )


def checked_local_experts(given: object, experts: int) -> tuple[int, int] | None:
    """As (start, stop)."""
    if given is None:
        return None
    ends = (given.start, given.stop) if isinstance(given, range) and given.step == 1 else given
    if not (isinstance(ends, tuple) and len(ends) == 2 and all(map(_is_int, ends))):
        raise FormatError(
            f"local_experts is {given!r}; expected range(start, stop), (start, stop) or None"
        )
    start, stop = ends
    if start < 0 or stop - start != experts or stop > MAX_ROWS:
        raise FormatError(
            f"local_experts is {given!r}; expected {experts} ids in a row, one for each expert of "
            f"w_gate_up, between 0 and {MAX_ROWS}"
        )
    return start, stop


def _is_int(value: object) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def moe_problem_of(
    operands: MoeOperands,
    out: Tensor | None,
    out_dtype: torch.dtype,
    target: Target,
    instruction: str | None = None,
    activation: Activation | None = None,
    first_expert: int = 0,
) -> MoeProblem:
    """For checked operands. `out` is a matrix, or None if the result will be new and contiguous."""
    x, w_gate_up, w_down, weights, ids, gate_up_bias, down_bias = operands
    (experts, k, n), m = w_down.shape, x.shape[:-1].numel()
    matrix = matrix_of(x, m, k)
    return MoeProblem(
        op=MOE,
        signature=format_signature(a=format_of(matrix, "x"), b=format_of(w_gate_up, "w_gate_up")),
        target=target,
        m=m,
        n=n,
        k=k,
        a=layout_of(matrix),
        b=layout_of(w_gate_up),
        out=Layout((k, 1)) if out is None else layout_of(out),
        out_dtype=out_dtype,
        bias_dtype=None if gate_up_bias is None else gate_up_bias.dtype,
        instruction=instruction,
        groups=experts,
        top_k=ids.shape[-1],
        down=layout_of(w_down),
        inner_dtype=x.dtype if isinstance(x, Tensor) else out_dtype,
        activation=activation or Activation(),
        act=None if isinstance(x, Tensor) else inner_format(x.format),
        down_bias_dtype=None if down_bias is None else down_bias.dtype,
        first_expert=first_expert,
        ids_dtype=ids.dtype,
        weights_dtype=weights.dtype,
    )
