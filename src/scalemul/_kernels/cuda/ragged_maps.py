"""How TMA sees a stack of weights: always in five dimensions, of which the group is outermost.

A gated weight gets one for its two halves, placed so that a box lands with gates and ups in turn.
"""

from typing import Any

from scalemul._formats.tiles import TILE_SIDE
from scalemul._kernels.cuda import product
from scalemul._selection.expert_problems import GroupedProblem

_UNUSED = (1, 16, 1)
FETCHED_BYTES = 256  # experts stream from memory, a row's 128 bytes at a time


def weight_map(driver: Any, problem: GroupedProblem, tile: Any) -> Any:
    halves, side, stride = 2 if problem.activation else 1, TILE_SIDE, problem.b.strides[0]
    n, rows = problem.n // halves, tile.rows // halves
    k, columns = (size // product.codes_per_byte(problem) for size in (problem.k, tile.stage_k))
    # Each is a size, a stride and the box's side.
    groups = problem.groups, problem.b.stack_stride or 16, 1
    half, bands = (halves, n * stride, halves), (n // side, side * stride, rows // side)
    if product.is_prepared(problem):
        inner = (k // side, side**2, columns // side), bands, half, (side**2, 1, side**2)
    elif problem.activation and tile.gate_side == side:
        inner = bands, half, (side, stride, side), (k, 1, columns)
    else:
        inner = _UNUSED, half, (n, stride, rows), (k, 1, columns)
    shape, strides, box = zip(groups, *inner, strict=True)
    is_swizzled = not product.is_prepared(problem)
    return driver.TensorMap(shape, strides[:-1], 1, box, is_swizzled, FETCHED_BYTES)
