"""Plans and launches tiled.cu, the TMA and wgmma kernel for batches and prompts."""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels import signatures
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Problem
from scalemul._selection.registry import TUNED, KernelSpec, Launch


@dataclass(frozen=True)
class TileShape:
    tokens: int
    rows: int
    groups: int
    stage_k: int
    store_tokens: int
    store_buffers: int
    turns: int
    blocks_per_sm: int
    wide: int = 1

    @property
    def trades_registers(self) -> bool:
        return self.groups == 2 and self.rows // 128 * (self.tokens // 2 + 32) > 128

    @property
    def threads(self) -> int:
        return self.groups * 128 + (128 if self.trades_registers else 64)

    def shared_bytes(self, stages: int, streamed: bool) -> int:
        stage = (2 * self.tokens + self.rows) * self.stage_k + self.rows + 16
        staging = self.groups * self.store_buffers * self.store_tokens * 128
        gathered = self.tokens * (self.rows + 4) * 4
        return stages * stage + staging if streamed else max(stages * stage, gathered)


@dataclass(frozen=True)
class TiledConfig:
    shape: TileShape
    stages: int
    splits: int
    sharers: int
    band: int
    streamed: bool
    clusters: int
    prefetch_k: int


def _rejects(problem: Problem) -> str | None:
    return product.rejects(problem)


def _configure(problem: Problem) -> TiledConfig:
    tiles = ceil_div(problem.m, 128) * ceil_div(problem.n, 128)
    return TiledConfig(TileShape(128, 128, 2, 128, 128, 1, 1, 1), 4, 1, 1, 8, False, tiles, 0)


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


EXTRA = [""]


def source_for(problem: Problem, config: TiledConfig) -> Source:
    shape = config.shape
    header = product.config_header(
        problem,
        TOKENS=shape.tokens,
        ROWS=shape.rows,
        GROUPS=shape.groups,
        STAGE_K=shape.stage_k,
        STORE_TOKENS=shape.store_tokens,
        STORE_BUFFERS=shape.store_buffers,
        TAKE_TURNS=shape.turns,
        TRADE_REGISTERS=shape.trades_registers,
        THREADS=shape.threads,
        BLOCKS_PER_SM=shape.blocks_per_sm,
        WIDE_LOADS=shape.wide,
    )
    return Source("tiled", EXTRA[0] + header + _wgmma_macro(problem, shape.tokens))


def _build(problem: Problem, config: TiledConfig, device: torch.device) -> Launch:
    driver = product.load_driver()
    shape, (m, n, k) = config.shape, (problem.m, problem.n, problem.k)
    operands = product.ProductArgument(problem, config.prefetch_k)
    tiling = (ctypes.c_int * 5)(
        config.stages, config.splits, config.sharers, config.band, config.streamed
    )
    with driver.on_device(device.index):
        x_box = shape.tokens // config.sharers, 64
        x_map = driver.TensorMap((m, k), problem.a.strides[0], 2, x_box)
        w_map = driver.TensorMap((n, k), problem.b.strides[0], 1, (shape.rows, shape.stage_k))
        y_map = x_map  # a gathered output needs no map, but the argument must be there
        if config.streamed:
            y_map = driver.TensorMap((m, n), problem.out.strides[0], 2, (shape.store_tokens, 64))
    cluster = config.splits * config.sharers
    launcher = driver.Launcher(
        source_for(problem, config),
        device.index,
        [operands.address, ctypes.addressof(tiling), x_map.argument, w_map.argument, y_map.argument],
        grid=(config.clusters, cluster),
        threads=shape.threads,
        shared_bytes=shape.shared_bytes(config.stages, config.streamed),
        cluster=cluster,
    )

    def launch(x: Tensor, w: QTensor, bias: Tensor | None, y: Tensor) -> None:
        with launcher:
            operands.fill(x, w, bias, y)
            x_map.point_at(x.data_ptr())
            w_map.point_at(w.data.data_ptr())
            if tiling[4]:
                y_map.point_at(y.data_ptr())
            launcher.launch()

    launch.launcher = launcher
    return launch


SPEC = KernelSpec(
    name="cuda_tiled",
    op="matmul",
    signatures=signatures.HALF_BY_FP8_BLOCK,
    build=_build,
    rejects=_rejects,
    configure=_configure,
    priority=TUNED,
)
