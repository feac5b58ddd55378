"""Adds up each token's rows of the experts' results, by their routing weights."""

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.experts.layer import Combine
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import INT64
from scalemul._kernels.triton.passes import launcher, variant_of
from scalemul._selection.expert_problems import MoeProblem

WARPS = 2
THREAD_BYTES = 16  # of each row
MOST_IN_FLIGHT = 16  # rows; a larger top_k takes several rounds


def columns_for(problem: MoeProblem) -> int:
    return WARPS * problem.target.lanes * THREAD_BYTES // problem.inner_dtype.itemsize


def variant_for(problem: MoeProblem) -> compiler.Variant:
    return variant_of(
        "experts.combine",
        problem.target,
        WARPS,
        compiler.pointer(problem.inner_dtype, 16),
        compiler.pointer(torch.int32),
        compiler.pointer(problem.weights_dtype),
        INT64,
        INT64,
        compiler.pointer(problem.out_dtype, problem.out.alignment),
        *map(compiler.stride, problem.out.strides),
        compiler.size(problem.k),
        problem.top_k,
        min(problem.top_k, MOST_IN_FLIGHT),
        columns_for(problem),
    )


def build(problem: MoeProblem, device: torch.device) -> Combine:
    """`y` must be contiguous and aligned, as a new tensor is."""
    programs = problem.m * ceil_div(problem.k, columns_for(problem))
    launch = launcher(variant_for(problem), (programs, 1, 1), device)
    sizes = *problem.out.strides, problem.k

    def combine(y: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
        inputs = y.data_ptr(), positions.data_ptr(), weights.data_ptr()
        launch(*inputs, *weights.stride(), out.data_ptr(), *sizes)

    return combine
