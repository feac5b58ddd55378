"""`route`, and the same in eager PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._ops.queries import select_kernel
from scalemul._ops.route import route
from scalemul._selection.route_problem import ROUTE
from scalemul._tools.bench.accuracy import Sample, sampled_rows
from scalemul._tools.bench.experts.contender import ExpertContender, Role, Way
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Workload

GROUPED_ROUTE = "route, grouped"
GROUPS, TOP_GROUPS, SCALE = 8, 4, 2.5  # as in DeepSeek-V3
TOLERANCE = 1e-5  # all is FP32

Router = Callable[[Tensor, int, Tensor], tuple[Tensor, Tensor]]  # (logits, top_k, bias)


def eager_softmax(logits: Tensor, top_k: int, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax over the chosen logits is the renormalized one, in two kernels."""
    chosen, ids = logits.topk(top_k)
    return chosen.softmax(1), ids


def eager_grouped(logits: Tensor, top_k: int, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(1, (GROUPS, -1))
    merits = biased.topk(2).values.sum(2)
    losers = merits.topk(GROUPS - TOP_GROUPS, largest=False, sorted=False).indices
    biased.scatter_(1, losers[..., None].expand(-1, -1, biased.shape[2]), -torch.inf)
    ids = biased.flatten(1).topk(top_k).indices
    weights = scores.gather(1, ids)
    return weights * (SCALE / weights.sum(1, keepdim=True)), ids


EAGER: dict[str, Router] = {ROUTE: eager_softmax, GROUPED_ROUTE: eager_grouped}


class EagerRouter(ExpertContender):
    name, label, products = "eager", "eager PyTorch", 0
    role: Role = "pytorch"
    repeats = 16  # a call is shorter than the gap between two replays

    def __init__(self, op: str) -> None:
        self.op = op

    def enters(self, layer: Layer) -> bool:
        size, rest = divmod(layer.experts, GROUPS)
        return self.op == ROUTE or (size >= 2 and not rest and layer.top_k <= TOP_GROUPS * size)

    def choose(self, logits: Tensor, top_k: int, bias: Tensor) -> tuple[Tensor, Tensor]:
        return EAGER[self.op](logits, top_k, bias)

    def kernel(self, logits: Tensor, top_k: int, bias: Tensor) -> str:
        return self.label

    def ways(self, form: str, copies: Sequence[Any], work: Workload) -> dict[str, Way]:
        layer, generator = work.layer, torch.Generator().manual_seed(0)
        logits = torch.randn(work.tokens, layer.experts, generator=generator).to(work.device)
        bias = torch.randn(layer.experts, generator=generator).mul_(0.1).to(work.device)

        def spread(weights: Tensor, ids: Tensor) -> Tensor:
            """A weight for every expert, so that the order of the choices does not count."""
            return weights.new_zeros(len(ids), layer.experts).scatter_add_(1, ids.long(), weights)

        @functools.cache
        def oracle() -> Sample:
            sample = logits[sampled_rows(work.tokens, work.device)].double()
            return Sample(work.tokens, spread(*EAGER[self.op](sample, layer.top_k, bias.double())))

        def check(chosen: tuple[Tensor, Tensor], oracles: Oracles) -> float:
            weights, ids = chosen
            is_an_expert = (ids >= 0) & (ids < layer.experts)  # another would fault the scatter
            found = spread(weights.where(is_an_expert, torch.nan), ids * is_an_expert)
            weights.fill_(torch.nan)
            return oracle().check(found, TOLERANCE)

        kernel = self.kernel(logits, layer.top_k, bias)
        return {kernel: Way(lambda _: self.choose(logits, layer.top_k, bias), check)}


class Route(EagerRouter):
    name, role = "scalemul", "ours"

    def __init__(self, op: str) -> None:
        self.op = self.label = op

    def choose(self, logits: Tensor, top_k: int, bias: Tensor) -> tuple[Tensor, Tensor]:
        return route(logits, top_k, **self._options(bias))

    def kernel(self, logits: Tensor, top_k: int, bias: Tensor) -> str:
        self.choose(logits, top_k, bias)[0].fill_(torch.nan)  # passes over one that does not load
        return select_kernel(ROUTE, a=logits, top_k=top_k, **self._options(bias)).kernel

    def _options(self, bias: Tensor) -> dict[str, Any]:
        if self.op == ROUTE:
            return {"renormalize": True}
        groups = {"groups": GROUPS, "top_groups": TOP_GROUPS, "correction_bias": bias}
        return {"scoring": "sigmoid", "renormalize": True, "scale": SCALE, **groups}
