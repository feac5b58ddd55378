"""Gates: whether a target can run an op on some formats, and whether its hardware has them."""

from collections.abc import Sequence
from dataclasses import dataclass

from scalemul._errors import NoKernelFoundError
from scalemul._formats.tensor_format import is_microscaled
from scalemul._selection import registry
from scalemul._selection.plan import Plan, candidates_for, plan_for
from scalemul._selection.problem import Problem
from scalemul._selection.spec import band_of
from scalemul._targets.instruction import has_block_scaling


@dataclass(frozen=True, repr=False)
class Support:
    """True if a `kernel` takes the call. If none does, the `reason` says why.

    `native` says that the hardware has every operand's number type, and for MX and NVFP4 that a
    block-scaled instruction multiplies them. Other types are emulated, with the same accuracy.
    """

    kernel: str | None = None
    native: bool = False
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.kernel is not None

    def __repr__(self) -> str:
        how = "native" if self.native else "emulated"
        return f"yes, {how}, by {self.kernel}" if self else f"no: {self.reason}"


def support_for(problems: Sequence[Problem], kernel: str | None) -> Support:
    """For the first of `problems` that a kernel takes."""
    try:
        candidates_for(problems[0].op, kernel)
    except NoKernelFoundError as refusal:
        if kernel not in registry.kernel_names():
            raise  # a wrong name is an error, not a no
        return Support(reason=str(refusal))
    for problem in problems:
        try:
            plan = plan_for(problem, kernel)
        except NoKernelFoundError as refusal:
            rejected = refusal.rejected
        else:
            return Support(plan.kernel, _is_native(plan))
    return Support(reason=_one_reason(rejected))


def _is_native(plan: Plan) -> bool:
    """The reference widens every operand, whatever the hardware has.

    Byte scales are native only in an instruction that applies them, which needs them on both sides.
    """
    formats, target = [format for _, format in plan.problem.signature.roles], plan.problem.target
    if band_of(plan.spec) == "reference":
        return False
    if not any(map(is_microscaled, formats)):
        return {format.element for format in formats} <= target.features
    if plan.instruction is not None:
        return plan.instruction.scale is not None
    a, b = (format.scale for format in formats)  # a library does not name its instruction
    return a is not None and a == b and has_block_scaling(target, a.element)


def _one_reason(rejected: dict[str, str]) -> str:
    """Kernels that share a reason are named together."""
    kernels: dict[str, list[str]] = {}
    for name, reason in rejected.items():
        kernels.setdefault(reason, []).append(name)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in kernels.items())
