"""QTensor, and the invariants that kernels rely on."""

import scalemul._qtensor.pytrees  # noqa: F401 - registers them
from scalemul._qtensor.checks import check_intact, check_tensor, refuse_non_finite_codes
from scalemul._qtensor.grid import row_slices, scale_shape
from scalemul._qtensor.repacked import PREPARED, STANDARD, SWIZZLED
from scalemul._qtensor.scales import held_scale
from scalemul._qtensor.stacks import flattened, matrix_at
from scalemul._qtensor.tensor import QTensor, _fill, assemble

__all__ = [
    "PREPARED",
    "STANDARD",
    "SWIZZLED",
    "QTensor",
    "_fill",
    "assemble",
    "check_intact",
    "check_tensor",
    "flattened",
    "held_scale",
    "matrix_at",
    "refuse_non_finite_codes",
    "row_slices",
    "scale_shape",
]
