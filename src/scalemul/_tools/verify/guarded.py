"""A matrix or a stack in the middle of a buffer full of NaN, so that a stray read or write shows.

The buffers are integers and are filled and compared on the CPU. A device only copies them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalemul._tools.verify.cases import Gaps, View

GUARD = 4096  # elements before and after the matrix, which keeps its alignment
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Guarded:
    buffer: Tensor
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @property
    def bits(self) -> Tensor:
        return self.buffer.as_strided(self.shape, self.strides, self.start)

    @property
    def matrix(self) -> Tensor:
        return self.buffer.view(self.dtype).as_strided(self.shape, self.strides, self.start)

    def write(self, values: Tensor) -> None:
        rows = self.shape[-2] if self.strides[-2] else 1
        self.bits[..., :rows, :] = values[..., :rows, :].view(self.buffer.dtype)

    def copied_to(self, device: torch.device | str) -> "Guarded":
        return replace(self, buffer=self.buffer.to(device, copy=True))


def bits_of(t: Tensor) -> Tensor:
    return t.view(_INTEGERS[t.itemsize])


def guarded(shape: Sequence[int], dtype: torch.dtype, view: View) -> Guarded:
    """On the CPU, and not yet filled. In a stack with gaps, more lie between the matrices."""
    *stack, rows, columns = shape
    if isinstance(view, Gaps):
        row_stride, column_stride, shift = columns + view.between_rows, 1, view.before
        gap = view.before
    else:
        row_stride, column_stride, shift, gap = {
            "whole": (columns, 1, 0, 0),
            "slice": (columns + 48, 1, 16, 16 * (columns + 48)),
            "odd": (columns + 3, 1, 1, 1),
            "step": (4 * columns, 2, 0, 4 * rows * columns),
            "transposed": (1, rows, 0, 0),
            "expanded": (0, 1, 0, 0),
        }[view]
    extent = (rows - 1) * row_stride + (columns - 1) * column_stride + 1
    stack_stride = max(rows * row_stride, columns * column_stride) + gap
    extent += (math.prod(stack) - 1) * stack_stride
    buffer = torch.empty(shift + extent + 2 * GUARD, dtype=_INTEGERS[dtype.itemsize])
    strides = (stack_stride,) * len(stack) + (row_stride, column_stride)
    return Guarded(buffer, dtype, tuple(shape), strides, GUARD + shift)
