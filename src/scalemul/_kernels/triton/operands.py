"""How operands are passed to a Triton kernel."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# When scales are applied: to each element before the dot, to each K tile's product, or to the sums.
# Byte scales are folded into the elements, or go to the dot, or scale each block's product.
Moment = Literal["element", "tile", "end", "fold", "dot", "block"]


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Scales(NamedTuple):
    """Block sizes are run-time values, so that formats which differ only in them share code.

    Along K they count tiles if each tile's product is scaled, and otherwise columns.
    """

    matrix: Matrix
    row_offset: Any  # where the operand's first row lies inside its block
    row_shift: Any  # from a row to its block
    k_offset: Any
    k_shift: Any
    global_scale: Any  # NVFP4's, or 0: Triton 3.6 takes no None inside a tuple


class Bias(NamedTuple):
    pointer: Any
    stride: Any


class StackStrides(NamedTuple):
    """From each expert to the next."""

    weights: Any
    scales: Any
    global_scale: Any
    bias: Any


class Span(NamedTuple):
    """The columns that are summed, of the k that the operands have."""

    begin: Any
    end: Any
    k: Any


class Reader(NamedTuple):
    """An operand's rows in a program's tile."""

    pointers: Any  # to one K tile
    advance: Any  # from there to the next
    rows: Any
    is_inside: Any
    scales: Any  # each row's first, or 0


@dataclass(frozen=True)
class Requantized:
    """What is compiled in about results that are stored as codes and scales."""

    rounded_to: str  # the type that they have before that
    scale: str
    side: int  # of a block
    per_byte: int


@dataclass(frozen=True)
class Handling:
    """What is compiled in about an operand."""

    dtype: str | None  # what it is widened to, if it is
    codec: str | None  # if it is codes, what the function that widens them needs to know
    scaled_at: Moment | None
    has_one_scale: bool  # all of a tile's rows lie in one scale block
    pieces: int  # how many BF16 numbers stand for each value; 1 also where the dot is not BF16
    is_tiled: bool
    element: str  # as it is stored
    scale: str | None  # the type of its scales
    rows_per_byte: int  # 2 along the axis on which 4-bit codes are packed, and otherwise 1
    k_per_byte: int
    is_picked: bool  # a tile's rows are no run that begins with a byte and with a piece of a block
    is_trimmed: bool  # other groups' columns are loaded, to keep loads wide, and then zeroed
    # The rest is for byte scales. A tile loads one for every so many rows and columns.
    rows_per_scale: int = 0
    k_per_scale: int = 0
    folded_in: str | None = None  # the type in which they meet the codes, unless the card does that
    dot_element: str | None = None  # what a block-scaled dot takes the codes as
