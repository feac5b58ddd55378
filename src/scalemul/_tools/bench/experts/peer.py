"""What the peers share: each runs the layer's two products alone, on rows placed beforehand."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._ops.quantize import quantize
from scalemul._tools.bench.accuracy import RIVAL_TOLERANCE
from scalemul._tools.bench.experts.contender import ExpertContender, Way
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Workload, sorted_slots
from scalemul._tools.bench.products.peers import Peer

PDL = {"PDL off": False, "PDL on": True}  # programmatic dependent launch


class Placement(NamedTuple):
    """Where a form keeps the slots of one turn."""

    rows: int  # padding included
    positions: Tensor  # [slots]: each slot's row
    counts: Tensor  # [experts]: each one's slots


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None


Product = Callable[[Any, Tensor, bool], object]  # (weight, out, whether to use PDL)


class ProductPeer(ExpertContender):
    role = "peer"
    library: Peer  # its dense self, which knows if it is installed
    formats: tuple[str, ...]

    def enters(self, layer: Layer) -> bool:
        return layer.format.name in self.formats

    @abc.abstractmethod
    def place(self, form: str, ids: Tensor, experts: int) -> Placement: ...

    @abc.abstractmethod
    def product(
        self, form: str, weight: Any, a: Operand, ids: Tensor, placement: Placement
    ) -> Product:
        """`a` has a row for each token, or one for each slot; it is not yet placed."""

    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        layer, inputs = work.layer, [self._operand(work.x), self._operand(work.h)]
        placements = [self.place(form, turn.ids, layer.experts) for turn in work.turns]
        products = [
            [self.product(form, w, a, ids, placed) for w, a in zip(copies[0], inputs, strict=True)]
            for (_, ids), placed in zip(work.turns, placements, strict=True)
        ]
        last = placements[-1]  # the turns differ only in their experts, so all have as many rows

        def call(pdl: bool, turn: int) -> list[Tensor]:
            outs = [work.x.new_empty(last.rows, n) for n, _ in layer.matrices]
            weights = copies[work.turns[turn].copy]
            for product, weight, out in zip(products[turn], weights, outs, strict=True):
                product(weight, out, pdl)
            return outs

        def check(results: list[Tensor], oracles: Oracles) -> float:
            by_slot = [result[last.positions] for result in results]
            for result in results:  # as `check` does, for the next output in this memory
                result.fill_(torch.nan)
            return max(
                oracles.product(index, layer.format, self.act).check(y, RIVAL_TOLERANCE)
                for index, y in enumerate(by_slot)
            )

        return {
            f"{form}, {name}": Way(functools.partial(call, pdl), check) for name, pdl in PDL.items()
        }

    def _operand(self, t: Tensor) -> Operand:
        if self.act is None:
            return Operand(t, None)
        q = quantize(t, self.act)
        return Operand(q.data.contiguous(), q.scale.contiguous())


def packed(ids: Tensor, experts: int, multiple: int = 1) -> Placement:
    """One expert after another, each padded to a multiple of rows."""
    counts = ids.flatten().bincount(minlength=experts)
    padded = counts + -counts % multiple
    return _placement(ids, int(padded.sum()), padded.cumsum(0) - padded, counts)


def spaced(ids: Tensor, experts: int, multiple: int) -> Placement:
    """Each expert has room for the busiest one's rows, padded to a multiple."""
    counts = ids.flatten().bincount(minlength=experts)
    room = (most := int(counts.max())) + -most % multiple
    return _placement(ids, experts * room, torch.arange(experts, device=ids.device) * room, counts)


def _placement(ids: Tensor, rows: int, starts: Tensor, counts: Tensor) -> Placement:
    order, ends = sorted_slots(ids, len(counts))
    shifts = starts - (ends - counts)
    return Placement(rows, order.argsort() + shifts[ids.flatten().long()], counts)


def placed(t: Tensor, placement: Placement) -> Tensor:
    """The rows of `t`, each token's once for each of its slots, with zeros as padding."""
    source = t.view(torch.uint8) if t.itemsize == 1 else t  # PyTorch does not index FP8 everywhere
    repeats = len(placement.positions) // len(t)
    out = source.new_zeros(placement.rows, source.shape[1])
    for choice in range(repeats):
        out[placement.positions[choice::repeats]] = source
    return out.view(t.dtype)


def row_labels(labels: Tensor, placement: Placement, padding: int) -> Tensor:
    """For each row, in int32: the label of the slot that it holds."""
    out = labels.new_full((placement.rows,), padding, dtype=torch.int32)
    out[placement.positions] = labels.flatten().int()
    return out
