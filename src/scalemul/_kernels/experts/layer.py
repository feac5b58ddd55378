"""Makes a `moe` kernel of a `grouped_linear` kernel.

ids --sort--> routing
x   --gather, product, activation--> h --quantize?--> product --> y --weighted sum--> out

A slot is one choice of one token. `h` and `y` have a row for each, sorted by expert, then by slot.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import TensorFormat, has_global_scale
from scalemul._kernels.quantize import bound
from scalemul._selection.expert_problems import GROUPED, MOE, GroupedProblem, MoeProblem
from scalemul._selection.plan import consider
from scalemul._selection.problem import Layout, whole_layout
from scalemul._selection.spec import KernelSpec, Launch
from scalemul._selection.traits import traits_of_the_card
from scalemul._targets.instruction import Instruction


class Routing(NamedTuple):
    """All int32 and contiguous."""

    offsets: Tensor  # [experts]: where each one's rows end
    sources: Tensor  # [slots]: each row's token. Past the last offset it may hold anything
    positions: Tensor  # [slots]: each slot's row, or -1 if its expert is not here
    counters: Tensor  # [3]: zeros, for each product to deal out its tiles, and for the handover


Sort = Callable[[Tensor], Routing]  # from ids[m, top_k] of any strides
Combine = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # (y, positions, weights, out)


@dataclass(frozen=True)
class ProductPlan:
    """A Plan without its KernelSpec, whose functions an explanation could not pickle or compare."""

    problem: GroupedProblem = field(repr=False)
    kernel: str
    config: Any
    instruction: Instruction | None


@dataclass(frozen=True)
class LayerConfig:
    first: ProductPlan
    second: ProductPlan

    def __str__(self) -> str:
        plans = {"gate and up": self.first, "down": self.second}
        parts = [f"{name} in {plan.config}" for name, plan in plans.items() if plan.config]
        if self.second.problem.signature["a"].scale is not None:
            is_fused = self.first.problem.requantized is not None
            parts.append("requantized " + ("in the epilogue" if is_fused else "by a pass"))
        return "; ".join(parts) or "a product for each expert"


def first_product(problem: MoeProblem) -> GroupedProblem:
    """Whose result is dense. Its launch also takes `sources` and the counters."""
    return _product(
        problem,
        signature=problem.signature,
        n=2 * problem.n,
        k=problem.k,
        a=problem.a,
        b=problem.b,
        out=Layout((problem.n, 1)),
        bias_dtype=problem.bias_dtype,
        source_rows=problem.m,
        activation=problem.activation,
        zeroes_rest=problem.act is not None and rows_share_a_scale(problem.act),
        leads_second=problem.act is None,
    )


def second_product(problem: MoeProblem) -> GroupedProblem:
    h = problem.signature["a"] if problem.act is None else bound.activation_format(problem.act)
    return _product(
        problem,
        signature=format_signature(a=h, b=problem.signature["b"]),
        n=problem.k,
        k=problem.n,
        a=whole_layout(h, problem.slots, problem.n),
        b=problem.down,
        out=Layout((problem.k, 1)),
        bias_dtype=problem.down_bias_dtype,
        zeroes_rest=False,
        follows_first=True,
    )


def _product(problem: MoeProblem, **fields: Any) -> GroupedProblem:
    return GroupedProblem(
        op=GROUPED,
        target=problem.target,
        m=problem.slots,
        groups=problem.groups,
        out_dtype=problem.inner_dtype,
        instruction=problem.instruction,
        batch_invariant=problem.batch_invariant,
        **fields,
    )


def rows_share_a_scale(act: TensorFormat) -> bool:
    assert act.scale is not None
    return act.scale.block[0] != 1 or has_global_scale(act)


def reads_packing(product: KernelSpec, problem: MoeProblem, role: str) -> bool:
    if role == "down":
        return product._reads_packing(second_product(problem), "b")
    return product._reads_packing(first_product(problem), role)


def quantizer_of_h(problem: MoeProblem, device: torch.device) -> Callable[[Tensor], Any] | None:
    if problem.act is None:
        return None
    shape, layout = (problem.slots, problem.n), Layout((problem.n, 1))
    return bound.bind_activations(shape, layout, problem.inner_dtype, problem.act, device)


@dataclass(frozen=True)
class Layer:
    """`requantizes` says if the product's epilogue can do what a first product asks of it."""

    product: KernelSpec
    build_sort: Callable[[MoeProblem, torch.device], Sort]
    build_combine: Callable[[MoeProblem, torch.device], Combine]
    requantizes: Callable[[GroupedProblem], bool] = lambda problem: False

    def spec(self) -> KernelSpec:
        """It has the product's name and rank."""
        product = self.product
        return KernelSpec(
            name=product.name,
            op=MOE,
            signatures=product.signatures,
            traits=traits_of_the_card(product.traits),
            rejects=self._rejects,
            configure=self._configure,
            instruction=lambda problem, config: config.first.instruction,
            build=self._build,
            priority=product.priority,
            batch_invariant=product.batch_invariant,
            _reads_packing=functools.partial(reads_packing, product),
            _yields_to=lambda problem: product._yields_to(self._products(problem)[0]),
        )

    def _products(self, problem: Any) -> tuple[GroupedProblem, GroupedProblem]:
        first = first_product(problem)
        fused = replace(first, requantized=problem.act, zeroes_rest=False, leads_second=True)
        can_fuse = problem.act is not None and not first.zeroes_rest and self.requantizes(fused)
        return fused if can_fuse else first, second_product(problem)

    def _verdicts(self, problem: Any) -> list[Any]:
        return [consider(self.product, each) for each in self._products(problem)]

    def _rejects(self, problem: Any) -> str | None:
        first, second = self._verdicts(problem)
        if isinstance(first, str):
            return first if first == second else f"for gate and up, {first}"
        return f"for down, {second}" if isinstance(second, str) else None

    def _configure(self, problem: Any) -> LayerConfig:
        first, second = (
            ProductPlan(plan.problem, plan.kernel, plan.config, plan.instruction)
            for plan in self._verdicts(problem)
        )
        return LayerConfig(first, second)

    def _build(self, problem: Any, config: LayerConfig, device: torch.device) -> Launch:
        sort, combine = self.build_sort(problem, device), self.build_combine(problem, device)
        activate = self._build_first(problem, config.first, device)
        down = self.product.build(config.second.problem, config.second.config, device)
        y_shape, dtype = (problem.slots, problem.k), problem.inner_dtype

        def launch(
            x: Any,
            w_gate_up: Any,
            w_down: Any,
            weights: Tensor,
            ids: Tensor,
            gate_up_bias: Tensor | None,
            down_bias: Tensor | None,
            out: Tensor,
        ) -> None:
            # First, since deterministic mode fills it, and no kernel may come between the products.
            y = out.new_empty(*y_shape, dtype=dtype)
            routing = sort(ids)
            h = activate(x, w_gate_up, gate_up_bias, routing)
            down(h, w_down, routing.offsets, down_bias, y, None, routing.counters)
            combine(y, routing.positions, weights, out)

        return launch

    def _build_first(self, problem: MoeProblem, plan: ProductPlan, device: torch.device) -> Any:
        multiply = self.product.build(plan.problem, plan.config, device)
        shape, dtype = (problem.slots, problem.n), problem.inner_dtype
        fused = plan.problem.requantized
        storages = fused and bound.storages_of(shape, bound.activation_recipe(fused))
        quantize = None if fused else quantizer_of_h(problem, device)

        def activate(x: Any, w: Any, bias: Tensor | None, routing: Routing) -> Any:
            like = routing.offsets
            h: Any = (
                bound.allocate(like, storages)[0]
                if storages
                else like.new_empty(*shape, dtype=dtype)
            )
            multiply(x, w, routing.offsets, bias, h, routing.sources, routing.counters)
            return quantize(h) if quantize else h

        return activate
