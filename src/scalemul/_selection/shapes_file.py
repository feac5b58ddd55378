"""Shapes files: CSV lists of problems, typed by hand or captured from a run."""

import os

from scalemul._selection.problem import Problem
from scalemul._targets import Target


def read_shapes(path: str | os.PathLike[str], target: Target) -> list[Problem]:
    raise NotImplementedError


def capture(problem: Problem) -> None:
    pass
