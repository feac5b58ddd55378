"""How `rope` and `merge_attention` deal out rows. A row is one head of one token."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.demands import MOST_PROGRAMS
from scalemul._selection.problem import Layout

VECTOR_BYTES = 16


@dataclass(frozen=True)
class RowsConfig:
    rows: int  # of a program
    warps: int


class Strides(NamedTuple):
    token: Any
    head: Any
    column: Any


def strides_of(layout: Layout) -> Strides:
    return Strides(layout.strides[0], layout.stack_stride, layout.strides[1])


def described(strides: Strides) -> Strides:
    """As the compiler is told of them."""
    outer = map(compiler.size, strides[:2])
    return Strides._make((*outer, compiler.stride(strides.column)))


def programs_in_band(tokens: int, heads: int, config: RowsConfig) -> int:
    """A band is as many tokens as a program has rows, so any number of heads fills whole ones."""
    return ceil_div(min(tokens, config.rows) * heads, config.rows)


def why_too_many(programs: int, heads: int, config: RowsConfig) -> str | None:
    """Programs, and the rows of a band, are counted in 32 bits."""
    if max(programs, heads * config.rows) > MOST_PROGRAMS:
        return f"it would need more than {MOST_PROGRAMS} programs, or rows in a band"
    return None


def configs_around(config: RowsConfig) -> list[RowsConfig]:
    """With each thread's share as it is, doubled and quadrupled."""
    rows = (
        (config.rows * warps * share // config.warps, warps)
        for warps in (1, 2, 4, 8)
        for share in (1, 2, 4)
    )
    return [RowsConfig(*each) for each in rows if each[0]]
