"""Plans the kernels that quantize a tensor, from its description. It needs no GPU and no tensor."""

from typing import Any, NamedTuple

import torch

from scalemul._formats.blocks import WHOLE, ceil_div
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.swizzle import TILE_COLUMNS, TILE_ROWS
from scalemul._formats.tensor_format import (
    block_of,
    has_global_scale,
    is_microscaled,
    values_per_byte,
)
from scalemul._kernels.quantize import arithmetic, body, e2m1, microscaled, tile_choice
from scalemul._kernels.quantize.arguments import (
    Pass,
    any_size,
    any_stride,
    grid_of,
    pass_of,
    size_of,
    source_of,
    strides_of,
    tiled,
)
from scalemul._kernels.quantize.operands import (
    MicroOutput,
    MicroRule,
    Origin,
    Output,
    Rule,
    Sides,
    Strides,
)
from scalemul._kernels.quantize.recipe import (
    LARGEST_E4M3,
    Recipe,
    Request,
    exponent_rule,
    largest_value,
    peak_rule,
    storage_of,
)
from scalemul._kernels.quantize.tile_choice import Block, Tile
from scalemul._kernels.triton import compiler
from scalemul._targets import Target

_Stage = tuple[Any, tuple[int, int, int], tuple[Any, ...], Tile]  # as `pass_of` takes them
_NO_ORIGIN = Origin(Strides(0, 0, 0), 0, 0)


class Job(NamedTuple):
    """Passes that fill some of a recipe's results, with room for `peaks` numbers between them."""

    results: tuple[int, ...]
    peaks: int
    passes: tuple[Pass, ...]
    zeroes_peaks: bool = False


class _Result(NamedTuple):
    position: int
    peak_block: Block
    scale_block: Block
    code_strides: tuple[int, ...]
    scale_strides: tuple[int, ...]
    given_strides: tuple[int, ...] | None
    is_transposed: bool
    code_size: Block  # in values, with any padding


def jobs_for(request: Request, target: Target) -> list[Job]:
    """One job for both orientations if a tile can serve both, or else one for each."""
    # A column-major tensor is quantized as its transpose, so that tiles are wide where it is dense.
    flips = request.strides[1] == 1 != request.strides[2] and request.shape[1] > 1
    flips &= not request.controls[1]  # the kernels look for the end among the rows

    def turned(values: Any) -> Any:
        return (*values[:-2], values[-1], values[-2]) if flips else tuple(values)

    results = []
    for index, dim in enumerate(request.recipe.dims):
        storage = storage_of(request.shape, request.recipe, dim)
        blocks = request.recipe.peak_block(dim), block_of(storage.format)
        scale_strides = (
            storage.scale_strides if storage.is_swizzled else turned(storage.scale_strides)
        )
        parts: Any = *map(turned, (*blocks, storage.data_strides)), scale_strides
        given = turned(request.given_strides[index]) if request.given_strides else None
        size = turned(request.recipe.result_shape(request.shape, dim))[1:]
        results.append(_Result(index, *parts, given, (dim == -2) != flips, size))  # type: ignore[call-arg]
    request = request._replace(shape=turned(request.shape), strides=turned(request.strides))
    if is_microscaled(request.recipe.format):
        return [_microscaled_job(request, results, target)]
    tile = _tile_for(request, results)
    is_one_job = len({result.peak_block for result in results}) == 1 or all(
        _holds(tile, result.peak_block, request) for result in results
    )
    is_one_job |= _are_rows_and_columns(request, results)
    groups = [results] if is_one_job else [[result] for result in results]
    return [_job(request, group, target) for group in groups]


def _are_rows_and_columns(request: Request, results: list[_Result]) -> bool:
    """Whether one pass can find the peaks for both."""
    is_plain = not (request.given_strides or request.recipe.isolates_rows)
    return is_plain and {result.peak_block for result in results} == {(1, WHOLE), (WHOLE, 1)}


def _tile_for(request: Request, results: list[_Result]) -> Tile:
    blocks = [result.peak_block for result in results]
    if WHOLE in results[0].scale_block:  # a tile of whole rows spares presetting their scales
        blocks = [result.scale_block for result in results]
    block = max(rows for rows, _ in blocks), max(columns for _, columns in blocks)
    transposes = any(result.is_transposed for result in results)
    tile = tile_choice.choose(request.shape[1:], block, transposes)
    has_one_divisor = results[0].peak_block == (WHOLE, WHOLE)
    return tile_choice.for_one_divisor(tile) if transposes and has_one_divisor else tile


def _holds(tile: Tile, block: Block, request: Request) -> bool:
    _, rows, columns = request.shape
    return tile.rows >= min(block[0], rows) and tile.columns >= min(block[1], columns)


