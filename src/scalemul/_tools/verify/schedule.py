"""Which checks a kernel gets, and which it declines. Nothing here touches a device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import block_of
from scalemul._selection import registry
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import Problem, described_problem
from scalemul._selection.spec import KernelSpec
from scalemul._selection.traits import unmet_trait
from scalemul._targets import Target
from scalemul._tools.bench.case import describe
from scalemul._tools.verify.cases import Case, cases_for, resized
from scalemul._tools.verify.operands import problem_for
from scalemul._tools.verify.report import Outcome

FEW_BLOCK_SHAPES = 4
SAMPLED_BLOCKS = ((128, 128), (32, 64))
_DEVICE_TRAITS = ("backends", "features", "versions")


@dataclass(frozen=True)
class Check:
    """A case that a kernel has said it takes."""

    kernel: str
    case: Case
    problem: Problem

    def failed(self, error: Exception | str) -> Outcome:
        reason = error if isinstance(error, str) else describe(error)
        return Outcome(self.kernel, self.problem.signature, self.case, "failed", reason)


def why_not_on(spec: KernelSpec, target: Target) -> str | None:
    """What its traits say of the device, whatever the operands."""
    traits = {name: value for name, value in spec.traits.items() if name in _DEVICE_TRAITS}
    return unmet_trait(
        traits, described_problem(spec.op, target, a="fp32", b="fp32", m=1, n=1, k=1)
    )


def schedule(
    spec: KernelSpec,
    signatures: Sequence[FormatSignature],
    target: Target,
    instruction: str | None,
    exhaustive: bool,
) -> Iterator[Check | Outcome]:
    """For each signature and case, the check to run, or the outcome if that is already known."""
    thorough = set(signatures if exhaustive else _sample(signatures))
    for signature in signatures:
        if reason := _why_no_call_has(signature):
            yield Outcome(spec.name, signature, None, "skipped", reason)
            continue
        for case in cases_for(signature, signature in thorough, target.backend != "other"):
            yield _offer(spec, signature, case, target, instruction)


def _sample(signatures: Sequence[FormatSignature]) -> Iterator[FormatSignature]:
    """Those that get every case: for each pair of elements, its few block shapes or two of many."""
    by_elements = defaultdict(list)
    for signature in signatures:
        by_elements[signature["a"], signature["b"].element].append(signature)
    for group in by_elements.values():
        if len(group) > FEW_BLOCK_SHAPES:
            group.sort(key=lambda signature: block_of(signature["b"]) not in SAMPLED_BLOCKS)
            del group[len(SAMPLED_BLOCKS) :]
        yield from group


def _why_no_call_has(signature: FormatSignature) -> str | None:
    a, b = signature["a"], signature["b"]
    if a.scale is not None:
        return "no call can reach it, since `a` must be bf16, fp16 or fp32"
    if b.scale is None and b != a:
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
