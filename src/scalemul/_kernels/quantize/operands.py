"""How a quantizer's kernels get their arguments. Rows and columns are as they lie in memory."""

from typing import Any, NamedTuple


class Strides(NamedTuple):
    matrix: Any
    row: Any
    column: Any


class Sides(NamedTuple):
    rows: Any
    columns: Any


class Source(NamedTuple):
    """The addresses of the tensor and of its Controls, which may be None."""

    pointer: Any
    is_needed: Any
    end: Any


class Grid(NamedTuple):
    """Cuts each matrix of `size` into pieces of `sides`, one for each program."""

    size: Sides
    sides: Sides
    counts: Sides
    is_stack: Any
    patch: Any = None  # the Sides of the neighbouring values that a thread holds, if that is set


class Rule(NamedTuple):
    """Compile-time values that say how a scale comes about."""

    largest: Any
    doublings: Any
    power_of_two: Any
    is_static: Any
    isolates_rows: Any
    has_ptx: Any


class Origin(NamedTuple):
    """Static scales, or what a first pass left of each block's peak, in `parts` entries."""

    strides: Strides
    parts: Any
    most_parts: Any  # 0 where a tile holds whole blocks and finds their peaks itself
    start: Any = 0  # where two outputs' peaks share a buffer


class Output(NamedTuple):
    code_strides: Strides
    code_size: Sides  # the tensor's, with any padding
    scale_strides: Strides
    peak_block: Sides  # the elements that share a divisor
    scale_block: Sides  # those that share a stored scale
    origin: Origin
    is_preset: Any  # the scales are already stored, and a tile only marks those that it spoils


class MicroRule(NamedTuple):
    """Compile-time values that say how a scale of one byte comes about, and how it is stored."""

    whole: Any  # the Rule of NVFP4's global scale, or None
    exponent_step: Any  # for e8m0: see `exponent_rule`
    is_packed: Any
    is_swizzled: Any
    has_ptx: Any


class MicroOutput(NamedTuple):
    code_strides: Strides
    code_size: Sides  # in bytes, as the next is
    code_tile: Sides
    scale_strides: Strides
    block: Sides
