"""Adds to the card's table without losing what it holds."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scalemul._errors import ScalemulError
from scalemul._selection import registry, tuned_table
from scalemul._selection.plan import Plan, consider
from scalemul._selection.tuned_table import Timing
from scalemul._targets import Target
from scalemul._tools.tune.ranking import ranked
from scalemul._tools.tune.search import Outcome


def check_table(target: Target) -> None:
    """Refuses now what would otherwise be found only after the first search."""
    _read(target)
    folder = tuned_table.path_for(target).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ScalemulError(
            f"cannot write in {folder} ({error.strerror}); expected a folder for tuned tables, "
            f"which {tuned_table.FOLDER_VARIABLE} can name"
        ) from None


def add(outcome: Outcome) -> None:
    """Replaces the timings of the kernels that were searched, and keeps the others'."""
    problem = outcome.job.problem
    key = tuned_table.key_of(problem)
    with _taking_turns(tuned_table.path_for(problem.target).parent):
        table = _read(problem.target)
        if timings := _merged(outcome, table.pop(key, [])):
            table[key] = timings
        tuned_table.write(problem.target, table)


def _merged(outcome: Outcome, earlier: list[Timing]) -> list[Timing]:
    problem, searched = outcome.job.problem, {plan.kernel for plan in outcome.job.plans}
    timings = {timing.kernel: timing for timing in earlier if timing.kernel not in searched}
    for winner in outcome.winners:
        kernel, config = winner.plan.kernel, tuned_table.stored_form(winner.plan.config)
        timings[kernel] = Timing(kernel, config, round(winner.us, 3))
    specs = registry.kernels_for(problem.op)
    able = [spec.name for spec in specs if isinstance(consider(spec, problem), Plan)]
    order = ranked([timings.pop(name) for name in able if name in timings])
    for absent in timings.values():  # such as a plugin that is switched off: it has no rank today
        order.insert(sum(timing.us <= absent.us for timing in order), absent)
    return order


def _read(target: Target) -> tuned_table.Table:
    try:
        return tuned_table.read(target)
    except ScalemulError as error:
        raise ScalemulError(
            f"{error}. It is left as it is: move it away, or set {tuned_table.FOLDER_VARIABLE} to "
            "another folder"
        ) from None


@contextlib.contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """Cards of one kind share a table, and may be tuned at once."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Windows and some mounts have no such lock
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
