"""How operands are passed to a Triton kernel."""

from typing import Any, NamedTuple


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Scales(NamedTuple):
    matrix: Matrix
    row_offset: Any  # where the weight's first row lies inside its block


class Bias(NamedTuple):
    pointer: Any
    stride: Any
