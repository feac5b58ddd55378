"""A kernel with other tiles than selection would give it, as if on a smaller card.

Small problems then reach large tiles, and a persistent block takes many.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from scalemul._selection import registry
from scalemul._selection.problem import Problem
from scalemul._selection.spec import REFERENCE, KernelSpec

Pick = Callable[[list[Any]], Any]  # of a kernel's own configuration and then its candidates


@contextlib.contextmanager
def retiled(spec: KernelSpec, processors: int | None, pick: Pick) -> Iterator[str]:
    """Gives the name under which a call can ask for it."""

    def shrunk(problem: Problem) -> Problem:
        count = min(processors or problem.target.processors, problem.target.processors)
        return replace(problem, target=replace(problem.target, processors=count))

    def configure(problem: Problem) -> Any:
        return pick([spec.configure(shrunk(problem)), *spec.candidates(shrunk(problem))])

    stand_in = replace(
        spec,
        name=f"{spec.name}, retiled",
        configure=configure,
        build=lambda problem, config, device: spec.build(shrunk(problem), config, device),
        priority=REFERENCE - 1,
    )
    registry.register_kernel(stand_in)
    try:
        yield stand_in.name
    finally:
        registry.unregister_kernel(stand_in)
