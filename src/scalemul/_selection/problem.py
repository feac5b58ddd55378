"""What a kernel is asked to do, with no tensor in it."""

from dataclasses import dataclass

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._targets import Target

MAX_ALIGNMENT = 16


@dataclass(frozen=True)
class Layout:
    """How a matrix lies in memory."""

    strides: tuple[int, int]  # in elements
    alignment: int = MAX_ALIGNMENT  # the power of two, up to 16, that divides its address
    block_offset: tuple[int, int] = (0, 0)  # where it starts inside its first scale block

    def row_alignment(self, itemsize: int) -> int:
        """The alignment that every row has."""
        return alignment_of(self.alignment | self.strides[0] * itemsize)


def alignment_of(address: int) -> int:
    address |= MAX_ALIGNMENT
    return address & -address


@dataclass(frozen=True)
class Problem:
    """out[m, n] = a[m, k] @ b.T + bias[n]. Here `b` is [n, k], as a weight is stored."""

    op: str
    signature: FormatSignature
    target: Target
    m: int
    n: int
    k: int
    a: Layout
    b: Layout
    out: Layout
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None

    def __str__(self) -> str:
        return f"{self.op}({self.signature}), M={self.m} N={self.n} K={self.k}, on {self.target}"
