"""The arguments of queries about `grouped_linear`, `moe` and `route`."""

import functools
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import FormatLike
from scalemul._ops import route_problem
from scalemul._ops.grouped_problem import check_grouped, grouped_problem_of
from scalemul._ops.moe_problem import (
    MoeOperands,
    check_moe,
    checked_activation,
    checked_local_experts,
    moe_problem_of,
)
from scalemul._ops.operands import Operand, destination_of
from scalemul._ops.query import Query
from scalemul._selection.described_experts import described_grouped, described_moe
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, MOE, MoeProblem
from scalemul._selection.problem import Problem, checked_size
from scalemul._selection.route_problem import ROUTE
from scalemul._targets import Target

EXPERTS, TOP_K = 8, 2  # where neither the caller nor an operand gives them


def _described_grouped(
    op: str,
    target: Target,
    *,
    a: FormatLike,
    b: FormatLike,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    experts: int = EXPERTS,
    layout: str,
    out_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> Problem:
    call: dict[str, Any] = {"layout": layout, "out_dtype": out_dtype, "instruction": instruction}
    return described_grouped(op, target, a=a, b=b, m=m, n=n, k=k, groups=experts, **call)


def _grouped_of_operands(
    ragged: str,
    target: Target,
    *,
    a: Operand,
    b: Operand,
    offsets: Tensor | None = None,
    experts: int | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> Problem:
    if offsets is None:
        usual = b.shape[0] if len(b.shape) == 3 else EXPERTS
        count = checked_size("experts", usual if experts is None else experts)
        offsets = _stand_in(a, (count,), torch.int32)
    elif experts is not None:
        raise FormatError("experts is given beside offsets; expected one or the other")
    out_dtype = check_grouped(a, b, offsets, bias, out, out_dtype, ragged)
    _check_sizes(m=a.shape[0], n=b.shape[-2], k=a.shape[1], experts=len(offsets))
    return grouped_problem_of(a, b, offsets, bias, out, out_dtype, target, instruction)


def _described_moe(
    target: Target,
    *,
    a: FormatLike,
    b: FormatLike,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    experts: int = EXPERTS,
    top_k: int = TOP_K,
    activation: str = "swiglu",
    layout: str,
    out_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> Problem:
    layer: dict[str, Any] = {"groups": experts, "top_k": top_k, "activation": activation}
    call: dict[str, Any] = {"layout": layout, "out_dtype": out_dtype, "instruction": instruction}
    return described_moe(target, a=a, b=b, m=m, n=n, k=k, **layer, **call)


def _moe_of_operands(
    target: Target,
    *,
    a: Operand,
    b: Operand,
    down: Operand | None = None,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    top_k: int | None = None,
    activation: str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    local_experts: range | tuple[int, int] | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> Problem:
    if down is None:
        raise FormatError("down is missing; expected w_down beside the operands a and b")
    if ids is None:
        count = checked_size("top_k", TOP_K if top_k is None else top_k)
        ids = _stand_in(a, (*a.shape[:-1], count), torch.int32)
    elif top_k is not None:
        raise FormatError("top_k is given beside ids; expected one or the other")
    if weights is None:
        weights = _stand_in(a, getattr(ids, "shape", ()), torch.float32)
    operands = MoeOperands(a, b, down, weights, ids, gate_up_bias, down_bias)
    out_dtype = check_moe(operands, out, out_dtype)
    (experts, k, n), m = down.shape, a.shape[:-1].numel()
    _check_sizes(m=m, n=n, k=k, experts=experts, top_k=ids.shape[-1])
    first_expert, _ = checked_local_experts(local_experts, experts) or (0, experts)
    return moe_problem_of(
        operands,
        destination_of(out, m, k),
        out_dtype,
        target,
        instruction,
        checked_activation(activation, alpha, limit),
        first_expert,
    )


def _moe_details(problem: MoeProblem) -> dict[str, Any]:
    activation = problem.activation.name
    return {"experts": problem.groups, "top_k": problem.top_k, "activation": activation}


def _described_route(
    target: Target,
    *,
    a: FormatLike,
    m: int | None = None,
    experts: int = EXPERTS,
    top_k: int = TOP_K,
    scoring: str = "softmax",
    renormalize: bool = False,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> Problem:
    rule = route_problem.Rule(top_k, scoring, renormalize, groups, top_groups, scale)
    return route_problem.described(target, a=a, m=m, experts=experts, **rule._asdict())


def _route_of_operands(
    target: Target,
    *,
    a: Tensor,
    top_k: int = TOP_K,
    scoring: str = "softmax",
    renormalize: bool = False,
    groups: int | None = None,
    top_groups: int | None = None,
    correction_bias: Tensor | None = None,
    scale: float = 1.0,
) -> Problem:
    rule = route_problem.Rule(top_k, scoring, renormalize, groups, top_groups, scale)
    route_problem.check_operands(a, correction_bias, rule)
    m = checked_size("m", a.shape[:-1].numel())
    return route_problem.problem_of(a.reshape(m, -1), correction_bias, rule, target)


def _stand_in(beside: Operand, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For routing that is left out. Only its shape and dtype count, so it has one element."""
    return torch.empty((), dtype=dtype, device=beside.device).expand(shape)


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        checked_size(name, size)


def _grouped(op: str, ragged: str, layouts: tuple[str, ...]) -> Query:
    return Query(
        functools.partial(_described_grouped, op),
        functools.partial(_grouped_of_operands, ragged),
        layouts,
        details=lambda problem: {"experts": problem.groups},
    )


QUERIES = {
    GROUPED: _grouped(GROUPED, "rows", ("forward", "input_gradient")),
    GROUPED_K: _grouped(GROUPED_K, "k", ("weight_gradient", "forward")),
    MOE: Query(_described_moe, _moe_of_operands, ("forward",), details=_moe_details),
    ROUTE: Query(
        _described_route,
        _route_of_operands,
        takes_act=False,
        details=lambda problem: {"experts": problem.n, "top_k": problem.k},
    ),
}
