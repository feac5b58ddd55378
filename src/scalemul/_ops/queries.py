"""Asking which kernel a call would get, from its operands or from their description."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._errors import FormatError
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import FormatLike, TensorFormat
from scalemul._ops import query_attention, query_experts, query_matmul, query_merge, query_rope
from scalemul._ops.act import ActChoice, checked_act, choose_act
from scalemul._ops.invariance import in_scope
from scalemul._ops.operands import Operand
from scalemul._ops.query import Query
from scalemul._selection.explanation import Explanation, explain_plan
from scalemul._selection.overrides import check_kernel_type, requested_kernel
from scalemul._selection.plan import Plan, plan_for
from scalemul._selection.problem import OP_ROLES, Problem, check_op, check_roles, fewest_tokens
from scalemul._selection.support import Support, support_for
from scalemul._targets import Target, TargetLike, as_target
from scalemul._targets.instruction import check_family

ROUND_SIZE = 4096  # what `supports` takes for a size that is not given

# An op of OP_ROLES joins the three functions here, and the commands, by its entry.
QUERIES: dict[str, Query] = query_matmul.QUERIES | query_experts.QUERIES | query_attention.QUERIES
QUERIES |= query_merge.QUERIES | query_rope.QUERIES


@dataclass(frozen=True, repr=False)
class CallExplanation(Explanation):
    """With the format that `act` quantizes to, if any, and the reason if "auto" decided."""

    act: TensorFormat | None
    act_reason: str | None

    def __repr__(self) -> str:
        if self.act is None and self.act_reason is None:
            return super().__repr__()
        done = f"quantized to {self.act} first" if self.act else "left as they are"
        why = f": {self.act_reason}" if self.act_reason else ""
        return f"{super().__repr__()}\nThe activations are {done}{why}"


def select_kernel(
    op: str,
    *,
    target: TargetLike | None = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    experts: int | None = None,
    top_k: int | None = None,
    activation: str | None = None,
    layout: str | None = None,
    bias: Tensor | None = None,
    act: FormatLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    instruction: str | None = None,
    **roles: Any,
) -> Plan:
    """The plan for a call, without compiling or running anything.

    Give each role a format, with `m`, `n`, `k` and perhaps a `layout`; or give the operands
    themselves as the op takes them (`a=x, b=w.T`, and any `bias` and `out`), so that their strides
    count too. With `act`, as `linear` takes it, the plan is for the product that then runs.

    The expert ops also take `experts`, `top_k` and `activation`, and their other arguments by name.
    For "moe", `m` is the tokens, `k` the hidden size and `n` the intermediate one, and as operands
    `b` is `w_gate_up` and `down` is `w_down`. For "route", `a` is the logits.
    """
    problem = problem_asked(
        op,
        target=target,
        m=m,
        n=n,
        k=k,
        experts=experts,
        top_k=top_k,
        activation=activation,
        layout=layout,
        bias=bias,
        act=act,
        kernel=kernel,
        out_dtype=out_dtype,
        out=out,
        instruction=instruction,
        **roles,
    )
    return plan_for(problem, requested_kernel(kernel))


def explain(op: str, *, kernel: str | None = None, **call: Any) -> CallExplanation:
    """What `select_kernel` chooses for the same arguments, and why each other kernel lost."""
    choice = choice_asked(op, kernel=kernel, **call)
    kernel = requested_kernel(kernel)
    explanation = explain_plan(plan_for(choice.problem, kernel), forced=kernel is not None)
    return CallExplanation(**vars(explanation), act=choice.format, act_reason=choice.reason)


def supports(op: str, *, kernel: str | None = None, **call: Any) -> Support:
    """Whether a kernel takes a call that is described as for `select_kernel`.

    With formats the sizes may be left out, which asks about a round weight and any M.
    """
    if any(isinstance(value, Operand) for value in call.values()):
        problems = [problem_asked(op, kernel=kernel, **call)]
    else:
        given = {name: value for name, value in call.items() if value is not None}
        call = usual_sizes(op) | {"kernel": kernel} | given
        many = problem_asked(op, **{"m": ROUND_SIZE} | call)
        problems = [many, problem_asked(op, **{"m": _fewest_tokens(op, many.signature)} | call)]
    return support_for(problems, requested_kernel(kernel))


def problem_asked(op: str, **call: Any) -> Problem:
    """What a kernel gets for `select_kernel`'s arguments."""
    return choice_asked(op, **call).problem


def choice_asked(
    op: str, *, target: TargetLike | None = None, kernel: str | None = None, **call: Any
) -> ActChoice:
    check_kernel_type(kernel)
    roles, options = _roles_and_options(op, call)
    check_family(options.get("instruction"))
    act = options.pop("act", None)
    problem = in_scope(_problem_given(QUERIES[op], target, roles, options))
    if act is not None:
        act = checked_act(act, problem.signature["a"].scale is not None, "a")
    return choose_act(problem, act, requested_kernel(kernel))


def usual_sizes(op: str, n: int = ROUND_SIZE, k: int = ROUND_SIZE) -> dict[str, Any]:
    """Those of the two that the op has."""
    check_op(op)
    return {name: size for name, size in (("n", n), ("k", k)) if QUERIES[op].takes(name)}


def sample_problem(
    op: str, target: Target, signature: FormatSignature, layout: str | None, m: int, **sizes: int
) -> Problem:
    """One that stands for the signature's calls with about `m` tokens."""
    call = usual_sizes(op, **sizes) | dict(signature.roles)
    m = max(m, _fewest_tokens(op, signature))
    return problem_asked(op, target=target, layout=layout, m=m, **call)


def _fewest_tokens(op: str, signature: FormatSignature) -> int:
    return fewest_tokens(signature[OP_ROLES[op][0]])


def _roles_and_options(op: str, call: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Any argument that is no op's option counts as a role."""
    check_op(op)
    roles, options = {}, {}
    for name, value in call.items():
        if name in OP_ROLES[op]:
            roles[name] = value
        elif value is None:
            continue
        elif QUERIES[op].takes(name):
            options[name] = value
        elif ops := [
            other
            for other, query in QUERIES.items()
            if query.takes(name) and name not in OP_ROLES[other]
        ]:
            raise FormatError(f"{name} is given for {op}; expected it only for {_either(ops)}")
        else:
            roles[name] = value
    check_roles(op, roles)
    return dict(sorted(roles.items())), options


def _problem_given(
    query: Query, target: TargetLike | None, roles: dict[str, Any], options: dict[str, Any]
) -> Problem:
    operands = [value for value in roles.values() if isinstance(value, Operand)]
    names = " and ".join(roles)
    if not operands:
        if misplaced := [name for name in options if name not in query.with_formats]:
            raise FormatError(
                f"{_either(misplaced)} is given beside formats; expected operands for {names}"
            )
        usual = {"layout": query.layouts[0]} if query.layouts else {}
        return query.described(as_target(target), **roles, **usual | options)
    if len(operands) < len(roles):
        raise FormatError(f"{names} are an operand and a format; expected two of either")
    if misplaced := [name for name in options if name not in query.with_operands]:
        raise FormatError(
            f"{_either(misplaced)} is given beside the operands; expected one or the other"
        )
    where = as_target(operands[0].device if target is None else target)
    return query.of_operands(where, **roles, **options)


def _either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
