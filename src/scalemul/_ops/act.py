"""`act=`: checks it, and turns a product with dense activations into the one that will run."""

from dataclasses import replace
from typing import NamedTuple

from scalemul._errors import FormatError, NoKernelFoundError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import (
    NAMED_FORMATS,
    FormatLike,
    TensorFormat,
    as_format,
    check_even,
    spelled_out,
)
from scalemul._kernels.experts.layer import rows_share_a_scale
from scalemul._kernels.quantize.bound import activation_format
from scalemul._ops.act_auto import faster_format
from scalemul._ops.invariance import with_plain_rows
from scalemul._qtensor import PREPARED
from scalemul._qtensor.grid import with_fixed_sides
from scalemul._selection.expert_problems import MoeProblem
from scalemul._selection.plan import Plan, fresh_plan_for
from scalemul._selection.problem import Problem, whole_layout
from scalemul._selection.spec import PORTABLE, TUNED
from scalemul._targets.fp8_types import format_on

AUTO = "auto"
INVARIANT_AUTO_TOKENS = 4096  # "auto" decides for every batch-invariant call as for so many
_SCALED_NAMES = ", ".join(name for name, format in NAMED_FORMATS.items() if format.scale)
_WIDE_TYPES = ("bf16", "f16", "f32")  # as an Instruction names them


class ActChoice(NamedTuple):
    """What was `asked`, and the `format` that x is first quantized to, if any."""

    asked: Problem
    format: TensorFormat | None = None
    reason: str | None = None  # for what "auto" decided

    @property
    def problem(self) -> Problem:
        """What the kernel gets. The quantizer's codes are new and contiguous, however x lies."""
        if self.format is None:
            return with_plain_rows(self.asked)
        format, asked = activation_format(self.format), self.asked
        signature = format_signature(a=format, b=asked.signature["b"])
        problem = replace(asked, signature=signature, a=whole_layout(format, asked.m, asked.k))
        return replace(problem, act=self.format) if isinstance(problem, MoeProblem) else problem


def act_name(act: FormatLike | None) -> str | None:
    """`act`, checked, as a string that means the same."""
    if act is None or (isinstance(act, str) and act == AUTO):
        return act
    try:
        scale = as_format(act).scale
    except FormatError:
        scale = None
    if scale is None:
        raise FormatError(
            f"act is {act!r}; expected None, 'auto' or a format with scales, such as "
            + _SCALED_NAMES
        )
    if scale.element != "fp32" and scale.block[0] != 1:
        raise FormatError(f"act is {as_format(act)}; expected blocks that run along K")
    return act if isinstance(act, str) else spelled_out(with_fixed_sides(act))


def checked_act(act: FormatLike | None, is_quantized: bool, operand: str) -> str | None:
    """The same, for activations that may be quantized already, which "auto" leaves as they are."""
    name = act_name(act)
    if is_quantized and name is not None and name != AUTO:
        raise FormatError(
            f"act is {name!r} and {operand} is quantized already; expected None or 'auto'"
        )
    return name


def choose_act(problem: Problem, act: str | None, kernel: str | None) -> ActChoice:
    if act is None:
        return ActChoice(problem)
    if act != AUTO:
        format = format_on(act, problem.target)
        if problem.batch_invariant and rows_share_a_scale(format):
            raise FormatError(
                f"act is {format}, whose scales depend on several rows; expected, inside "
                "batch_invariant, scales that belong to one row, such as fp8_row or fp8_group"
            )
        check_even((problem.m, problem.k), format, "x")
        if isinstance(problem, MoeProblem):
            check_even((problem.k, problem.n), format, "the input of w_down")
        return ActChoice(problem, format)
    if problem.signature["a"].scale is not None:
        return ActChoice(problem, reason="they are quantized already")
    if problem.batch_invariant:
        many = replace(with_plain_rows(problem), m=INVARIANT_AUTO_TOKENS)
        return _automatic_choice(many, kernel)._replace(asked=problem)
    return _automatic_choice(problem, kernel)


def _automatic_choice(problem: Problem, kernel: str | None) -> ActChoice:
    if isinstance(faster := faster_format(problem), str):
        return ActChoice(problem, reason=faster)
    choice = ActChoice(problem, faster, f"at M = {problem.m} the 8-bit product repays quantizing")
    reason = _why_no_kernel_gains(problem, choice.problem, kernel)
    return ActChoice(problem, reason=reason) if reason else choice


def _why_no_kernel_gains(dense: Problem, quantized: Problem, kernel: str | None) -> str | None:
    if (plan := plan_or_none(quantized, kernel)) is None:
        return f"{kernel or 'every kernel'} would refuse {quantized.signature}"
    if any(getattr(dense, role).packing == PREPARED for role in plan.restored):
        return f"{plan.kernel} would first copy the weight out of its prepared layout"
    is_widened = plan.instruction is not None and plan.instruction.a in _WIDE_TYPES
    if plan.spec.priority < PORTABLE or is_widened:
        return f"{plan.kernel} would widen them again"
    rival = plan_or_none(dense, kernel) if plan.spec.priority < TUNED and not plan.tuned else None
    if rival is not None and rival.spec.priority >= TUNED:
        return f"they would go to {plan.kernel} in place of {rival.kernel}"
    return None


def plan_or_none(problem: Problem, kernel: str | None) -> Plan | None:
    try:
        return fresh_plan_for(problem, kernel)
    except NoKernelFoundError:
        return None