def _job(request: Request, results: list[_Result], target: Target) -> Job:
    recipe, first, tile = request.recipe, results[0], _tile_for(request, results)
    is_static, strides = bool(request.given_strides), strides_of(request.strides, request)
    rule = rule_of(recipe, target, is_static)
    seeks_peaks = not is_static and not all(_holds(tile, r.peak_block, request) for r in results)
    seeks_lines = seeks_peaks and _are_rows_and_columns(request, results)
    checks = is_static or recipe.isolates_rows
    presets = checks and not all(_holds(tile, r.scale_block, request) for r in results)
    transposes = any(result.is_transposed for result in results)

    peaks, origins = 0, [_NO_ORIGIN] * len(results)
    stages: list[_Stage] = []
    if seeks_lines:
        origins, peaks = _line_origins(request, results)
    elif seeks_peaks:
        block = first.peak_block
        wide = tile_choice.choose(request.shape[1:], block, False) if transposes else tile
        stage, origin, peaks = _peak_stage(request, block, wide, rule)
        stages, origins = [stage], [origin] * len(results)
    outputs = tuple(_output(request, *each, presets) for each in zip(results, origins, strict=True))
    if seeks_lines:
        stages.append(_lines_stage(request, outputs, rule))
    if presets:
        stages.append(_preset_stage(request, tile, outputs, rule, transposes))

    grid, programs = grid_of(request, Sides(tile.rows, tile.columns), transposes)
    encoder = encoder_of(recipe.format.element, is_static, target)
    if not stages and (halves := tile_choice.halves(tile, [r.peak_block for r in results])):
        grids = tuple(tiled(grid, half) for half in halves)
        both = strides, grid, grids, outputs, rule, *encoder
        stages.append((body.scalemul_quantize_both, (4 * programs, 1, 1), both, halves[0]))
    else:
        shares_peaks = [r.peak_block for r in results] == [first.peak_block] * 2 and not is_static
        options = seeks_peaks, shares_peaks and checks == presets
        last = strides, tiled(grid, tile), outputs, rule, *encoder, *options
        stages.append((body.scalemul_quantize, (programs, 1, 1), last, tile))

    floats = compiler.pointer(torch.float32)
    buffers = compiler.pointer(torch.int8, 16), floats, floats
    addresses = source_of(request), (buffers,) * len(results)
    passes = tuple(pass_of(*stage, addresses, target) for stage in stages)
    return Job(tuple(result.position for result in results), peaks, passes, seeks_lines)


def _microscaled_job(request: Request, results: list[_Result], target: Target) -> Job:
    recipe, element, size = request.recipe, request.recipe.format.element, request.shape[1:]
    has_ptx, matrix = target.backend == "cuda", Sides(WHOLE, WHOLE)
    transposes = any(result.is_transposed or result.peak_block[0] > 1 for result in results)
    tile = tile_choice.choose_microscaled(size, transposes, len(results))

    floats, codes = compiler.pointer(torch.float32), compiler.pointer(torch.int8, 16)
    buffers = codes, codes, floats, *[floats] * has_global_scale(recipe.format)
    addresses = source_of(request), (buffers,) * len(results)
    peaks, origin, whole, passes = 0, _NO_ORIGIN, None, []
    if has_global_scale(recipe.format):
        given = results[0].given_strides
        whole = Rule(largest_value(element) * LARGEST_E4M3, 0, False, bool(given), True, has_ptx)
        if given:
            origin = _given_origin(given)
        else:
            wide = tile_choice.choose(size, matrix, False)
            stage, origin, peaks = _peak_stage(request, matrix, wide, whole)
            passes.append(pass_of(*stage, addresses, target))

    rule = micro_rule_of(recipe, target, whole)
    covered = _with_padding(size, results) if recipe.is_swizzled else None
    grid, programs = grid_of(request, Sides(tile.rows, tile.columns), transposes, covered)
    outputs = tuple(_micro_output(request, result, tile) for result in results)
    where = strides_of(request.strides, request), tiled(grid, tile), origin, outputs
    arguments = *where, rule, *encoder_of(element, False, target), bool(peaks)
    kernel = microscaled.scalemul_quantize_microscaled
    passes.append(pass_of(kernel, (programs, 1, 1), arguments, tile, addresses, target))
    return Job(tuple(result.position for result in results), peaks, tuple(passes))


def _with_padding(size: Block, results: list[_Result]) -> Sides:
    """The elements that the swizzled scales of every result would stand for."""
    padded = list(size)
    for result in results:
        for axis, side in enumerate(result.scale_block):
            unit = TILE_ROWS if side == 1 else side * TILE_COLUMNS
            padded[axis] = max(padded[axis], ceil_div(size[axis], unit) * unit)
    return Sides(*padded)


