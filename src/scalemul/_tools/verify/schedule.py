"""Which checks a kernel gets, and which it declines. Nothing here touches a device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from scalemul._formats.signature import FormatSignature
from scalemul._qtensor import PREPARED, SWIZZLED
from scalemul._selection import registry
from scalemul._selection.expert_problems import GROUPED_K
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import Problem
from scalemul._selection.spec import KernelSpec, band_of
from scalemul._targets import Target
from scalemul._tools.verify.cases import Case, Depth, packed_roles
from scalemul._tools.verify.faults import reason_for
from scalemul._tools.verify.report import Outcome
from scalemul._tools.verify.suites import DESCRIBED, SUITES, cases_for


@dataclass(frozen=True)
class Check:
    """A case that a kernel has said it takes."""

    spec: KernelSpec
    case: Case
    problem: Problem

    def failed(self, error: Exception | str) -> Outcome:
        reason = error if isinstance(error, str) else reason_for(error)
        return Outcome(self.spec, self.problem.signature, self.case, "failed", reason)


def schedule(
    spec: KernelSpec,
    depths: Mapping[FormatSignature, Depth],
    target: Target,
    instruction: str | None,
) -> Iterator[Check | Outcome]:
    """For each signature and case, the check to run, or the outcome if that is already known."""
    for signature, depth in depths.items():
        if reason := _why_no_call_has(signature):
            yield Outcome(spec, signature, None, "skipped", reason)
            continue
        on_gpu, packings = target.backend != "other", _packings(spec, signature, depth, target)
        lasting: set[str] = set()
        for case in cases_for(spec.op, signature, depth, on_gpu, spec._reads_tiles, packings):
            yield _offer(spec, signature, case, target, instruction, lasting)


def _packings(
    spec: KernelSpec, signature: FormatSignature, depth: Depth, target: Target
) -> dict[str, Depth]:
    """Those that it reads. The reference band checks the copies that other kernels get."""
    if spec.op not in DESCRIBED:  # it has no weight
        return {}
    if spec.op != "matmul" and (depth == Depth.BRIEF or spec.op == GROUPED_K):
        return {}
    possible = [each for each in (SWIZZLED, PREPARED) if packed_roles(each, signature)]
    if band_of(spec) == "reference" and depth > Depth.BRIEF:
        return dict.fromkeys(possible, Depth.BRIEF)

    def reads(packing: str, m: int) -> bool:
        call: dict[str, Any] = {"m": m, "n": 4096, "k": 4096, **dict(signature.roles)}
        problem = DESCRIBED[spec.op](target, layout=packing, **call)
        return any(spec._reads_packing(problem, role) for role in packed_roles(packing, signature))

    # A layout changes how a kernel loads, and not what the deepest cases are about.
    own = min(depth, Depth.CORE if spec.op == "matmul" else Depth.BRIEF)
    return {packing: own for packing in possible if reads(packing, 8) or reads(packing, 4096)}


def _why_no_call_has(signature: FormatSignature) -> str | None:
    formats = {format for _, format in signature.roles}
    if len(formats) > 1 and all(format.scale is None for format in formats):
        return "no call can reach it, since a dense `b` must have the dtype of `a`"
    return None


def _offer(
    spec: KernelSpec,
    signature: FormatSignature,
    case: Case,
    target: Target,
    instruction: str | None,
    lasting: set[str],
) -> Check | Outcome:
    """The case at the first size that the kernel takes.

    `lasting` gathers the reasons that no size mends, which later cases need not try to.
    """
    reasons = []
    for sized in SUITES[spec.op].variants(case, signature):
        check = Check(spec, sized, SUITES[spec.op].problem(signature, sized, target, instruction))
        try:
            verdict = consider(spec, check.problem)
        except Exception as error:
            return check.failed(error)
        if isinstance(verdict, Plan):
            return check
        if failure := registry.load_failure(spec, target):
            return check.failed(f"could not load: {failure}")
        if verdict in lasting:
            return Outcome(spec, signature, case, "skipped", verdict)
        reasons.append(verdict)
    if case.free == "mnk" and len(set(reasons)) == 1:
        lasting.add(reasons[0])
    # A reason that resizing would mend is not why the case is skipped.
    return Outcome(spec, signature, case, "skipped", max(reasons, key=reasons.count))
