"""Builds and launches the portable `merge_attention`."""

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.attention import merge_reference, rows
from scalemul._kernels.attention.merge_problem import MERGE, MergeProblem
from scalemul._kernels.attention.rows import VECTOR_BYTES, RowsConfig
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import INT32, INT64
from scalemul._kernels.triton.demands import TRAITS, padded
from scalemul._kernels.triton.passes import launcher, variant_of
from scalemul._selection.spec import PORTABLE, KernelSpec, Launch

WARPS = 4
MOST_COLUMNS = 512  # a longer row takes several rounds


def _columns(problem: MergeProblem) -> int:
    return min(padded(problem.k), MOST_COLUMNS)


def _configure(problem: MergeProblem) -> RowsConfig:
    """A thread gets one vector of each side, or at most one row."""
    threads, row_bytes = (
        WARPS * problem.target.lanes,
        _columns(problem) * problem.out_dtype.itemsize,
    )
    return RowsConfig(threads * VECTOR_BYTES // max(row_bytes, VECTOR_BYTES), WARPS)


def _programs(problem: MergeProblem, config: RowsConfig) -> int:
    return ceil_div(problem.m, config.rows) * rows.programs_in_band(problem.m, problem.n, config)


def _rejects(problem: MergeProblem) -> str | None:
    config = _configure(problem)
    return rows.why_too_many(_programs(problem, config), problem.n, config)


def variant_for(problem: MergeProblem, config: RowsConfig) -> compiler.Variant:
    sides, lse = (problem.a, problem.b), compiler.pointer(torch.float32)
    return variant_of(
        "attention.merge",
        problem.target,
        config.warps,
        *(compiler.pointer(problem.out_dtype, side.alignment) for side in sides),
        lse,
        lse,
        compiler.pointer(problem.out_dtype, problem.out.alignment),
        lse,
        *[INT64] * 4,
        *(rows.described(rows.strides_of(side)) for side in sides),
        INT64,
        INT32,
        INT32,
        problem.k,
        config.rows,
        _columns(problem),
    )


def _build(problem: MergeProblem, config: RowsConfig, device: torch.device) -> Launch:
    launch = launcher(variant_for(problem, config), (_programs(problem, config), 1, 1), device)
    sizes = problem.m, problem.n, rows.programs_in_band(problem.m, problem.n, config)
    rest = rows.strides_of(problem.a), rows.strides_of(problem.b), *sizes

    def merge(
        out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
    ) -> None:
        addresses = [t.data_ptr() for t in (out_a, out_b, lse_a, lse_b, out, lse)]
        launch(*addresses, *lse_a.stride(), *lse_b.stride(), *rest)

    return merge


SPEC = KernelSpec(
    name="triton",
    op=MERGE,
    signatures=merge_reference.SPEC.signatures,
    traits=TRAITS,
    rejects=_rejects,
    configure=_configure,
    candidates=lambda problem: rows.configs_around(_configure(problem)),
    build=_build,
    priority=PORTABLE,
)
