"""Plans the kernels that quantize a tensor, from its description. It needs no GPU and no tensor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from scalemul._formats.blocks import WHOLE, ceil_div
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import block_of
from scalemul._kernels.quantize import arithmetic, body, tile_choice
from scalemul._kernels.quantize.operands import Grid, Origin, Output, Rule, Sides, Strides
from scalemul._kernels.quantize.recipe import Request, peak_rule, storage_of
from scalemul._kernels.quantize.tile_choice import Block, Tile
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import Value, Variant
from scalemul._targets import Target


class Pass(NamedTuple):
    variant: Variant
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # those after the addresses


class Job(NamedTuple):
    """Passes that fill some of a recipe's results, with room for `peaks` numbers between them."""

    results: tuple[int, ...]
    peaks: int
    passes: tuple[Pass, ...]


@dataclass(frozen=True)
class _Number:
    """A run-time argument's value, and what the compiler is told of it."""

    value: int
    kind: Value | int


class _Result(NamedTuple):
    position: int
    peak_block: Block
    scale_block: Block
    code_strides: tuple[int, ...]
    scale_strides: tuple[int, ...]
    given_strides: tuple[int, ...] | None
    is_transposed: bool


def jobs_for(request: Request, target: Target) -> list[Job]:
    """One job for both orientations if a tile can serve both, or else one for each."""
    # A column-major tensor is quantized as its transpose, so that tiles are wide where it is dense.
    flips = request.strides[1] == 1 != request.strides[2] and request.shape[1] > 1

    def turned(values: Any) -> Any:
        return (*values[:-2], values[-1], values[-2]) if flips else tuple(values)

    results = []
    for index, dim in enumerate(request.recipe.dims):
        storage = storage_of(request.shape, request.recipe, dim)
        blocks = request.recipe.peak_block(dim), block_of(storage.format)
        parts = map(turned, (*blocks, storage.data_strides, storage.scale_strides))
        given = turned(request.given_strides[index]) if request.given_strides else None
        results.append(_Result(index, *parts, given, (dim == -2) != flips))  # type: ignore[call-arg]
    request = request._replace(shape=turned(request.shape), strides=turned(request.strides))
    tile = _tile_for(request, results)
    is_one_job = len({result.peak_block for result in results}) == 1 or all(
        _holds(tile, result.peak_block, request) for result in results
    )
    groups = [results] if is_one_job else [[result] for result in results]
    return [_job(request, group, target) for group in groups]


def _tile_for(request: Request, results: list[_Result]) -> Tile:
    blocks = [result.peak_block for result in results]
    if WHOLE in results[0].scale_block:  # a tile of whole rows spares presetting their scales
        blocks = [result.scale_block for result in results]
    block = max(rows for rows, _ in blocks), max(columns for _, columns in blocks)
    return tile_choice.choose(request.shape[1:], block, any(r.is_transposed for r in results))


def _holds(tile: Tile, block: Block, request: Request) -> bool:
    _, rows, columns = request.shape
    return tile.rows >= min(block[0], rows) and tile.columns >= min(block[1], columns)


def _job(request: Request, results: list[_Result], target: Target) -> Job:
    recipe, first, tile = request.recipe, results[0], _tile_for(request, results)
    is_static, sides = bool(request.given_strides), Sides(tile.rows, tile.columns)
    options = recipe.power_of_two, is_static, recipe.isolates_rows, target.backend == "cuda"
    rule = Rule(*peak_rule(recipe.format.element), *options)
    seeks_peaks = not is_static and not _holds(tile, first.peak_block, request)
    presets = (is_static or recipe.isolates_rows) and not _holds(tile, first.scale_block, request)
    transposes = any(result.is_transposed for result in results)

    peaks, origin = 0, Origin(Strides(0, 0, 0), 0, 0)
    stages: list[tuple[Any, tuple[int, int, int], tuple[Any, ...]]] = []
    strides = _strides(request.strides, request)
    if seeks_peaks:
        grid, programs = _grid(request, _around(first.peak_block, tile), transposes)
        tiles = [
            ceil_div(min(*each), side)
            for *each, side in zip(grid.sides, request.shape[1:], sides, strict=True)
        ]
        origin, parts, peaks = _peak_origin(
            request, first.peak_block, tiles[0] * tiles[1], programs
        )
        output = _output(request, first, origin, presets)
        arguments = strides, grid, sides, Sides(*map(_any_size, tiles)), output, rule
        stages.append((body.scalemul_quantize_peaks, (programs, parts, 1), arguments))
    outputs = tuple(_output(request, result, origin, presets) for result in results)
    if presets:
        grid, programs = _grid(request, _around(first.scale_block, tile), transposes)
        stages.append((body.scalemul_quantize_preset, (programs, 1, 1), (grid, outputs, rule)))
    grid, programs = _grid(request, sides, transposes)
    encoder = _encoder(recipe.format.element, is_static, target)
    if not stages and (halves := tile_choice.halves(tile, [r.peak_block for r in results])):
        grids = tuple(grid._replace(sides=Sides(half.rows, half.columns)) for half in halves)
        both, tile = (strides, grid, grids, outputs, rule, *encoder), halves[0]
        stages.append((body.scalemul_quantize_both, (4 * programs, 1, 1), both))
    else:
        last = strides, grid, outputs, rule, *encoder, seeks_peaks
        stages.append((body.scalemul_quantize, (programs, 1, 1), last))

    floats = compiler.pointer(torch.float32)
    buffers = compiler.pointer(torch.int8, 16), floats, floats
    addresses = compiler.pointer(request.dtype, request.alignment), (buffers,) * len(results)
    passes = tuple(_pass(*stage, addresses, tile, target) for stage in stages)
    return Job(tuple(result.position for result in results), peaks, passes)


