"""Plans and launches the portable kernel, which takes any shape and any stride."""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels import signatures
from scalemul._kernels.triton.operands import Bias, Matrix, Scales
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Problem
from scalemul._selection.registry import PORTABLE, KernelSpec, Launch

BAND = 8
SUM_ROWS = 512
SPLITS = (1, 2, 4, 8)
MIN_SPLIT_K = 512  # a shorter split does not pay for the kernel that adds the splits up


@dataclass(frozen=True)
class PortableConfig:
    tokens: int
    rows: int
    tile_k: int
    warps: int
    stages: int
    splits: int

    def __str__(self) -> str:
        split = f", K split {self.splits} ways" * (self.splits > 1)
        return f"tiles of {self.tokens} tokens x {self.rows} rows{split}"


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _rejects(problem: Problem) -> str | None:
    if problem.target.backend == "other":
        return f"needs a GPU, not {problem.target}"
    if not _has_triton():
        return "Triton is not installed"
    if (
        problem.target.name in ("sm_70", "sm_72", "sm_75")
        and problem.signature["a"].element == "bf16"
    ):
        return f"BF16 needs sm_80 or later, not {problem.target}"
    return None


def _configure(problem: Problem) -> PortableConfig:
    scale, itemsize = problem.signature["b"].scale, problem.signature["a"].dtype.itemsize
    target = problem.target
    tile_k = min(128 if itemsize == 2 else 32, scale.block[1] if scale else 64)
    # A second set of accumulators holds each block's product, which bounds the tile.
    tokens = min(max(16, 1 << (problem.m - 1).bit_length()), 256 // itemsize)
    rows, warps, stages, programs_per_sm = 64, 4, 4 if tokens <= 64 else 3, 2
    if tokens == 16:  # memory-bound, so it wants many small programs with their loads in flight
        is_short = problem.n <= 32 * target.processors
        rows, warps, stages, programs_per_sm = (32, 2, 5, 4) if is_short else (64, 4, 4, 8)
    stage_bytes = tile_k * (tokens * itemsize + rows * problem.signature["b"].dtype.itemsize)
    stages = max(1, min(stages, target.shared_memory // stage_bytes - 1))

    tiles = ceil_div(problem.m, tokens) * ceil_div(problem.n, rows)
    room = min(target.processors * programs_per_sm // tiles, problem.k // MIN_SPLIT_K)
    splits = max(count for count in SPLITS if count <= max(room, 1))
    return PortableConfig(tokens, rows, tile_k, warps, stages, splits)


def _constants(problem: Problem, config: PortableConfig) -> dict[str, Any]:
    from scalemul._kernels.triton import steps

    scale = problem.signature["b"].scale
    block_rows, block_k = scale.block if scale else (config.rows, config.tile_k)
    row_offset, k_offset = problem.b.block_offset
    has_ptx = problem.target.backend == "cuda" and problem.signature["a"].dtype.itemsize == 2
    return {
        "STEP": steps.widen_dot_scale if scale else steps.plain_dot,
        "WIDEN": steps.widen_by_ptx if has_ptx else steps.widen_by_bits,
        "TOKENS": config.tokens,
        "ROWS": config.rows,
        "TILE_K": config.tile_k,
        "BAND": BAND,
        "BLOCK_ROWS": block_rows,
        "BLOCK_K": block_k,
        "ONE_SCALE": block_rows % config.rows == 0 and row_offset % config.rows == 0,
        "RAGGED_K": problem.k % config.tile_k != 0 or k_offset != 0,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }


def _build(problem: Problem, config: PortableConfig, device: torch.device) -> Launch:
    from scalemul._kernels.triton import body

    m, n, k = problem.m, problem.n, problem.k
    row_offset, k_offset = problem.b.block_offset
    early_start = problem.target.name == "sm_90"
    overlap = {"EARLY_START": early_start, "enable_fp_fusion": True} | (
        {"launch_pdl": True} if early_start else {}
    )
    constants = _constants(problem, config) | overlap
    tiles = ceil_div(m, config.tokens) * ceil_div(n, config.rows)
    multiply = body.scalemul_portable[tiles, config.splits]
    sum_splits = body.scalemul_sum_splits[m, ceil_div(n, SUM_ROWS)]

    def launch(a: Tensor, b: QTensor | Tensor, bias: Tensor | None, out: Tensor) -> None:
        x, y = Matrix(a, *problem.a.strides), Matrix(out, *problem.out.strides)
        addend = None if bias is None else Bias(bias, bias.stride(0))
        if isinstance(b, QTensor):
            # Bytes, because not every target can so much as load an FP8 type.
            w = Matrix(b.data.view(torch.int8), *problem.b.strides)
            scales = Scales(Matrix(b.scale, *b.scale.stride()), row_offset)
        else:
            w, scales = Matrix(b, *problem.b.strides), None
        with torch.cuda.device_of(out):
            if config.splits == 1:
                multiply(x, w, scales, addend, y, m, n, k, k_offset, **constants)
                return
            parts = out.new_empty((config.splits * m, n), dtype=torch.float32)
            multiply(x, w, scales, None, Matrix(parts, n, 1), m, n, k, k_offset, **constants)
            sum_splits(parts, addend, y, m, n, SPLITS=config.splits, ROWS=SUM_ROWS, **overlap)

    return launch


SPEC = KernelSpec(
    name="triton",
    op="matmul",
    signatures=signatures.WEIGHT_ONLY | signatures.DENSE,
    build=_build,
    rejects=_rejects,
    configure=_configure,
    priority=PORTABLE,
)
