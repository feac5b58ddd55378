"""One case's tokens, routing and weights, which every contender gets alike."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._tools.bench import timing
from scalemul._tools.bench.experts.settings import SKEWED, Layer
from scalemul._tools.bench.settings import WEIGHT_DEVIATION

Stack = QTensor | Tensor


class Stacks(NamedTuple):
    gate_up: Stack
    down: Stack


class Turn(NamedTuple):
    """One call of the graph."""

    copy: int  # of the weights
    ids: Tensor  # [tokens, top_k], int32


@dataclass(eq=False)
class Workload:
    """`cold_bytes` is the least that a contender reads of an expert, or None for a single turn."""

    layer: Layer
    tokens: int
    routing: str
    cold_bytes: int | None
    device: torch.device

    @property
    def slots(self) -> int:
        return self.tokens * self.layer.top_k

    @functools.cached_property
    def x(self) -> Tensor:
        return random_values((self.tokens, self.layer.hidden), 1, self.device)

    @functools.cached_property
    def h(self) -> Tensor:
        """For the second of two products that are timed alone: a row for each slot."""
        return random_values((self.slots, self.layer.intermediate), 2, self.device)

    @functools.cached_property
    def dy(self) -> Tensor:
        """The gradient of gate and up, for each slot."""
        return random_values((self.slots, 2 * self.layer.intermediate), 3, self.device)

    @functools.cached_property
    def weights(self) -> Tensor:
        return random_values((self.tokens, self.layer.top_k), 4, self.device).float().softmax(1)

    @functools.cached_property
    def _drawn(self) -> Tensor:
        return drawn_experts(self.tokens, self.layer.experts, self.layer.top_k, self.routing)

    @functools.cached_property
    def active(self) -> int:
        """How many experts get a token."""
        return len(self._drawn.unique())

    @functools.cached_property
    def turns(self) -> list[Turn]:
        """The one routing, moved to experts that no other turn reads, until L2 is cold."""
        count = cold_turns(self.active * self.cold_bytes, self.device) if self.cold_bytes else 1
        used, ranks = self._drawn.unique(return_inverse=True)
        everyone = torch.arange(self.layer.experts)
        order = torch.cat([used, everyone[~torch.isin(everyone, used)]])
        places = (divmod(turn, len(order) // self.active) for turn in range(count))
        return [
            Turn(copy, order[shift * self.active + ranks].int().to(self.device))
            for copy, shift in places
        ]


def drawn_experts(tokens: int, experts: int, top_k: int, routing: str) -> Tensor:
    """On the CPU, so that every device gets the same routing."""
    generator = torch.Generator().manual_seed(tokens)
    ranks = torch.randperm(experts, generator=generator) + 1
    popularity = 1 / ranks if routing == SKEWED else torch.ones(experts)
    return torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)


def cold_turns(active_bytes: int, device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return min(math.ceil(timing.COLD_BYTES / active_bytes), timing.MAX_COPIES)


def random_stacks(layer: Layer, format: TensorFormat, device: torch.device) -> Stacks:
    """Every format is made from the same values."""

    def stack(shape: tuple[int, int], seed: int) -> Stack:
        values = random_values((layer.experts, *shape), seed, device).mul_(WEIGHT_DEVIATION)
        return quantize(values, format) if format.scale else values

    gate_up, down = layer.matrices
    return Stacks(stack(gate_up, 5), stack(down, 6))


def sorted_slots(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots in the order of their experts, and where each expert's end, in int32."""
    owners, order = ids.flatten().sort(stable=True)
    everyone = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return order, torch.searchsorted(owners, everyone, right=True, out_int32=True)


def random_values(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
