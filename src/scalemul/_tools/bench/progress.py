"""Prints and saves a report while it grows, so that a run which is cut short loses no case."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from scalemul._tools.bench.files import write_report
from scalemul._tools.chatter import stdout_to_stderr

Growing = TypeVar("Growing", bound=Mapping[str, Any])


def follow(
    steps: Iterator[Growing],
    lines_of: Callable[[Growing], Sequence[str]],
    as_json: bool,
    save: Path | None,
) -> Growing | None:
    """Gives the last step. A step may only add lines, and with `as_json` they go to stderr."""
    report, printed = None, 0
    while True:
        with stdout_to_stderr():
            if (step := next(steps, None)) is None:
                return report
        report = step
        for line in lines_of(report)[printed:]:
            print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
            printed += 1
        if save:
            write_report(report, save)
