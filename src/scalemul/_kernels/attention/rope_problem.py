"""The problem of rotating queries and keys, and of writing keys and values to their caches."""

from dataclasses import dataclass

import torch

from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.attention.heads import Heads, has_row_scales
from scalemul._selection.problem import OP_ROLES, Layout, Problem

ROPE = "rope"
STYLES = ("neox", "interleaved")
OP_ROLES[ROPE] = ("q", "kv")


@dataclass(frozen=True)
class CacheWrite:
    v: Heads
    k_cache: Heads
    v_cache: Heads
    page_size: int
    slots_dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class RopeProblem(Problem):
    """`a` is q [m, n, k], and `b` is the keys [m, kv_heads, k], which have q's format.

    A launch takes positions, q, k, cos_sin, v, k_cache, v_cache, slots, q_out and k_out. It fills
    the last two, which are contiguous or, if `inplace`, q and k. With no `write`, the four before
    them are None.
    """

    a: Heads
    b: Heads
    kv_heads: int
    width: int  # of the part of each head that turns
    style: str
    inplace: bool
    positions_dtype: torch.dtype
    table: Layout  # cos_sin's
    table_dtype: torch.dtype
    write: CacheWrite | None

    @property
    def has_row_scales(self) -> bool:
        """Whether the write makes the caches' scales. Any others it only reads."""
        return has_row_scales(self.signature["kv"])

    def format_of(self, operand: str) -> TensorFormat:
        return self.signature["q"]

    def __str__(self) -> str:
        heads = f"{self.n}+{self.kv_heads} heads of {self.k}"
        turn = f"{self.style} over {self.width}" + " in place" * self.inplace
        pages = f", into pages of {self.write.page_size}" if self.write else ""
        return f"{self.op}({self.signature}), M={self.m}, {heads}, {turn}{pages}, on {self.target}"
