"""Which problems are searched, and with which kernels. No override and no table has a say."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from scalemul._errors import NoKernelFoundError, ScalemulError
from scalemul._selection import registry, tuned_table
from scalemul._selection.plan import Plan, candidates_for, consider
from scalemul._selection.problem import Problem
from scalemul._selection.spec import band_of
from scalemul._tools.errors import describe


class Job(NamedTuple):
    problem: Problem
    plans: list[Plan]  # each kernel's own, the highest in rank first
    refusal: str | None  # why there are none


def jobs_for(problems: Iterable[Problem], kernels: Sequence[str]) -> list[Job]:
    """One for each entry of the table. Of problems that share one, the largest M is timed."""
    distinct: dict[tuned_table.Key, Problem] = {}
    for problem in problems:
        key = tuned_table.key_of(problem)
        if key not in distinct or problem.m > distinct[key].m:
            distinct[key] = problem
    jobs = [_job(problem, kernels) for problem in distinct.values()]
    if not any(job.plans for job in jobs):
        raise NoKernelFoundError(f"no kernel for {jobs[0].problem}: {jobs[0].refusal}")
    return jobs


def _job(problem: Problem, kernels: Sequence[str]) -> Job:
    for kernel in kernels:
        candidates_for(problem.op, kernel)  # refuses an unknown name
    specs = registry.kernels_for(problem.op)
    verdicts = {s.name: consider(s, problem) for s in specs if not kernels or s.name in kernels}
    plans = [verdict for verdict in verdicts.values() if isinstance(verdict, Plan)]
    if not plans:
        return Job(problem, [], "; ".join(f"{name}: {why}" for name, why in verdicts.items()))
    rivals = [
        plan for i, plan in enumerate(plans) if not i or kernels or _competes(plan, plans[:i])
    ]
    return Job(problem, rivals, None)


def _competes(plan: Plan, above: list[Plan]) -> bool:
    """Whether a kernel that is not first, and was not named, is timed.

    The reference band is too slow. A variant of a portable kernel only emulates another card's
    instruction, except where that kernel yields to it.
    """
    band = band_of(plan.spec)
    bases = (each for each in above if band == "portable" and each.spec.build is plan.spec.build)
    return band != "reference" and all(
        base.spec._yields_to(base.problem) == plan.kernel for base in bases
    )


def variants_of(plan: Plan) -> list[Plan]:
    """The kernel's own plan, then one for each other configuration that a table can tell apart."""
    try:
        configs = [plan.config, *plan.spec.candidates(plan.problem)]
    except Exception as error:  # a plugin may raise anything
        raise ScalemulError(
            f"{plan.kernel} cannot list its candidates for {plan.problem}: {describe(error)}"
        ) from error
    distinct: dict[str, Plan] = {}
    for config in configs:
        name = json.dumps(tuned_table.stored_form(config), sort_keys=True)
        distinct.setdefault(name, replace(plan, config=config) if distinct else plan)
    return list(distinct.values())
