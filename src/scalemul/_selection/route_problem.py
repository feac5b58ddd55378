"""The problem of choosing each token's experts."""

from dataclasses import dataclass
from typing import ClassVar

from scalemul._selection.problem import Problem

ROUTE = "route"
SCORINGS = ("softmax", "sigmoid")
TINY_SUM = 1e-20  # DeepSeek adds it before renormalizing, so that scores of 0 give weights of 0


@dataclass(frozen=True, kw_only=True)
class RouteProblem(Problem):
    """Each of m tokens takes k of n experts. `a` is the logits [m, n], and `b` means nothing.

    A launch takes logits, correction_bias, weights and ids, and fills the last two: both are
    contiguous [m, k]. `bias_dtype` is the correction bias's.
    """

    OPERANDS: ClassVar[tuple[str, ...]] = ("a",)

    scoring: str = "softmax"
    renormalize: bool = False
    groups: int = 1  # 1 also where every group is kept
    top_groups: int = 1
    scale: float = 1.0

    def __str__(self) -> str:
        choice = f"top {self.k} of {self.n} experts by {self.scoring}"
        limit = f" in {self.top_groups} of {self.groups} groups" * (self.groups > 1)
        return f"{self.op}({self.signature}), M={self.m}, {choice}{limit}, on {self.target}"
