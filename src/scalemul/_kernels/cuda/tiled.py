"""Builds and launches tiled.cu, the TMA and wgmma kernel for batches and prompts."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels import signatures
from scalemul._kernels.cuda import product, tile_choice
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.tile_choice import TiledConfig
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction, infer_instruction
from scalemul._targets.table import GPUS

BAND = 8
MIN_PREFETCH_K = 256
SLAB_COLUMNS = 64  # 16-bit elements across TMA's widest swizzle


class Tiling(NamedTuple):
    """The Tiling of tile_schedule.cuh, which explains the fields."""

    stages: int
    splits: int
    sharers: int
    streamed: int
    loaded_tokens: int
    band: int
    token_tiles: int
    row_groups: int
    split_blocks: int
    long_splits: int
    last_token: int


def tiling_for(problem: Problem, config: TiledConfig) -> Tiling:
    # A sharer's half of x must start where the swizzle does, every 8 rows.
    tokens = problem.m if config.sharers == 1 else ceil_div(problem.m, 16) * 16
    return Tiling(
        config.tile.stages(problem.target, config.resident, config.streamed),
        config.splits,
        config.sharers,
        config.streamed,
        min(tokens, config.tile.tokens),
        BAND,
        *config.tile_counts(problem),
        *divmod(product.k_blocks(problem), config.splits),
        max(0, problem.m - config.tile.tokens),
    )


def _wgmma_macro(problem: Problem, tokens: int) -> str:
    """The instruction names each accumulator register, so its text depends on the tile's width."""
    count = tokens // 2
    element = "bf16" if problem.signature["a"].dtype == torch.bfloat16 else "f16"
    sums = ",".join(f"%{i}" for i in range(count))
    weights = ",".join(f"%{count + i}" for i in range(4))
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(count))
    inputs = ",".join(f'"r"(a[{i}])' for i in range(4))
    return (
        f"#define WGMMA(d, a, b) asm volatile("
        f'"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{element}.{element} '
        f'{{{sums}}}, {{{weights}}}, %{count + 4}, 1, 1, 1, 0;" : {outputs} : {inputs}, "l"(b))\n'
    )


def source_for(problem: Problem, config: TiledConfig) -> Source:
    macro = _wgmma_macro(problem, config.tile.tokens)
    return product.source_for("tiled", problem, config.tile.constants(), macro)


def _instruction(problem: Problem, config: TiledConfig) -> Instruction | None:
    x, w, tile = problem.signature["a"], problem.signature["b"], config.tile
    sizes = tile.rows, tile.tokens, tile.stage_k
    return infer_instruction(problem.target, w, x, tile=sizes, warps=4 * tile.groups)


def _rejects(problem: Problem) -> str | None:
    if (found := problem.target.shared_memory) < (needed := GPUS["sm_90"].shared_memory):
        return f"its tiles need {needed >> 10} KiB of shared memory, not {found >> 10}"
    return product.rejects(problem)


def _build(problem: Problem, config: TiledConfig, device: torch.device) -> Launch:
    driver = product.load_driver()
    tile, tiling = config.tile, tiling_for(problem, config)
    m, n, k = problem.m, problem.n, problem.k
    # Only short tiles wait on memory, so only they gain from a long prefetch.
    prefetch_k = product.PREFETCH_BYTES // (n * config.splits) if tile.tokens <= 64 else 0
    operands = product.ProductArgument(
        problem, max(prefetch_k, MIN_PREFETCH_K), w_read_once=m <= 256
    )
    with driver.on_device(device.index):
        x_box = tiling.loaded_tokens // config.sharers, SLAB_COLUMNS
        x_map = driver.TensorMap((m, k), problem.a.strides[0], 2, x_box)
        w_map = driver.TensorMap((n, k), problem.b.strides[0], 1, (tile.rows, tile.stage_k))
        y_map = x_map  # a gathered output needs no map, but the argument must be there
        if config.streamed:
            y_box = tile.store_tokens, SLAB_COLUMNS
            y_map = driver.TensorMap((m, n), problem.out.strides[0], 2, y_box)
    clusters = tiling.token_tiles * tiling.row_groups
    if config.streamed:
        clusters = min(clusters, problem.target.processors * config.resident // config.cluster)

    def fill(x: Tensor, w: QTensor, bias: Tensor | None, y: Tensor) -> None:
        operands.fill(x, w, bias, y)
        x_map.point_at(x.data_ptr())
        w_map.point_at(w.data.data_ptr())
        if config.streamed:
            y_map.point_at(y.data_ptr())

    return driver.Launcher(
        source_for(problem, config),
        device.index,
        [
            operands.bytes,
            (ctypes.c_int * len(tiling))(*tiling),
            x_map.bytes,
            w_map.bytes,
            y_map.bytes,
        ],
        fill,
        grid=(clusters, config.cluster),
        threads=tile.threads,
        shared_bytes=tile.shared_bytes(tiling.stages, config.streamed),
        cluster=config.cluster,
    )


SPEC = KernelSpec(
    name="cuda_tiled",
    op="matmul",
    signatures=signatures.HALF_BY_FP8_BLOCK,
    traits=product.TRAITS | {"features": ("wgmma", "tma")},
    rejects=_rejects,
    configure=tile_choice.choose,
    candidates=tile_choice.candidates_to_time,
    instruction=_instruction,
    build=_build,
    priority=TUNED,
)
