"""The problem of joining attention over two sets of keys."""

from dataclasses import dataclass

from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.attention.heads import Heads
from scalemul._selection.problem import OP_ROLES, Problem

MERGE = "merge_attention"
OP_ROLES[MERGE] = ("a",)


@dataclass(frozen=True, kw_only=True)
class MergeProblem(Problem):
    """`a` and `b` are the two outputs, of m tokens and n heads of size k, in one format.

    A launch takes out_a, lse_a, out_b, lse_b, out and lse, and fills the last two, which are
    contiguous. Each lse is FP32 [m, n].
    """

    a: Heads
    b: Heads

    def format_of(self, operand: str) -> TensorFormat:
        return self.signature["a"]

    def __str__(self) -> str:
        sizes = f"M={self.m}, {self.n} heads of {self.k}"
        return f"{self.op}({self.signature}), {sizes}, on {self.target}"
