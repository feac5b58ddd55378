"""Holds a step's products to float64, so that a wrong one gets no time."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._qtensor import QTensor
from scalemul._tools.bench.accuracy import Oracle, WrongResultError
from scalemul._tools.bench.training.workload import Products, Workload

NAMES = "the output", "the input's gradient", "the weight's gradient"


class Orientations(NamedTuple):
    """A tensor as it is multiplied when its last axis is summed, and when the one before is."""

    along: QTensor | Tensor
    down: QTensor | Tensor


class Operands(NamedTuple):
    x: Orientations
    weight: Orientations
    dy: Orientations


class StepOracle:
    """Of a stack it takes the first and the last group with rows, the least and the largest."""

    def __init__(self, work: Workload, operands: Operands) -> None:
        x, weight, dy = operands
        self._count = 3 if work.weight.requires_grad else 2
        self._samples: list[tuple[int, int | slice, Oracle]] = []
        for group, rows in _sampled_groups(work).items():
            w, w_down = (
                _part(t, slice(group, group + 1))[0] if work.offsets else t for t in weight
            )
            oracles = [
                (rows, Oracle(_part(x.along, rows), w)),
                (rows, Oracle(_part(dy.along, rows), w_down.T)),
            ]
            self._samples += [(index, *pair) for index, pair in enumerate(oracles)]
            if work.weight.requires_grad:
                oracle = Oracle(_part(dy.down, rows).T, _part(x.down, rows).T)
                self._samples.append((2, group if work.offsets else slice(None), oracle))

    def check(self, products: Products, tolerance: float) -> float:
        """Returns the largest relative error."""
        found, errors = [], []
        for name, product in zip(NAMES[: self._count], products, strict=False):
            if product is None or not product.isfinite().all():
                raise WrongResultError(f"{name} is missing, or holds NaN or Inf")
            found.append(product)
        for index, part, oracle in self._samples:
            try:
                errors.append(oracle.check(found[index][part], tolerance))
            except WrongResultError as wrong:
                raise WrongResultError(f"{NAMES[index]}: {wrong}") from None
        return max(errors)


def _sampled_groups(work: Workload) -> dict[int, slice]:
    ends = work.offsets[0].tolist() if work.offsets else [work.case.rows]
    spans = enumerate(itertools.pairwise([0, *ends]))
    groups = {group: slice(start, end) for group, (start, end) in spans if end > start}
    least, *_, largest = 2 * sorted(groups, key=lambda g: groups[g].stop - groups[g].start)
    return {group: groups[group] for group in (min(groups), max(groups), least, largest)}


def _part(t: QTensor | Tensor, rows: slice) -> Tensor:
    """FP32 holds a code times its scale far closer than any tolerance."""
    part = t.narrow(0, rows.start, rows.stop - rows.start)
    return part if isinstance(part, Tensor) else part.dequantize(torch.float32)
