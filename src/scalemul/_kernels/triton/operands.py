"""How operands are passed to a Triton kernel."""

from typing import Any, NamedTuple


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Scales(NamedTuple):
    """Block sizes are run-time values, so that formats which differ only in them share code."""

    matrix: Matrix
    row_offset: Any  # where the weight's first row lies inside its block
    row_shift: Any  # from a row to its block
    tile_shift: Any  # from a K tile to its block


class Bias(NamedTuple):
    pointer: Any
    stride: Any
