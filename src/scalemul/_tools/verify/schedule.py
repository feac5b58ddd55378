"""Which checks a kernel gets, and which it declines. Nothing here touches a device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from scalemul._formats.signature import FormatSignature
from scalemul._selection import registry
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import Problem
from scalemul._selection.spec import KernelSpec
from scalemul._targets import Target
from scalemul._tools.bench.case import describe
from scalemul._tools.verify.cases import Case, Depth, cases_for, resized
from scalemul._tools.verify.operands import problem_for
from scalemul._tools.verify.report import Outcome


@dataclass(frozen=True)
class Check:
    """A case that a kernel has said it takes."""

    kernel: str
    case: Case
    problem: Problem

    def failed(self, error: Exception | str) -> Outcome:
        reason = error if isinstance(error, str) else describe(error)
        return Outcome(self.kernel, self.problem.signature, self.case, "failed", reason)


def schedule(
    spec: KernelSpec,
    depths: Mapping[FormatSignature, Depth],
    target: Target,
    instruction: str | None,
) -> Iterator[Check | Outcome]:
    """For each signature and case, the check to run, or the outcome if that is already known."""
    for signature, depth in depths.items():
        if reason := _why_no_call_has(signature):
            yield Outcome(spec.name, signature, None, "skipped", reason)
            continue
        for case in cases_for(signature, depth, target.backend != "other", spec._reads_tiles):
            yield _offer(spec, signature, case, target, instruction)


def _why_no_call_has(signature: FormatSignature) -> str | None:
    a, b = signature["a"], signature["b"]
    if a.scale is None and b.scale is None and b != a:
        return "no call can reach it, since a dense `b` must have the dtype of `a`"
    return None


def _offer(
    spec: KernelSpec,
    signature: FormatSignature,
    case: Case,
    target: Target,
    instruction: str | None,
) -> Check | Outcome:
    """The case at the first size that the kernel takes."""
    reasons = []
    for sized in resized(case):
        check = Check(spec.name, sized, problem_for(signature, sized, target, instruction))
        try:
            verdict = consider(spec, check.problem)
        except Exception as error:
            return check.failed(error)
        if isinstance(verdict, Plan):
            return check
        if failure := registry.load_failure(spec, target):
            return check.failed(f"could not load: {failure}")
        reasons.append(str(verdict))
    # A reason that resizing would mend is not why the case is skipped.
    return Outcome(spec.name, signature, case, "skipped", max(reasons, key=reasons.count))
