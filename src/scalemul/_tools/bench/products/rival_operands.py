"""Operands in the sizes and layouts that other libraries insist on, made before the timing."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor

SCALE_ALIGNMENT = 4  # FP32 scales in 16 bytes


def padded_activations(x: Tensor, format: TensorFormat, rows: int) -> QTensor:
    """Rows of zeros change no scale of the others."""
    return quantize(pad(x, (0, 0, 0, rows - len(x))), format)


def padded_weight(w: QTensor, side: int) -> QTensor:
    """With zeros up to multiples of `side`, which whole scale blocks must fill."""
    n, k = (size + -size % side for size in w.shape)
    if (n, k) == tuple(w.shape):
        return w
    whole = quantize(torch.zeros(n, k, dtype=torch.bfloat16, device=w.device), w.format)
    for own, padded in ((w.data, whole.data), (w.scale, whole.scale)):
        padded[: own.shape[0], : own.shape[1]] = own
    return QTensor(whole.data, whole.scale, w.format, global_scale=w.global_scale)


def aligned_rows(scale: Tensor) -> Tensor:
    """A copy in which each row is contiguous and starts on 16 bytes."""
    rows, columns = scale.shape
    return scale.new_zeros(rows, columns + -columns % SCALE_ALIGNMENT)[:, :columns].copy_(scale)


def outer_major(scale: Tensor) -> Tensor:
    """The same for each column."""
    return aligned_rows(scale.T).T
