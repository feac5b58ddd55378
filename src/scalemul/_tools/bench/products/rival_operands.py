"""Operands in the sizes and layouts that other libraries insist on, made before the timing."""

from torch import Tensor
from torch.nn.functional import pad

from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor

SCALE_ALIGNMENT = 4  # FP32 scales in 16 bytes


def padded_activations(x: Tensor, format: TensorFormat, rows: int) -> QTensor:
    """Rows of zeros change no scale of the others."""
    return quantize(pad(x, (0, 0, 0, rows - len(x))), format)


def aligned_rows(scale: Tensor) -> Tensor:
    """A copy in which each row is contiguous and starts on 16 bytes."""
    rows, columns = scale.shape
    return scale.new_zeros(rows, columns + -columns % SCALE_ALIGNMENT)[:, :columns].copy_(scale)


def outer_major(scale: Tensor) -> Tensor:
    """The same for each column."""
    return aligned_rows(scale.T).T
