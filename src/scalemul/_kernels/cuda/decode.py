"""Plans and launches decode.cu, the mma.sync kernel for a few tokens."""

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

MAX_TOKENS = 16


@dataclass(frozen=True)
class DecodeConfig:
    tokens: int
    rows: int
    warps: int
    slice_k: int
    depth: int
    blocks_per_sm: int
    prefetch_k: int


def _rejects(problem: Problem) -> str | None:
    if reason := product.rejects(problem):
        return reason
    if problem.m > MAX_TOKENS:
        return f"M is {problem.m}, and it takes at most {MAX_TOKENS}"
    return None


def _configure(problem: Problem) -> DecodeConfig:
    return DecodeConfig(8 if problem.m <= 8 else 16, 32, 8, 64, 2, 2, 2048)


def source_for(problem: Problem, config: DecodeConfig) -> Source:
    header = product.config_header(
        problem,
        TOKENS=config.tokens,
        ROWS=config.rows,
        WARPS=config.warps,
        SLICE_K=config.slice_k,
        DEPTH=config.depth,
        BLOCKS_PER_SM=config.blocks_per_sm,
    )
    return Source("decode", header)


def _build(problem: Problem, config: DecodeConfig, device: torch.device) -> Launch:
    driver = product.load_driver()
    operands = product.ProductArgument(problem, config.prefetch_k)
    launcher = driver.Launcher(
        source_for(problem, config),
        device.index,
        [operands.address],
        grid=(ceil_div(problem.n, config.rows), ceil_div(problem.m, config.tokens)),
        threads=config.warps * 32,
    )

    def launch(x: Tensor, w: QTensor, bias: Tensor | None, y: Tensor) -> None:
        with launcher:
            operands.fill(x, w, bias, y)
            launcher.launch()

    return launch


SPEC = KernelSpec(
    name="cuda_decode",
    op="matmul",
    signatures=signatures.HALF_BY_FP8_BLOCK,
    build=_build,
    rejects=_rejects,
    configure=_configure,
    priority=TUNED + 1,
)
