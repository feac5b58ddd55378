"""Plans and launches ragged_tiled.cu and ragged_tiled8.cu, the grouped TMA and wgmma kernels."""

import ctypes
from dataclasses import replace
from typing import Any

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import NAMED_FORMATS
from scalemul._kernels.cuda import (
    product,
    ragged_choice,
    ragged_product,
    tile_launch,
    tiled,
    tiled8,
)
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.ragged_maps import weight_map
from scalemul._kernels.cuda.ragged_tiles import RaggedTile, RaggedTile8, copies_x, x_box
from scalemul._selection.expert_problems import GROUPED, GroupedProblem
from scalemul._selection.spec import Launch

MAX_X_STRIDE_BYTES = 2**32 - 1
_ENCODERS = {NAMED_FORMATS["fp8_group"]: "ToE4m3", NAMED_FORMATS["int8_group"]: "ToInt8"}


def requantizes(problem: GroupedProblem) -> bool:
    """A tile of 256 rows makes one whole group of 128 for each token."""
    return problem.requantized in _ENCODERS and problem.n % 256 == 0


def _rejects(problem: GroupedProblem) -> str | None:
    if reason := ragged_product.rejects(problem) or tile_launch.rejects(problem):
        return reason
    if problem.out_dtype.itemsize != 2:
        return f"its output is {problem.out_dtype}, and it writes only 16-bit ones"
    if problem.out.row_alignment(2) < 16 or problem.n % 8:
        return "the output's rows do not start and end on 16 bytes"
    if problem.groups > 1 and not problem.b.stack_stride:
        return "b is one matrix, expanded"
    x_bytes = problem.a.strides[0] * problem.signature["a"].dtype.itemsize
    tiles = ragged_product.most_token_tiles(problem, 32) * ceil_div(problem.n, 64)
    if x_bytes > MAX_X_STRIDE_BYTES or tiles > product.MAX_EXTENT:
        return "a's rows must lie less than 4 GiB apart, and the tiles be fewer than 2^31"
    return None


def source_for(problem: GroupedProblem, tile: RaggedTile | RaggedTile8) -> Source:
    if isinstance(tile, RaggedTile):
        widths = f"#define WIDTHS {', '.join(map(str, tile.widths))}"
        lines = *tiled.config_lines(problem, tile, tile.widths), widths
        return tile_launch.source_for("ragged_tiled", problem, tile, *lines)
    encoder = _ENCODERS[problem.requantized] if problem.requantized else "ToE4m3"
    lines = (
        *tiled8.config_lines(problem, tile.rows // tile.halves),
        f"using Encoder = struct {encoder};",
    )
    return tile_launch.source_for("ragged_tiled8", problem, tile, *lines)


def tiling_for(problem: GroupedProblem, tile: Any) -> tile_launch.Tiling:
    return tile_launch.Tiling(
        stages=tile.memory(problem).stages(problem.target, tile.blocks_per_sm, streamed=True),
        splits=1,
        sharers=tile.sharers,
        streamed=True,
        loaded_tokens=min(problem.m, x_box(tile.tokens)),
        band=tile_launch.BAND,
        token_tiles=ragged_product.most_token_tiles(problem, tile.tokens),
        row_groups=ceil_div(problem.n, tile.rows * tile.sharers),
        split_blocks=product.k_blocks(problem),
        long_splits=0,
        last_token=0,
    )


def _build(problem: GroupedProblem, tile: Any, device: torch.device) -> Launch:
    driver, tiling = product.load_driver(), tiling_for(problem, tile)
    operands, width = ragged_product.StackArgument(problem), ragged_product.y_width(problem)
    has_x_map, x_bytes = not copies_x(problem, tile.tokens), problem.signature["a"].dtype.itemsize
    with driver.on_device(device.index):
        x_map = w_map = weight_map(driver, problem, tile)  # the argument must be there
        if has_x_map:
            box = tiling.loaded_tokens, tile_launch.SLAB_BYTES // x_bytes
            x_map = driver.TensorMap((problem.m, problem.k), problem.a.strides[:1], x_bytes, box)
        y_stride = width if problem.requantized else problem.out.strides[0]
        y_map = driver.TensorMap((problem.m, width), [y_stride], 2, tile.store_box)

    def fill(*arguments: Any) -> None:
        x_at, w_at, y_at = operands.fill(*arguments)
        if has_x_map:
            x_map.point_at(x_at)
        w_map.point_at(w_at)
        y_map.point_at(y_at)

    clusters = problem.target.processors * tile.blocks_per_sm // tile.sharers
    maps = x_map.bytes, w_map.bytes, y_map.bytes
    return driver.Launcher(
        source_for(problem, tile),
        device.index,
        [operands.bytes, (ctypes.c_int * len(tiling))(*tiling), *maps],
        fill,
        grid=(min(clusters, tiling.token_tiles * tiling.row_groups), tile.sharers),
        cluster=tile.sharers,
        threads=tile.threads,
        shared_bytes=tile.memory(problem).total(tiling.stages, streamed=True),
    )


_SHARED: dict[str, Any] = {
    "op": GROUPED,
    "rejects": _rejects,
    "build": _build,
    "_reads_tiles": False,
}

SPEC = replace(
    tiled.SPEC,
    configure=ragged_choice.choose,
    candidates=ragged_choice.tiles_for,
    instruction=lambda problem, tile: tiled.instruction_of(problem, tile, tile.tokens),
    **_SHARED,
)
SPEC8 = replace(
    tiled8.SPEC,
    configure=ragged_choice.choose8,
    candidates=ragged_choice.tiles8_for,
    instruction=lambda problem, tile: tiled8.instruction_of(problem, tile.rows // tile.halves),
    **_SHARED,
)
