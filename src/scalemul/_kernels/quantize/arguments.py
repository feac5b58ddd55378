"""A kernel's arguments, both as the compiler is told of them and as a launch passes them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.quantize.operands import Grid, Sides, Source, Strides
from scalemul._kernels.quantize.recipe import Request
from scalemul._kernels.quantize.tile_choice import Tile
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import INT64, Value, Variant
from scalemul._targets import Target


class Pass(NamedTuple):
    variant: Variant
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # those after the addresses


@dataclass(frozen=True)
class _Number:
    """A run-time argument's value, and what the compiler is told of it."""

    value: int
    kind: Value | int


def pass_of(
    kernel: Any,
    grid: tuple[int, int, int],
    arguments: tuple[Any, ...],
    tile: Tile,
    addresses: tuple[Any, ...],
    target: Target,
) -> Pass:
    early_start = "early_start" in target.features
    options = (
        ("num_warps", max(tile.threads // target.lanes, 1)),
        ("num_stages", 1),
        ("enable_fp_fusion", False),  # each rounding in `divide` is meant
        *[("launch_pdl", True)] * early_start,
    )
    arguments = *arguments, early_start
    variant = Variant(kernel, target, (*addresses, *_each(arguments, "kind")), options)
    return Pass(variant, grid, _each(arguments, "value"))


def source_of(request: Request) -> Source:
    given = zip((torch.int8, torch.int32), request.controls, strict=True)
    controls = (compiler.pointer(dtype) if is_given else None for dtype, is_given in given)
    return Source(compiler.pointer(request.dtype, request.alignment), *controls)


def grid_of(
    request: Request, sides: Sides, transposes: bool, covered: Sides | None = None
) -> tuple[Grid, int]:
    """With its count of programs. It covers the matrix, or else `covered`."""
    stack, rows, columns = request.shape
    down, across = map(ceil_div, covered or (rows, columns), sides)
    counts = Sides(any_size(down), any_size(across))
    return Grid(size_of(rows, columns, transposes), sides, counts, stack > 1), stack * down * across


def tiled(grid: Grid, tile: Tile) -> Grid:
    """The grid, with the pieces that a program loads."""
    patch = Sides(*tile.patch) if tile.patch else None
    return grid._replace(sides=Sides(tile.rows, tile.columns), patch=patch)


def size_of(rows: int, columns: int, transposes: bool) -> Sides:
    """Wide loads and stores need to know that an edge cannot fall inside one."""
    height = _Number(rows, compiler.size(rows)) if transposes else any_size(rows)
    return Sides(height, _Number(columns, compiler.size(columns)))


def strides_of(strides: tuple[int, ...], request: Request) -> Strides:
    matrix = strides[0] if request.shape[0] > 1 else 0
    return Strides(*(_Number(each, compiler.stride(each)) for each in (matrix, *strides[1:])))


def any_size(value: int) -> _Number:
    return _Number(value, Value(compiler.size(value).type))


def any_stride(value: int) -> _Number:
    return _Number(value, INT64)


def _each(arguments: Any, field: str) -> Any:
    if isinstance(arguments, tuple):
        return getattr(arguments, "_make", tuple)(_each(each, field) for each in arguments)
    return getattr(arguments, field) if isinstance(arguments, _Number) else arguments
