"""One case's tensors, which every contender gets alike, and a training step on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._tools.bench.experts.settings import SKEWED
from scalemul._tools.bench.experts.workload import drawn_experts, random_values, sorted_slots
from scalemul._tools.bench.settings import WEIGHT_DEVIATION
from scalemul._tools.bench.training.settings import FROZEN, GROUPED, Sizing

Layer = Callable[..., Tensor]  # of x, and then of any offsets


class Products(NamedTuple):
    y: Tensor
    dx: Tensor | None
    dw: Tensor | None


class Workload:
    def __init__(self, case: Sizing, device: torch.device) -> None:
        self.case, self.device = case, device
        self.x = random_values((case.rows, case.k), 1, device).requires_grad_()
        self.dy = random_values((case.rows, case.n), 2, device)
        values = random_values(case.weight_shape, 3, device).mul_(WEIGHT_DEVIATION)
        self.weight = torch.nn.Parameter(values, requires_grad=case.table != FROZEN)
        self.offsets: tuple[Tensor, ...] = ()
        if case.table == GROUPED:
            ids = drawn_experts(case.tokens, case.groups, case.top_k, SKEWED)
            self.offsets = (sorted_slots(ids, case.groups)[1].to(device),)

    def holding_weight(self, module: Any) -> Any:
        module.weight = self.weight
        return module

    def step(self, layer: Layer) -> Products:
        """It leaves the gradients None, so that the next step adds to nothing."""
        try:
            y = layer(self.x, *self.offsets)
            y.backward(self.dy)
            return Products(y.detach(), self.x.grad, self.weight.grad)
        finally:
            self.x.grad = self.weight.grad = None

    def saved_bytes(self, layer: Layer) -> int:
        """What a second micro-batch adds for backward, which leaves out any form of the weight."""
        first = self._saved(layer, self.x)
        second = self._saved(layer, self.x.clone())
        return sum(storage.nbytes() for at, storage in second.items() if at not in first)

    def _saved(self, layer: Layer, x: Tensor) -> dict[int, torch.UntypedStorage]:
        storages = {}

        def note(t: Tensor) -> None:
            storages[t.untyped_storage().data_ptr()] = t.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
            layer(x, *self.offsets)
        return storages