def _pass(
    kernel: Any,
    grid: tuple[int, int, int],
    arguments: tuple[Any, ...],
    addresses: tuple[Any, ...],
    tile: Tile,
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


def _encoder(element: str, is_static: bool, target: Target) -> tuple[Any, Any]:
    """ENCODE and CODEC."""
    if element == "int8":
        return arithmetic.encode_int8, None
    fp8 = FP8_ELEMENTS[element]
    # Only a static scale lets a fnuz element reach the codes above its twin's largest.
    if target.backend == "cuda" and "e4m3" in target.features and not (fp8.is_fnuz and is_static):
        return arithmetic.encode_by_ptx, arithmetic.encoding_ptx(element, fp8)
    return arithmetic.encode_by_bits, element


def _around(block: Block, tile: Tile) -> Sides:
    """The least piece that is both whole blocks and whole tiles."""
    return Sides(max(block[0], tile.rows), max(block[1], tile.columns))


def _grid(request: Request, sides: Sides, transposes: bool) -> tuple[Grid, int]:
    stack, rows, columns = request.shape
    counts = ceil_div(rows, sides.rows), ceil_div(columns, sides.columns)
    # Wide loads and stores need to know that an edge cannot fall inside one.
    height = _Number(rows, compiler.size(rows)) if transposes else _any_size(rows)
    size = Sides(height, _Number(columns, compiler.size(columns)))
    grid = Grid(size, sides, Sides(*map(_any_size, counts)), stack > 1)
    return grid, stack * counts[0] * counts[1]


def _peak_origin(
    request: Request, block: Block, tiles: int, pieces: int
) -> tuple[Origin, int, int]:
    """With how many parts a peak has, and how many numbers that makes: [stack, block, part]."""
    stack, rows, columns = request.shape
    most = tile_choice.most_parts(block)
    parts = min(most, tiles, ceil_div(tile_choice.PEAK_PROGRAMS, pieces))
    across = ceil_div(columns, block[1])
    blocks = ceil_div(rows, block[0]) * across
    strides = Strides(*map(_any_stride, (blocks * parts, across * parts, parts)))
    return Origin(strides, _any_size(parts), most), parts, stack * parts * blocks


def _output(request: Request, result: _Result, origin: Origin, is_preset: bool) -> Output:
    if result.given_strides:
        origin = Origin(Strides(*map(_any_stride, result.given_strides)), 1, 1)
    return Output(
        _strides(result.code_strides, request),
        Strides(*map(_any_stride, result.scale_strides)),
        Sides(*result.peak_block),
        Sides(*result.scale_block),
        origin,
        is_preset,
    )


def _strides(strides: tuple[int, ...], request: Request) -> Strides:
    matrix = strides[0] if request.shape[0] > 1 else 0
    return Strides(*(_Number(each, compiler.stride(each)) for each in (matrix, *strides[1:])))


def _any_size(value: int) -> _Number:
    return _Number(value, Value(compiler.size(value).type))


def _any_stride(value: int) -> _Number:
    return _Number(value, Value("i64"))


def _each(arguments: Any, field: str) -> Any:
    if isinstance(arguments, tuple):
        return getattr(arguments, "_make", tuple)(_each(each, field) for each in arguments)
    return getattr(arguments, field) if isinstance(arguments, _Number) else arguments
