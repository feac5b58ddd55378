"""How operands are passed to a Triton kernel."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# When scales are applied: to each element before the dot, to each K tile's product, or to the sums.
Moment = Literal["element", "tile", "end"]


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Scales(NamedTuple):
    """Block sizes are run-time values, so that formats which differ only in them share code.

    Along K they count tiles, or columns if each element is scaled.
    """

    matrix: Matrix
    row_offset: Any  # where the operand's first row lies inside its block
    row_shift: Any  # from a row to its block
    k_offset: Any
    k_shift: Any


class Bias(NamedTuple):
    pointer: Any
    stride: Any


@dataclass(frozen=True)
class Handling:
    """What is compiled in about an operand."""

    dtype: str | None  # what it is widened to, if it is
    codec: str | None  # if it is codes, what the function that widens them needs to know
    scaled_at: Moment | None
    has_one_scale: bool  # all of a tile's rows lie in one scale block
    pieces: int  # how many BF16 numbers stand for each value; 1 also where the dot is not BF16
    is_tiled: bool
