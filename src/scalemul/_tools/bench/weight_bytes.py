"""What a quantized matrix must take, and what a contender's form of it does take."""

import math
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat, has_global_scale, stored_shape
from scalemul._qtensor import QTensor, scale_shape


def packed_bytes(format: TensorFormat, rows: int, k: int) -> int:
    """The codes and every scale, with no padding."""
    assert format.scale is not None
    scales = math.prod(scale_shape((rows, k), format)) * format.scale.dtype.itemsize
    return math.prod(stored_shape((rows, k), format)) + scales + 4 * has_global_scale(format)


def held_bytes(weight: Any) -> int:
    """The whole of every allocation that it keeps alive."""
    storages = (t.untyped_storage() for t in _tensors_in(weight))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _tensors_in(held: Any) -> list[Tensor]:
    if isinstance(held, Tensor):
        return [held]
    if isinstance(held, QTensor | torch.nn.Module):
        held = vars(held)
    if isinstance(held, dict):
        held = list(held.values())
    return [t for part in held for t in _tensors_in(part)] if isinstance(held, list | tuple) else []
