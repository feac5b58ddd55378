"""What the expert suites know of a contender."""

import abc
import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from scalemul._formats.tensor_format import TensorFormat, as_format
from scalemul._qtensor import QTensor
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Stacks, Workload

BF16 = as_format("bf16")

# Ours get ratios against the faster peer with the same `act`, against PyTorch, and against each
# baseline, which is scalemul on another format.
Role = Literal["ours", "peer", "pytorch", "baseline"]


class Way(NamedTuple):
    call: Callable[[int], Any]  # from the number of a turn to its output
    check: Callable[[Any, Oracles], float]  # of the last turn's output; gives its relative error


class ExpertContender(abc.ABC):
    name: str  # its key in a case
    label: str
    role: Role
    op = "moe"
    products = 2  # how many of the layer's two weights it reads
    repeats = 1  # of its turns in a graph
    format: TensorFormat | None = None  # of its weights, unless that is the layer's
    act: TensorFormat | None = None  # in which it multiplies the activations

    def enters(self, layer: Layer) -> bool:
        return True

    def format_in(self, layer: Layer) -> TensorFormat:
        return self.format or layer.format

    def load(self, stacks: Stacks) -> Any:
        """The weights as it wants them."""
        return stacks[: self.products]

    def duplicate(self, weights: Any) -> Any:
        return [
            w._with_parts(*copy.deepcopy(w._parts)) if isinstance(w, QTensor) else copy.deepcopy(w)
            for w in weights
        ]

    def extend(self, copies: list[Any], work: Workload) -> None:
        """Adds copies of the loaded weights until each turn has its own."""
        copies += [self.duplicate(copies[0]) for _ in range(len(copies), work.turns[-1].copy + 1)]

    def forms(self, layer: Layer, tokens: int) -> list[str]:
        """Each compiles apart from the others, and may fail alone."""
        return [self.label]

    @abc.abstractmethod
    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        """By name. Of all its forms' ways, the fastest right one counts."""
