"""A matrix in the middle of a buffer full of NaN, so that a stray read or write shows.

The buffers are integers and are filled and compared on the CPU. A device only copies them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalemul._tools.verify.cases import View

GUARD = 4096  # elements before and after the matrix, which keeps its alignment
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Guarded:
    buffer: Tensor
    dtype: torch.dtype
    shape: tuple[int, int]
    strides: tuple[int, int]
    start: int

    @property
    def bits(self) -> Tensor:
        return self.buffer.as_strided(self.shape, self.strides, self.start)

    @property
    def matrix(self) -> Tensor:
        return self.buffer.view(self.dtype).as_strided(self.shape, self.strides, self.start)

    def write(self, values: Tensor) -> None:
        rows = self.shape[0] if self.strides[0] else 1
        self.bits[:rows] = values[:rows].view(self.buffer.dtype)

    def copied_to(self, device: torch.device | str) -> "Guarded":
        return replace(self, buffer=self.buffer.to(device, copy=True))


def guarded(rows: int, columns: int, dtype: torch.dtype, view: View) -> Guarded:
    """On the CPU, and not yet filled."""
    row_stride, column_stride, shift = {
        "whole": (columns, 1, 0),
        "slice": (columns + 48, 1, 16),
        "odd": (columns + 3, 1, 1),
        "step": (4 * columns, 2, 0),
        "transposed": (1, rows, 0),
        "expanded": (0, 1, 0),
    }[view]
    extent = (rows - 1) * row_stride + (columns - 1) * column_stride + 1
    buffer = torch.empty(shift + extent + 2 * GUARD, dtype=_INTEGERS[dtype.itemsize])
    return Guarded(buffer, dtype, (rows, columns), (row_stride, column_stride), GUARD + shift)
