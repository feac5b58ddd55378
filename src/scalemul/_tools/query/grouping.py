"""Writes many signatures as a few rows, each the product of a few sets.

Rows that have one value and differ along one axis are merged, an axis at a time. So the rows hold
every combination that was given once, and no other.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from scalemul._formats.tensor_format import (
    TensorFormat,
    is_microscaled,
    long_axis,
    spelled_out,
    transposed,
)

Value = TypeVar("Value", bound=Hashable)
Row = tuple[tuple[str, ...], ...]  # for each axis, its members

NO_SCALES = ""  # a member that merges with no other
DIRECTIONS = ("along K", "across K")  # all that a microscaled format's blocks can differ in


def element_and_block(format: TensorFormat) -> tuple[str, str]:
    """A microscaled format's name stands for its element."""
    if is_microscaled(format):
        is_across = long_axis(format) == -2
        return (transposed(format) if is_across else format).name, DIRECTIONS[is_across]
    element, _, block = spelled_out(format).removesuffix("]").partition("[")
    return element, block


def b_element(a: TensorFormat, b: TensorFormat) -> str:
    """Without "as a", the dense pairs would be no product of sets, and take a row each."""
    return "as a" if a == b and b.scale is None else element_and_block(b)[0]


def merged(values: Mapping[Row, Value], axes: Iterable[int]) -> dict[Row, Value]:
    """Along `axes`, in turn. A row takes the place of the first that it holds."""
    rows = dict(values)
    for axis in axes:
        members: dict[tuple[Row, Row, Value, bool], list[str]] = defaultdict(list)
        for row, value in rows.items():
            members[row[:axis], row[axis + 1 :], value, row[axis] == (NO_SCALES,)] += row[axis]
        rows = {
            (*before, tuple(between), *after): value
            for (before, after, value, _), between in members.items()
        }
    return rows


def shortest_list(members: Sequence[str], every: Collection[str]) -> str:
    missing = [member for member in every if member not in members]
    if not missing:
        return "any"
    return f"not {' or '.join(missing)}" if len(missing) < len(members) else ", ".join(members)
