"""The layers that are timed: PyTorch's in BF16, ours, and torchao's."""

import dataclasses
import importlib
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from scalemul import nn
from scalemul._ops import quantize_eager
from scalemul._ops.quantize import quantize
from scalemul._ops.queries import supports
from scalemul._selection.expert_problems import GROUPED, GROUPED_K
from scalemul._selection.support import Support
from scalemul._tools.bench.accuracy import CONTRACT, RIVAL_TOLERANCE
from scalemul._tools.bench.training.oracle import Operands, Orientations
from scalemul._tools.bench.training.report import BF16, torchao_name
from scalemul._tools.bench.training.workload import Layer, Workload
from scalemul._training.recipes import Role, quantizing

TORCHAO_RECIPES = {"fp8_tensor": "tensorwise", "fp8_row": "rowwise"}
# Against the operands before quantizing, which alone is 0.04, or 0.06 with e5m2.
TORCHAO_TOLERANCE = 0.1


@dataclass(frozen=True)
class Contender:
    """PyTorch's own layer, in BF16."""

    ours: ClassVar[bool] = False
    tolerance: ClassVar[float] = RIVAL_TOLERANCE

    @property
    def name(self) -> str:
        return BF16

    def layer(self, work: Workload) -> Layer:
        if work.offsets:
            return lambda x, offsets: torch._grouped_mm(x, work.weight.mT, offsets)
        return _linear(work)

    def operands(self, work: Workload) -> Operands:
        """What its results are held to."""
        tensors = work.x.detach(), work.weight.detach(), work.dy
        return Operands(*(Orientations(t, t) for t in tensors))


@dataclass(frozen=True)
class Trained(Contender):
    recipe: str
    ours, tolerance = True, CONTRACT

    @property
    def name(self) -> str:
        return self.recipe

    def layer(self, work: Workload) -> Layer:
        kind: Any = nn.GroupedLinear if work.offsets else nn.Linear
        *groups, n, k = work.weight.shape
        module = kind(*groups, k, n, bias=False, device="meta", recipe=self.recipe)
        return work.holding_weight(module)

    def operands(self, work: Workload) -> Operands:
        def both_ways(t: torch.Tensor, role: Role) -> Orientations:
            how = quantizing(self.recipe, role, (-1, -2), t.device)
            along, turned = quantize_eager.run(t.detach(), how)
            return Orientations(along, turned.T)

        x, weight = both_ways(work.x, "activation"), both_ways(work.weight, "weight")
        return Operands(x, weight, both_ways(work.dy, "gradient"))

    def kernels(self, work: Workload, operands: Operands) -> list[Support]:
        """For the output, the input's gradient and the weight's."""
        x, weight, dy = operands
        pairs = (x.along, weight.along), (dy.along, weight.down.T), (dy.down.T, x.down.T)
        if not work.offsets:
            return [supports("matmul", a=a, b=b.T) for a, b in pairs]
        ops = zip((GROUPED, GROUPED, GROUPED_K), pairs, strict=True)
        return [supports(op, a=a, b=b, offsets=work.offsets[0]) for op, (a, b) in ops]


@dataclass(frozen=True)
class Frozen(Contender):
    format: str
    ours, tolerance = True, CONTRACT

    @property
    def name(self) -> str:
        return self.format

    def layer(self, work: Workload) -> Layer:
        return nn.QuantLinear.from_linear(_linear(work), self.format)

    def operands(self, work: Workload) -> Operands:
        weight = quantize(work.weight, self.format).dequantize(torch.float32)
        return super().operands(work)._replace(weight=Orientations(weight, weight))


@dataclass(frozen=True)
class Torchao(Contender):
    """By default only its forward product takes the fast sum, which keeps fewer bits."""

    recipe: str
    sums_fast: bool
    tolerance = TORCHAO_TOLERANCE

    @property
    def name(self) -> str:
        return torchao_name(self.recipe, self.sums_fast)

    def layer(self, work: Workload) -> Layer:
        float8 = importlib.import_module("torchao.float8")
        config = float8.Float8LinearConfig.from_recipe_name(TORCHAO_RECIPES[self.recipe])
        config = dataclasses.replace(config, emulate=work.device.type != "cuda")
        if self.sums_fast:
            fast = float8.Float8GemmConfig(use_fast_accum=True)
            products = ("output", "grad_input", "grad_weight")
            config = dataclasses.replace(config, **{f"gemm_config_{p}": fast for p in products})
        module = float8.convert_to_float8_training(_linear(work), config=config)
        # With `fullgraph`, reaching the limit on recompiles is an error and not an eager run.
        return torch.compile(module, fullgraph=True, dynamic=False)


def _linear(work: Workload) -> torch.nn.Linear:
    n, k = work.weight.shape
    return work.holding_weight(torch.nn.Linear(k, n, bias=False, device="meta"))