def _micro_output(request: Request, result: _Result, tile: Tile) -> MicroOutput:
    per_byte = values_per_byte(request.recipe.format)
    down, across = (min(side, per_byte) for side in result.scale_block)
    rows, columns = result.code_size
    return MicroOutput(
        strides_of(result.code_strides, request),
        size_of(rows // down, columns // across, result.is_transposed),
        Sides(tile.rows // down, tile.columns // across),
        strides_of(result.scale_strides, request),
        Sides(*result.scale_block),
    )


def rule_of(recipe: Recipe, target: Target, is_static: bool = False) -> Rule:
    options = recipe.power_of_two, is_static, recipe.isolates_rows, target.backend == "cuda"
    return Rule(*peak_rule(recipe.format.element), *options)


def micro_rule_of(recipe: Recipe, target: Target, whole: Rule | None = None) -> MicroRule:
    element = recipe.format.element
    step = None if whole else exponent_rule(element, recipe.scale_rule)
    return MicroRule(whole, step, element == "e2m1", recipe.is_swizzled, target.backend == "cuda")


def encoder_of(element: str, is_static: bool, target: Target) -> tuple[Any, Any]:
    """ENCODE and CODEC."""
    if element == "int8":
        return arithmetic.encode_int8, None
    if element == "e2m1" and target.backend == "cuda":
        converts = "nvfp4" in target.features
        return e2m1.encode_by_ptx, e2m1.CONVERTING_PTX if converts else e2m1.COMPUTING_PTX
    if element == "e2m1":
        return e2m1.encode_by_bits, None
    fp8 = FP8_ELEMENTS[element]
    # Only a static scale lets a fnuz element reach the codes above its twin's largest.
    if target.backend == "cuda" and "e4m3" in target.features and not (fp8.is_fnuz and is_static):
        return arithmetic.encode_by_ptx, arithmetic.encoding_ptx(element, fp8)
    return arithmetic.encode_by_bits, element


def _around(block: Block, tile: Tile) -> Sides:
    """The least piece that is both whole blocks and whole tiles."""
    return Sides(max(block[0], tile.rows), max(block[1], tile.columns))


def _preset_stage(
    request: Request, tile: Tile, outputs: tuple[Output, ...], rule: Rule, transposes: bool
) -> _Stage:
    pieces = (grid_of(request, _around(each.scale_block, tile), transposes) for each in outputs)
    grids, counts = zip(*pieces, strict=True)
    arguments = grids, tuple(map(any_size, counts)), outputs, rule
    return body.scalemul_quantize_preset, (max(counts), 1, 1), arguments, tile


def _lines_stage(request: Request, outputs: tuple[Output, ...], rule: Rule) -> _Stage:
    tile = tile_choice.SQUARES
    grid, programs = grid_of(request, Sides(tile.rows, tile.columns), False)
    arguments = strides_of(request.strides, request), tiled(grid, tile), outputs, rule
    return body.scalemul_quantize_line_peaks, (programs, 1, 1), arguments, tile


def _peak_stage(
    request: Request, block: Block, tile: Tile, rule: Rule
) -> tuple[_Stage, Origin, int]:
    """With where it leaves the peaks, and how many numbers that takes."""
    sides = Sides(tile.rows, tile.columns)
    grid, programs = grid_of(request, _around(block, tile), False)
    tiles = [
        ceil_div(min(*each), side)
        for *each, side in zip(grid.sides, request.shape[1:], sides, strict=True)
    ]
    origin, parts, peaks = _peak_origin(request, block, tiles[0] * tiles[1], programs)
    where = strides_of(request.strides, request), grid, sides, Sides(*map(any_size, tiles))
    arguments = *where, origin, Sides(*block), rule
    return (body.scalemul_quantize_peaks, (programs, parts, 1), arguments, tile), origin, peaks


def _given_origin(strides: tuple[int, ...]) -> Origin:
    return Origin(Strides(*map(any_stride, strides)), 1, 1)


def _line_origins(request: Request, results: list[_Result]) -> tuple[list[Origin], int]:
    """With how many numbers they take: for each matrix, its rows' peaks and then its columns'."""
    stack, rows, columns = request.shape
    strides = Strides(any_stride(rows + columns), 1, 1)
    starts = [0 if result.peak_block[0] == 1 else any_size(rows) for result in results]
    return [Origin(strides, 1, 1, start) for start in starts], stack * (rows + columns)


def _peak_origin(
    request: Request, block: Block, tiles: int, pieces: int
) -> tuple[Origin, int, int]:
    """With how many parts a peak has, and how many numbers that makes: [stack, block, part]."""
    stack, rows, columns = request.shape
    most = tile_choice.most_parts(block)
    parts = min(most, tiles, ceil_div(tile_choice.PEAK_PROGRAMS, pieces))
    across = ceil_div(columns, block[1])
    blocks = ceil_div(rows, block[0]) * across
    strides = Strides(*map(any_stride, (blocks * parts, across * parts, parts)))
    return Origin(strides, any_size(parts), most), parts, stack * parts * blocks


def _output(request: Request, result: _Result, origin: Origin, is_preset: bool) -> Output:
    if result.given_strides:
        origin = _given_origin(result.given_strides)
    return Output(
        strides_of(result.code_strides, request),
        size_of(*result.code_size, result.is_transposed),
        Strides(*map(any_stride, result.scale_strides)),
        Sides(*result.peak_block),
        Sides(*result.scale_block),
        origin,
        is_preset,
    )
