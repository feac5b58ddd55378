"""Choosing a kernel and its configuration, and building it for a device."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from scalemul._errors import KernelLoadError, NoKernelFoundError
from scalemul._selection import registry
from scalemul._selection.problem import Problem
from scalemul._selection.registry import KernelSpec, Launch

MAX_CACHED_PLANS = 4096


@dataclass(frozen=True)
class Plan:
    """A problem, the kernel that will run it, and that kernel's configuration."""

    problem: Problem
    spec: KernelSpec
    config: Any

    @property
    def kernel(self) -> str:
        return self.spec.name


def candidates_for(op: str, kernel: str | None) -> list[KernelSpec]:
    """Every kernel of the op, best first, or the one that was asked for."""
    specs = registry.kernels_for(op)
    candidates = [spec for spec in specs if kernel in (None, spec.name)]
    if not candidates:
        names = ", ".join(spec.name for spec in specs)
        raise NoKernelFoundError(f"kernel is {kernel!r}; expected one of {names}")
    return candidates


@functools.lru_cache(maxsize=MAX_CACHED_PLANS)
def plan_for(problem: Problem, kernel: str | None) -> Plan:
    reasons = ""
    for spec in candidates_for(problem.op, kernel):
        reason = registry.why_not(spec, problem)
        if reason is None:
            return Plan(problem, spec, spec.configure(problem))
        reasons += f"\n  {spec.name}: {reason}"
    raise NoKernelFoundError(f"no kernel for {problem}{reasons}")


registry.clear_on_change(plan_for.cache_clear)


def build_launch(problem: Problem, kernel: str | None, device: torch.device) -> Launch:
    """Builds the best kernel that loads. One that does not load warns once and is passed over."""
    while True:
        plan = plan_for(problem, kernel)
        try:
            return plan.spec.build(problem, plan.config, device)
        except KernelLoadError as error:
            if kernel is not None:
                raise NoKernelFoundError(
                    f"no kernel for {problem}\n  {kernel}: could not load: {error}"
                ) from error
            if registry.record_load_failure(plan.spec, problem, str(error)):
                message = f"scalemul cannot load {plan.kernel}, so a slower kernel runs: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
