"""A case's results in float64, on sampled rows of its last turn."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.quantize import quantize
from scalemul._tools.bench.accuracy import Sample, in_float64, sampled_rows
from scalemul._tools.bench.experts.workload import Stack, Stacks, Workload


class Oracles:
    """Works each out once, since contenders share them. An `act` must scale each row alone."""

    def __init__(self, work: Workload, stacks: Callable[[TensorFormat], Stacks]) -> None:
        self._work, self._stacks = work, stacks
        self._known: dict[tuple[object, ...], Sample] = {}

    def layer(self, format: TensorFormat, act: TensorFormat | None) -> Sample:
        if (key := ("layer", format, act)) not in self._known:
            work, stacks = self._work, self._stacks(format)
            tokens = sampled_rows(work.tokens, work.device)
            owners = work.turns[-1].ids[tokens].flatten()
            x = work.x[tokens].repeat_interleave(work.layer.top_k, 0)
            gate, up = _products(x, act, stacks.gate_up, owners).chunk(2, 1)
            y = _products((silu(gate) * up).bfloat16(), act, stacks.down, owners)
            weighted = y.unflatten(0, (len(tokens), -1)) * work.weights[tokens, :, None]
            self._known[key] = Sample(work.tokens, weighted.sum(1))
        return self._known[key]

    def product(self, index: int, format: TensorFormat, act: TensorFormat | None) -> Sample:
        """The first, of `x`, or the second, of `h`; with a row for each slot, unsorted."""
        if (key := (index, format, act)) not in self._known:
            work = self._work
            slots = sampled_rows(work.slots, work.device)
            rows = work.h[slots] if index else work.x[slots // work.layer.top_k]
            owners = work.turns[-1].ids.flatten()[slots]
            exact = _products(rows, act, self._stacks(format)[index], owners)
            self._known[key] = Sample(work.slots, exact)
        return self._known[key]

    def gradient(self) -> Sample:
        """Of the gate and up weights, with the experts one under the other."""
        if (key := ("gradient",)) not in self._known:
            work, n = self._work, self._work.dy.shape[1]
            rows = sampled_rows(work.layer.experts * n, work.device)
            is_its_own = work.turns[-1].ids.reshape(-1, 1) == rows // n
            by_slot = work.dy[:, rows % n].double() * is_its_own
            by_token = by_slot.unflatten(0, (work.tokens, -1)).sum(1)
            self._known[key] = Sample(work.layer.experts * n, by_token.T @ work.x.double())
        return self._known[key]


def _products(rows: Tensor, act: TensorFormat | None, stack: Stack, owners: Tensor) -> Tensor:
    """Each row times its own expert."""
    owners, order = owners.sort()
    values = in_float64(quantize(rows, act) if act else rows)[order]
    experts, counts = (t.tolist() for t in owners.unique_consecutive(return_counts=True))
    parts = [
        part @ in_float64(stack.narrow(0, expert, 1))[0].T
        for expert, part in zip(experts, values.split(counts), strict=True)
    ]
    return torch.cat(parts)[order.argsort()]
