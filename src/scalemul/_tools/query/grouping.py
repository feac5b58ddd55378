"""Writes many signatures as a few rows, each the product of a few sets.

Rows that have one value and differ along one axis are merged, an axis at a time. So the rows hold
every combination that was given once, and no other.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from scalemul._formats.tensor_format import TensorFormat, spelled_out

Value = TypeVar("Value", bound=Hashable)
Row = tuple[tuple[str, ...], ...]  # for each axis, its members

NO_SCALES = ""  # a member that merges with no other


def element_and_block(format: TensorFormat) -> tuple[str, str]:
    element, _, block = spelled_out(format).removesuffix("]").partition("[")
    return element, block


def b_element(a: TensorFormat, b: TensorFormat) -> str:
    """Without "as a", the dense pairs would be no product of sets, and take a row each."""
    return "as a" if a == b and b.scale is None else b.element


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
