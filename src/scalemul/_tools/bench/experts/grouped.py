"""`grouped_linear` and `torch._grouped_mm` on the layer's first product, and on its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.grouped import grouped_linear
from scalemul._ops.queries import select_kernel
from scalemul._selection.expert_problems import GROUPED, GROUPED_K
from scalemul._tools.bench.accuracy import CONTRACT, RIVAL_TOLERANCE
from scalemul._tools.bench.experts.contender import BF16, ExpertContender, Role, Way
from scalemul._tools.bench.experts.layers import prepared_for
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Stacks, Workload, sorted_slots


class TorchRows(ExpertContender):
    name, label = "grouped_mm", "torch._grouped_mm"
    role: Role = "pytorch"
    op, products = GROUPED, 1
    format: TensorFormat | None = BF16
    tolerance = RIVAL_TOLERANCE

    def multiply(self, a: Tensor, b: Any, offsets: Tensor) -> Tensor:
        return torch._grouped_mm(a, b.mT, offsets)

    def kernel(self, a: Tensor, b: Any, offsets: Tensor) -> str:
        return self.label

    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        layer = work.layer
        orders, offsets = zip(
            *(sorted_slots(t.ids, layer.experts) for t in work.turns), strict=True
        )
        rows = [work.x[order // layer.top_k] for order in orders]

        def call(turn: int) -> Tensor:
            return self.multiply(rows[turn], copies[work.turns[turn].copy][0], offsets[turn])

        def check(y: Tensor, oracles: Oracles) -> float:
            by_slot = y[orders[-1].argsort()]
            y.fill_(torch.nan)
            return oracles.product(0, self.format_in(layer), None).check(by_slot, self.tolerance)

        return {self.kernel(rows[0], copies[0][0], offsets[0]): Way(call, check)}


class Rows(TorchRows):
    """On BF16 weights, or with no `format` on the layer's."""

    role, tolerance = "ours", CONTRACT
    ragged = "rows"

    def __init__(self, kernel: str | None, format: TensorFormat | None = BF16) -> None:
        self._kernel, self.format = kernel, format
        self.name = "scalemul" + f":{kernel}" * bool(kernel) + "/quantized" * (format is None)
        self.label = f"ragged {self.ragged}, {format or 'quantized'}"
        self.label += f", {kernel} forced" * bool(kernel)

    def enters(self, layer: Layer) -> bool:
        return self.format is not None or layer.format != BF16

    def load(self, stacks: Stacks) -> Any:
        return [prepared_for(stacks.gate_up, self._kernel)]

    def multiply(self, a: Tensor, b: Any, offsets: Tensor) -> Tensor:
        return grouped_linear(a, b, offsets, ragged=self.ragged, kernel=self._kernel)

    def kernel(self, a: Tensor, b: Any, offsets: Tensor) -> str:
        self.multiply(a, b, offsets).fill_(torch.nan)  # passes over a kernel that does not load
        return select_kernel(self.op, a=a, b=b, offsets=offsets, kernel=self._kernel).kernel


class TorchGradient(TorchRows):
    op, products = GROUPED_K, 0

    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        order, offsets = sorted_slots(work.turns[-1].ids, work.layer.experts)
        dy, x = work.dy[order].T, work.x[order // work.layer.top_k].T

        def check(dw: Tensor, oracles: Oracles) -> float:
            return oracles.gradient().check(dw.flatten(0, 1), self.tolerance)

        return {self.kernel(dy, x, offsets): Way(lambda _: self.multiply(dy, x, offsets), check)}


class Gradient(TorchGradient, Rows):
    ragged = "k"
