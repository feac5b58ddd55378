"""transpose.cu, which makes a microscaled operand of a backward product contiguous along K."""

from collections.abc import Callable

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import stored_shape
from scalemul._kernels.cuda import stored
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Layout, Problem

TILE_ROWS = 128  # as in turned_tile.cuh
# A copy moves `b` twice more, which only a product that is not waiting for `b` can afford.
MIN_TOKENS = 128


def is_turned(layout: Layout) -> bool:
    """Whether it is contiguous down its rows, and not along K."""
    return layout.strides[0] == 1 and layout.strides[1] != 1


def has_whole_words(layout: Layout, rows: int) -> bool:
    """For a turned operand."""
    return (layout.alignment | layout.strides[1] | rows) % 4 == 0


def tile_count(rows: int, k: int) -> int:
    return ceil_div(rows, TILE_ROWS) * ceil_div(k, stored.SPAN)


def why_not_worth_it(problem: Problem) -> str | None:
    if is_turned(problem.b) and problem.m < MIN_TOKENS and not problem.batch_invariant:
        return (
            f"b is contiguous along N, and M is {problem.m}; it needs {MIN_TOKENS} or more to "
            "repay a transposing copy"
        )
    return None


def _rows(problem: Problem, role: str) -> int:
    return problem.m if role == "a" else problem.n


def source_for(problem: Problem, role: str) -> Source:
    types = {"Operand": stored.matrix_type(problem.signature[role])}
    is_aligned = has_whole_words(getattr(problem, role), _rows(problem, role))
    return stored.source_for("transpose", problem.target, types, IS_ALIGNED=is_aligned)


def build(
    problem: Problem, role: str, padded_k: int, device: torch.device
) -> Callable[[QTensor], QTensor]:
    """Zeros fill each row up to `padded_k`, the end of its last block. The scales are shared."""
    rows = _rows(problem, role)
    width = stored_shape((rows, padded_k), problem.signature[role])[1]
    matrix = stored.MatrixArgument(getattr(problem, role), rows, problem.k)
    source, grid = source_for(problem, role), (tile_count(rows, problem.k), 1)
    copy = stored.launcher(source, problem.target, device, grid, [matrix], "Qq")

    def along_k(q: QTensor) -> QTensor:
        codes = q.data.new_empty(rows, width)
        copy(q, codes.data_ptr(), width)
        return q._with_parts(codes, q.scale, q.global_scale)

    return along_k
