"""widen.cu and exact_rows.cu, which run before and after the BF16 product of cuda_widened."""

from collections.abc import Callable

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.microscaling import E8M0_BIAS
from scalemul._kernels.cuda import product, stored, transpose
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Problem

# A BF16 product is exact under any scale of the weight if the token's blocks that are not zero have
# scales from 2^-56 to 2^64. Gradients are far more often tiny than huge, so MX tokens are lifted.
LIFT = 48
LOWEST_EXPONENT, HIGHEST_EXPONENT = -56 - LIFT, 64 - LIFT
STRIP_SPANS = 4
MAX_SHARERS = 16  # blocks that divide a flagged row; each costs every call a little


def widen_source(problem: Problem) -> Source:
    a, is_turned = problem.a, transpose.is_turned(problem.a)
    if is_turned:
        is_aligned = transpose.has_whole_words(a, problem.m)
    else:
        is_aligned = a.strides[1] == 1 and (a.row_alignment(1) | problem.k) % 8 == 0
    return stored.source_for(
        "widen",
        problem.target,
        {"Operand": stored.matrix_type(problem.signature["a"], a.packing)},
        IS_TURNED=is_turned,
        IS_ALIGNED=is_aligned,
        STRIP_SPANS=STRIP_SPANS,
        LOWEST_SCALE=E8M0_BIAS + LOWEST_EXPONENT,
        HIGHEST_SCALE=E8M0_BIAS + HIGHEST_EXPONENT,
        LIFT=LIFT,
    )


def build_widen(
    problem: Problem, padded_k: int, device: torch.device
) -> Callable[[QTensor], tuple[Tensor, int]]:
    """It gives a BF16 matrix whose first M rows are the tokens, and the address of the flags.

    These lie in further rows, since a second allocation would show in a short call's host time.
    """
    m, spans = problem.m, ceil_div(problem.k, stored.SPAN)
    if transpose.is_turned(problem.a):
        blocks = transpose.tile_count(m, problem.k)
    else:
        blocks = ceil_div(m * ceil_div(spans, STRIP_SPANS), stored.WARPS)
    matrices = [stored.MatrixArgument(problem.a, m, problem.k)]
    source = widen_source(problem)
    launch = stored.launcher(source, problem.target, device, (blocks, 1), matrices, "2Qq")
    rows, flags_offset = m + ceil_div(m * spans, 2 * padded_k), 2 * m * padded_k

    def widen(a: QTensor) -> tuple[Tensor, int]:
        x = a.data.new_empty(rows, padded_k, dtype=torch.bfloat16)
        address = x.data_ptr()
        launch(a, address, address + flags_offset, padded_k)
        return x, address + flags_offset

    return widen


def exact_rows_source(problem: Problem, inner: Problem) -> Source:
    types = {
        "A": stored.matrix_type(problem.signature["a"], problem.a.packing),
        "B": stored.matrix_type(inner.signature["b"], inner.b.packing),
        "Output": product.C_TYPES[problem.out_dtype],
        "Bias": product.C_TYPES[problem.bias_dtype or problem.out_dtype],
    }
    return stored.source_for("exact_rows", problem.target, types)


def build_exact_rows(
    problem: Problem, inner: Problem, device: torch.device
) -> Callable[[QTensor, QTensor, Tensor | None, Tensor, int], None]:
    """It reads `a` as `problem` has it, and `b` as the BF16 product, `inner`, does."""
    target, groups, y_stride = problem.target, ceil_div(problem.m, 32), problem.out.strides[0]
    to_fill_the_card = ceil_div(2 * target.processors, groups)
    grid = groups, min(to_fill_the_card, ceil_div(problem.n, stored.THREADS), MAX_SHARERS)
    matrices = [
        stored.MatrixArgument(problem.a, problem.m, problem.k),
        stored.MatrixArgument(inner.b, inner.n, inner.k),
    ]
    source = exact_rows_source(problem, inner)
    launch = stored.launcher(source, target, device, grid, matrices, "4Q2q")

    def exact_rows(a: QTensor, b: QTensor, bias: Tensor | None, y: Tensor, flags: int) -> None:
        global_scale = 0 if b.global_scale is None else b.global_scale.data_ptr()
        bias_at, bias_stride = (0, 0) if bias is None else (bias.data_ptr(), bias.stride(0))
        launch(a, b, flags, global_scale, bias_at, y.data_ptr(), bias_stride, y_stride)

    return exact_rows
