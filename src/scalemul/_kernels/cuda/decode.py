"""Plans and launches decode.cu, the mma.sync kernel for a few tokens."""

from dataclasses import dataclass

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._kernels import signatures
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._selection.problem import Problem
from scalemul._selection.registry import TUNED, KernelSpec, Launch

MAX_TOKENS = 16
DEPTH = 2  # slices that a warp has in flight


@dataclass(frozen=True)
class DecodeConfig:
    tokens: int
    rows: int  # of the weight, for one block
    warps: int
    slice_k: int  # what a warp loads at once
    blocks_per_sm: int
    prefetch_k: int

    def __str__(self) -> str:
        return f"{self.rows} rows to a block, K split among {self.warps} warps"


def _rejects(problem: Problem) -> str | None:
    if reason := product.rejects(problem):
        return reason
    if problem.m > MAX_TOKENS:
        return f"M is {problem.m}, and it takes at most {MAX_TOKENS}"
    return None


def _configure(problem: Problem) -> DecodeConfig:
    """Spreads the weight over as many warps as the card holds at once, each with its loads out."""
    row_tiles_per_sm = ceil_div(problem.n, 16) / problem.target.processors
    is_short = row_tiles_per_sm <= 2
    tokens, rows = 8 if problem.m <= 8 else 16, 16
    if tokens == 8:
        warps, slice_k = 16 if is_short else 8, 64
    elif row_tiles_per_sm <= 4:  # 16 tokens take twice the registers, so half the warps fit
        warps, slice_k = 8 if is_short else 4, 128
    else:  # taller blocks read x half as often
        rows, warps, slice_k = 32, 4, 64
    prefetch_k = max(product.PREFETCH_BYTES // problem.n, problem.k // 4 if is_short else 512)
    return DecodeConfig(tokens, rows, warps, slice_k, 2 if is_short else 4, prefetch_k)


def source_for(problem: Problem, config: DecodeConfig) -> Source:
    header = product.config_header(
        problem,
        TOKENS=config.tokens,
        ROWS=config.rows,
        WARPS=config.warps,
        SLICE_K=config.slice_k,
        DEPTH=DEPTH,
        BLOCKS_PER_SM=config.blocks_per_sm,
    )
    return Source("decode", header)


def _build(problem: Problem, config: DecodeConfig, device: torch.device) -> Launch:
    driver = product.load_driver()
    operands = product.ProductArgument(problem, config.prefetch_k, w_read_once=True)
    return driver.Launcher(
        source_for(problem, config),
        device.index,
        [operands.bytes],
        operands.fill,
        grid=(ceil_div(problem.n, config.rows), 1),
        threads=config.warps * 32,
    )


SPEC = KernelSpec(
    name="cuda_decode",
    op="matmul",
    signatures=signatures.HALF_BY_FP8_BLOCK,
    build=_build,
    rejects=_rejects,
    configure=_configure,
    priority=TUNED + 1,
)
