"""Why a plan is what it is."""

from dataclasses import dataclass
from typing import Any

from scalemul._selection import registry
from scalemul._selection.plan import Plan
from scalemul._selection.problem import Problem


@dataclass(frozen=True, repr=False)
class Explanation:
    """The chosen `kernel`, its `config`, and for every other kernel why it was `rejected`."""

    problem: Problem
    kernel: str
    config: Any
    rejected: dict[str, str]

    def __repr__(self) -> str:
        chosen = "chosen" if self.config is None else f"chosen: {self.config}"
        rows = {self.kernel: chosen} | self.rejected
        width = max(map(len, rows))
        lines = (f"  {name:<{width}}  {verdict}" for name, verdict in rows.items())
        return "\n".join([str(self.problem), *lines])


def explain_plan(plan: Plan, forced: bool) -> Explanation:
    outranked = f"could run, but {plan.kernel} {'was asked for' if forced else 'ranks higher'}"
    rejected = {
        spec.name: registry.why_not(spec, plan.problem) or outranked
        for spec in registry.kernels_for(plan.problem.op)
        if spec is not plan.spec
    }
    return Explanation(plan.problem, plan.kernel, plan.config, rejected)
