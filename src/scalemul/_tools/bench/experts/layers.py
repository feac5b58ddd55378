"""The whole layer: scalemul's, and one in eager PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from scalemul._formats.tensor_format import TensorFormat, is_microscaled
from scalemul._ops.moe import moe
from scalemul._ops.prepare import prepare
from scalemul._ops.queries import select_kernel
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import kernel_override, requested_kernel
from scalemul._tools.bench.accuracy import CONTRACT, RIVAL_TOLERANCE
from scalemul._tools.bench.experts.contender import BF16, ExpertContender, Role, Way
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Stack, Stacks, Workload
from scalemul._tools.bench.invariance import INVARIANT, invariantly

TWO_PRODUCTS = 2 * CONTRACT
REQUANTIZED = 2e-2  # the least error in h may tip an 8-bit code, which then moves by a 16th


def prepared_for(stack: Stack, kernel: str | None) -> Stack:
    """As stored if a forced kernel would only copy it back."""
    with kernel_override(requested_kernel(kernel)):
        return prepare(stack) if isinstance(stack, QTensor) else stack


class Moe(ExpertContender):
    role: Role = "ours"

    def __init__(self, kernel: str | None = None, act: TensorFormat | None = None) -> None:
        self._kernel, self.act = kernel, act
        self.name = "scalemul" + f":{kernel}" * bool(kernel) + "+act" * bool(act)
        self.label = "moe" + f", act={act}" * bool(act) + f", {kernel} forced" * bool(kernel)

    def enters(self, layer: Layer) -> bool:
        is_fp8 = layer.format.element.startswith("e4m3") and not is_microscaled(layer.format)
        return self.act is None or is_fp8

    def load(self, stacks: Stacks) -> Any:
        return stacks if self.act else [prepared_for(stack, self._kernel) for stack in stacks]

    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        x, weights, act, kernel = work.x, work.weights, self.act, self._kernel

        def call(turn: int) -> Tensor:
            copy, ids = work.turns[turn]
            gate_up, down = copies[copy]
            return moe(x, gate_up, down, weights, ids, act=act, kernel=kernel)

        def check(out: Tensor, oracles: Oracles) -> float:
            oracle = oracles.layer(self.format_in(work.layer), act)
            return oracle.check(out, REQUANTIZED if act else TWO_PRODUCTS)

        call(0).fill_(torch.nan)  # a kernel that does not load is passed over by its first call
        gate_up, down = copies[0]
        plan = select_kernel(
            "moe", a=x, b=gate_up, down=down, ids=work.turns[0].ids, act=act, kernel=kernel
        )
        return {plan.kernel: Way(call, check)}


class InvariantMoe(Moe):
    def __init__(self, act: TensorFormat | None) -> None:
        super().__init__(None, act)
        self.name, self.label = self.name + INVARIANT, "moe, invariant" + ", act" * bool(act)

    def load(self, stacks: Stacks) -> Any:
        return invariantly(super().load)(stacks)

    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        ways = invariantly(super().ways)(form, copies, work)
        return {kernel: Way(invariantly(way.call), way.check) for kernel, way in ways.items()}


class MoeInOtherFormat(Moe):
    role = "baseline"

    def __init__(self, format: TensorFormat) -> None:
        super().__init__()
        self.name, self.label, self.format = f"scalemul/{format}", f"moe on {format}", format


class EagerLayer(ExpertContender):
    """What a user who does not quantize would write. It reads nothing on the host."""

    name, label, role, format = "eager_bf16", "eager BF16", "pytorch", BF16

    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        x, weights, top_k = work.x, work.weights, work.layer.top_k
        everyone = torch.arange(work.layer.experts, dtype=torch.int32, device=x.device)
        counting = torch.arange(work.slots, device=x.device)

        def call(combine: Callable[[Tensor, Tensor], Tensor], turn: int) -> Tensor:
            copy, ids = work.turns[turn]
            gate_up, down = copies[copy]
            owners, order = ids.flatten().sort()
            offsets = torch.searchsorted(owners, everyone, right=True, out_int32=True)
            rows = x.index_select(0, order // top_k)
            gate, up = torch._grouped_mm(rows, gate_up.mT, offsets).chunk(2, 1)
            y = torch._grouped_mm(silu(gate).mul_(up), down.mT, offsets)
            y = y.index_select(0, torch.empty_like(order).scatter_(0, order, counting))
            return combine(y.view(len(x), top_k, -1), weights.to(y.dtype))

        def check(out: Tensor, oracles: Oracles) -> float:
            return oracles.layer(BF16, None).check(out, RIVAL_TOLERANCE)

        return {name: Way(functools.partial(call, way), check) for name, way in _COMBINES.items()}


_COMBINES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "bmm": lambda y, weights: torch.bmm(weights[:, None], y)[:, 0],
    "sum": lambda y, weights: y.mul_(weights[..., None]).sum(1),
}
