"""Asking which kernel a call would get, from its operands or from their description."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._errors import FormatError
from scalemul._formats.tensor_format import FormatLike, TensorFormat
from scalemul._ops.act import ActChoice, checked_act, choose_act
from scalemul._ops.matmul_problem import (
    MATMUL,
    Operand,
    check_operands,
    check_types,
    destination_of,
    matrix_of,
    problem_of,
)
from scalemul._selection.explanation import Explanation, explain_plan
from scalemul._selection.overrides import check_kernel_type, requested_kernel
from scalemul._selection.plan import Plan, plan_for
from scalemul._selection.problem import (
    Problem,
    check_roles,
    checked_size,
    described_problem,
    fewest_tokens,
)
from scalemul._selection.support import Support, support_for
from scalemul._targets import TargetLike, as_target
from scalemul._targets.instruction import check_family

ROUND_SIZE = 4096  # what `supports` takes for a size that is not given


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
    layout: str | None = None,
    bias: Tensor | None = None,
    act: FormatLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    instruction: str | None = None,
    **roles: FormatLike | Operand,
) -> Plan:
    """The plan for a call, without compiling or running anything.

    Give each role a format, with `m`, `n`, `k` and perhaps a `layout`; or give the operands
    themselves as the op takes them (`a=x, b=w.T`, and any `bias` and `out`), so that their strides
    count too. With `act`, as `linear` takes it, the plan is for the product that then runs.
    """
    problem = problem_asked(
        op,
        target=target,
        m=m,
        n=n,
        k=k,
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
        call = {"n": ROUND_SIZE, "k": ROUND_SIZE, "kernel": kernel} | given
        many = problem_asked(op, **{"m": ROUND_SIZE} | call)
        problems = [many, problem_asked(op, **{"m": fewest_tokens(many.signature["a"])} | call)]
    return support_for(problems, requested_kernel(kernel))


def problem_asked(op: str, **call: Any) -> Problem:
    """What a kernel gets for `select_kernel`'s arguments."""
    return choice_asked(op, **call).problem


def choice_asked(
    op: str, *, act: FormatLike | None = None, kernel: str | None = None, **call: Any
) -> ActChoice:
    check_kernel_type(kernel)
    problem = _problem_given(op, **call)
    act = checked_act(act, problem.signature["a"].scale is not None, "a")
    return choose_act(problem, act, requested_kernel(kernel))


def _problem_given(
    op: str,
    *,
    target: TargetLike | None = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    layout: str | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    instruction: str | None = None,
    **roles: Any,
) -> Problem:
    check_roles(op, roles)
    check_family(instruction)
    a, b = roles["a"], roles["b"]
    if isinstance(a, Operand) and isinstance(b, Operand):
        if (m, n, k) != (None, None, None):
            raise FormatError("m, n or k is given beside the operands; expected one or the other")
        if layout is not None:
            raise FormatError("layout is given beside the operands; expected one or the other")
        return _problem_of_operands(a, b, bias, out, out_dtype, target, instruction)
    if isinstance(a, Operand) or isinstance(b, Operand):
        raise FormatError("a and b are an operand and a format; expected two of either")
    if bias is not None or out is not None:
        raise FormatError("bias or out is given beside formats; expected operands for a and b")
    return described_problem(
        op,
        as_target(target),
        a=a,
        b=b,
        m=m,
        n=n,
        k=k,
        layout="forward" if layout is None else layout,
        out_dtype=out_dtype,
        instruction=instruction,
    )


def _problem_of_operands(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    target: TargetLike | None,
    instruction: str | None,
) -> Problem:
    check_types(a, b, bias, out, MATMUL)
    out_dtype = check_operands(a, b.T, bias, out, out_dtype, MATMUL)
    m, k, n = map(checked_size, "mkn", (a.shape[:-1].numel(), *b.shape))
    resolved = as_target(a.device if target is None else target)
    destination = destination_of(out, m, n)
    return problem_of(matrix_of(a, m, k), b.T, bias, destination, out_dtype, resolved, instruction)
