"""Writes hundreds of signatures as a few rows, each the product of a few sets.

A signature is a point with two axes for each role, its element and its block. Rows that have one
value and differ along one axis are merged, an axis at a time. So the rows hold every point once,
and no point that was not given.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import ELEMENTS, SCALED_FORMATS, TensorFormat, spelled_out

Value = TypeVar("Value", bound=Hashable)
Point = tuple[str, ...]
Row = tuple[tuple[str, ...], ...]  # for each axis, its members

_NO_BLOCK = ""


def _element_and_block(format: TensorFormat) -> tuple[str, str]:
    element, _, block = spelled_out(format).removesuffix("]").partition("[")
    return element, block


_BLOCKS = tuple(dict.fromkeys(_element_and_block(format)[1] for format in SCALED_FORMATS))


def in_order(signatures: Collection[FormatSignature]) -> list[FormatSignature]:
    """By the last role first, which is the weight."""

    def rank(signature: FormatSignature) -> list[tuple[int, tuple[int, ...]]]:
        return [
            (list(ELEMENTS).index(format.element), format.scale.block if format.scale else ())
            for _, format in reversed(signature.roles)
        ]

    return sorted(signatures, key=rank)


def point_of(signature: FormatSignature) -> Point:
    (first_role, first), *others = signature.roles
    point = _element_and_block(first)
    # Without "as a", the dense pairs would be no product of sets, and take a row each.
    repeated = f"as {first_role}", _NO_BLOCK
    rest = (repeated if format == first else _element_and_block(format) for _, format in others)
    return (*point, *(axis for pair in rest for axis in pair))


def merged(values: Mapping[Point, Value]) -> dict[Row, Value]:
    """The rows, in the order of their first points."""
    rows: dict[Row, Value] = {
        tuple((member,) for member in point): value for point, value in values.items()
    }
    for axis in reversed(range(len(next(iter(values), ())))):
        members: dict[tuple[Row, Row, Value, bool], list[str]] = defaultdict(list)
        for row, value in rows.items():
            members[row[:axis], row[axis + 1 :], value, row[axis] == (_NO_BLOCK,)] += row[axis]
        rows = {
            (*before, tuple(between), *after): value
            for (before, after, value, _), between in members.items()
        }
    return rows


def format_cells(row: Row) -> list[str]:
    """For each role, text such as "e4m3, e5m2 [not 128x128]"."""
    return [
        ", ".join(elements) + f" [{shortest_list(blocks, _BLOCKS)}]" * (blocks != (_NO_BLOCK,))
        for elements, blocks in zip(row[::2], row[1::2], strict=True)
    ]


def shortest_list(members: Sequence[str], every: Collection[str]) -> str:
    missing = [member for member in every if member not in members]
    if not missing:
        return "any"
    return f"not {' or '.join(missing)}" if len(missing) < len(members) else ", ".join(members)
