"""Why a plan is what it is."""

from dataclasses import dataclass, field
from typing import Any

from scalemul._qtensor import SWIZZLED
from scalemul._selection import registry
from scalemul._selection.overrides import override_behind
from scalemul._selection.plan import Plan, consider, timings_serving
from scalemul._selection.problem import Problem
from scalemul._selection.spec import KernelSpec
from scalemul._targets.instruction import Instruction


@dataclass(frozen=True, repr=False)
class Explanation:
    """The chosen `kernel`, its `config` and `instruction`, and why each other was `rejected`.

    `restored` holds the roles whose prepared or swizzled operands each call first copies.
    """

    problem: Problem
    kernel: str
    config: Any
    instruction: Instruction | None
    tuned: bool
    rejected: dict[str, str]
    restored: tuple[str, ...] = field(default=(), kw_only=True)  # earlier pickles lack it

    def __repr__(self) -> str:
        details = "; ".join(str(d) for d in (self.config, self.instruction) if d is not None)
        chosen = "chosen" + " by the tuned table" * self.tuned + f": {details}" * bool(details)
        rows = {self.kernel: chosen} | self.rejected
        width = max(map(len, rows))
        lines = (f"  {name:<{width}}  {verdict}" for name, verdict in rows.items())
        return "\n".join([str(self.problem), *lines, *map(self._copy_of, self.restored)])

    def _copy_of(self, role: str) -> str:
        packing = getattr(self.problem, role).packing
        copied = f"{role}'s scales" if packing == SWIZZLED else role
        return f"{self.kernel} cannot read {role} as it is {packing}, so each call copies {copied}"


def explain_plan(plan: Plan, forced: bool) -> Explanation:
    rejected = {
        spec.name: _why_not(spec, plan, forced)
        for spec in registry.kernels_for(plan.problem.op)
        if spec is not plan.spec
    }
    return Explanation(
        plan._asked,
        plan.kernel,
        plan.config,
        plan.instruction,
        plan.tuned,
        rejected,
        restored=plan.restored,
    )


def _why_not(spec: KernelSpec, plan: Plan, forced: bool) -> str:
    if isinstance(verdict := consider(spec, plan._asked), str):
        return verdict
    if forced:
        asker = override_behind(plan.kernel)
        return f"could run, but {plan.kernel} was asked for" + f" by {asker}" * bool(asker)
    times = {timing.kernel: timing.us for timing in timings_serving(plan._asked)}
    if plan.tuned and spec.name in list(times)[list(times).index(plan.kernel) + 1 :]:
        own, chosen = times[spec.name], times[plan.kernel]
        noise = ", which is within the noise" * (own < chosen)
        return f"could run, but measured {own:.1f} µs against {chosen:.1f}{noise}"
    if plan.tuned and spec.priority >= plan.spec.priority:
        return "could run, but the tuned table has no timing for it that still applies"
    if spec._yields_to(verdict.problem) == plan.kernel:
        return f"could run, but {plan.kernel} is faster at this size"
    if plan.spec._yields_to(plan.problem) == spec.name and verdict.restored:
        return f"could run, but only on a copy of {' and '.join(verdict.restored)}"
    if spec.priority == plan.spec.priority:
        return f"could run, but {plan.kernel} was registered first"
    return f"could run, but {plan.kernel} ranks higher"
