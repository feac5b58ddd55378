"""restore.cu, which copies a prepared weight into the standard layout for kernels that need it."""

import functools
import math
import warnings

import torch

from scalemul._errors import KernelLoadError
from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import (
    TensorFormat,
    block_of,
    is_microscaled,
    stored_shape,
    transposed,
)
from scalemul._formats.tiles import TILE_SIDE
from scalemul._kernels.cuda import product, stored, transpose
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import PREPARED, QTensor, assemble
from scalemul._qtensor.repacked import fits_tiles
from scalemul._selection.expert_problems import GROUPED, GroupedProblem, MoeProblem
from scalemul._selection.plan import Plan
from scalemul._selection.problem import Problem, whole_layout
from scalemul._selection.restoring import Restore
from scalemul._targets import Target
from scalemul._targets.table import GPUS
from scalemul._targets.target import why_too_old

BLOCK_BYTES = 1024  # of each of a block's 16 rows


def source_for(format: TensorFormat, target: Target) -> Source:
    return stored.source_for(
        "restore",
        target,
        {"Operand": stored.matrix_type(format, PREPARED)},
        BLOCK_BYTES=BLOCK_BYTES,
        HAS_BYTE_SCALES=is_microscaled(format),
    )


def _is_built_for(target: Target) -> bool:
    row = GPUS.get(target.name)
    return bool(row and row.backend == "cuda" and not why_too_old(target, "cuda", row.first_cuda))


def restorer(plan: Plan, role: str, device: torch.device) -> Restore | None:
    """None leaves the operand to PyTorch."""
    if getattr(plan._asked, role).packing != PREPARED:
        return None
    problem, format = plan.problem, plan.problem.format_of(role)
    *stack, n, k = _shape_of(problem, role)
    if is_transposed := transpose.is_turned(getattr(problem, role)):
        format, n, k = transposed(format), k, n
    fits = fits_tiles(format, n, k) and max(math.prod(stack) * n, k) <= product.MAX_EXTENT
    if not fits or (stack and is_transposed) or not _is_built_for(problem.target):
        return None
    try:
        return _build(format, (*stack, n, k), is_transposed, problem.target, device)
    except KernelLoadError as error:
        _warn_once(str(error))
        return None


def _shape_of(problem: Problem, role: str) -> tuple[int, ...]:
    if role == "a":
        return problem.m, problem.k
    if isinstance(problem, MoeProblem):
        return problem.groups, *(
            (2 * problem.n, problem.k) if role == "b" else (problem.k, problem.n)
        )
    if isinstance(problem, GroupedProblem) and problem.op == GROUPED:
        return problem.groups, problem.n, problem.k
    return problem.n, problem.k


@functools.cache
def _warn_once(cause: str) -> None:
    message = f"scalemul cannot load restore.cu, so PyTorch unpacks prepared weights: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _build(
    format: TensorFormat,
    shape: tuple[int, ...],
    is_transposed: bool,
    target: Target,
    device: torch.device,
) -> Restore:
    """For the matrix in the tiles, of which the operand may be the `.T`. A stack is a tall one."""
    rows, n, k = shape[:-1], math.prod(shape[:-1]), shape[-1]
    assert format.scale is not None
    width, scale_dtype = stored_shape((n, k), format)[1], format.scale.dtype
    blocks = k // block_of(format)[1] if is_microscaled(format) else 0
    grid = n // TILE_SIDE * ceil_div(width, BLOCK_BYTES), 1
    matrices = [stored.MatrixArgument(whole_layout(format, n, k), n, k)]
    launch = stored.launcher(source_for(format, target), target, device, grid, matrices, "2Q")

    def restore(q: QTensor) -> QTensor:
        tiles, scale = q._held
        data = tiles.new_empty(*rows, width, dtype=format.dtype)
        if blocks:
            scale = tiles.new_empty(*rows, blocks, dtype=scale_dtype)
        launch(q, data.data_ptr(), scale.data_ptr())
        if is_transposed:
            data, scale = data.T, scale.T
        return assemble(data, scale, q.format, (0, 0), q.global_scale)

    return restore
