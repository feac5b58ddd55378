"""What `--invariant` shares among the suites."""

from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

from scalemul._ops.invariance import batch_invariant
from scalemul._tools.bench.figures import BANDS
from scalemul._tools.bench.report import Band
from scalemul._tools.bench.tables import band_part
from scalemul._tools.columns import aligned

INVARIANT = "+invariant"  # ends the name of one of ours that runs inside `batch_invariant()`

P = ParamSpec("P")
T = TypeVar("T")


def invariantly(function: Callable[P, T]) -> Callable[P, T]:
    def inside(*arguments: P.args, **options: P.kwargs) -> T:
        with batch_invariant():
            return function(*arguments, **options)

    return inside


def cost_cells(bands: Mapping[str, Band], most: float, where: str) -> list[str]:
    """One for each of `BANDS`, and the dearest case."""
    means = (bands.get(name) for name in BANDS)
    cells = [f"{band['ratio'] - 1:+.0%}{band_part(band)}" if band else "-" for band in means]
    return [*cells, f"{most - 1:+.0%} at {where}"]


def cost_table(rows: Sequence[Sequence[str]]) -> str:
    """Each row is a label and its `cost_cells`."""
    if not rows:
        return ""
    table = aligned([["", *BANDS, "dearest case"], *rows], left=(0, len(BANDS) + 1))
    return f"The time that batch_invariant() adds, by geometric means\n{table}"
