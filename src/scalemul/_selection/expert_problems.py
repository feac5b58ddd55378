"""The problems of the expert ops: a grouped product, and the layer that is made of two."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import TensorFormat
from scalemul._selection.problem import Layout, Problem

GROUPED, GROUPED_K, MOE = "grouped_linear", "grouped_linear_k", "moe"
ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")


def check_activation_name(name: object) -> None:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise FormatError(f"activation is {name!r}; expected one of {', '.join(ACTIVATIONS)}")


@dataclass(frozen=True)
class Activation:
    """What makes one value of a gate and an up.

    swiglu          up * gate * sigmoid(gate)
    geglu           up * gelu(gate), and geglu_tanh with its approximation
    clamped_swiglu  (up + 1) * gate * sigmoid(alpha * gate), with gate <= limit and |up| <= limit
    """

    name: str = "swiglu"
    alpha: float = 1.702
    limit: float = 7.0


@dataclass(frozen=True, kw_only=True)
class GroupedProblem(Problem):
    """`offsets[g]` is where group g ends. One that falls or passes the end is clamped.

    grouped_linear    out[rows of g] = a[rows of g] @ b[g].T + bias[g], and 0 past the last group
    grouped_linear_k  out[g] = a[:, columns of g] @ b[:, columns of g].T
    """

    groups: int
    # The rest is only for the products inside a built-in layer.
    source_rows: int = 0  # if not 0, `a` has this many rows, and `sources` picks the m among them
    activation: Activation | None = None  # b's first n / 2 rows are gates, and `out` is [m, n / 2]
    requantized: TensorFormat | None = None  # `out` is rounded to out_dtype, and stored as this
    zeroes_rest: bool = True  # or the rows past the last group may hold anything
    leads_second: bool = False  # the second product is the next kernel
    follows_first: bool = False  # since the first product, nothing has written but `a`

    def __str__(self) -> str:
        sizes = f"{self.groups} groups, M={self.m} N={self.n} K={self.k}"
        return f"{self.op}({self.signature}), {sizes}, on {self.target}"


@dataclass(frozen=True, kw_only=True)
class MoeProblem(Problem):
    """m tokens of k values go through experts that are n wide inside.

    `b` is the gate and up weight [groups, 2 n, k], and `down` is [groups, k, n] of the same format.
    """

    OPERANDS: ClassVar[tuple[str, ...]] = ("a", "b", "down")

    groups: int  # the local experts
    top_k: int
    down: Layout
    inner_dtype: torch.dtype  # of each product's result
    activation: Activation = Activation()
    act: TensorFormat | None = None  # what the first product's result is quantized to
    down_bias_dtype: torch.dtype | None = None
    first_expert: int = 0  # the id of the first local one
    ids_dtype: torch.dtype = torch.int32
    weights_dtype: torch.dtype = torch.float32  # of the routing weights

    @property
    def slots(self) -> int:
        return self.m * self.top_k

    @property
    def summed(self) -> dict[str, int]:
        return {"K": self.k, "N": self.n}

    def format_of(self, operand: str) -> TensorFormat:
        return self.signature["b" if operand == "down" else operand]

    def __str__(self) -> str:
        layer = f"top {self.top_k} of {self.groups} experts, hidden {self.k}, intermediate {self.n}"
        return f"{self.op}({self.signature}), M={self.m}, {layer}, on {self.target}"
