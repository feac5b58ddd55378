"""The experts of a transformers model, as separate matrices and as a QuantExperts."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from scalemul._formats.tensor_format import FormatLike, as_scaled_format, has_global_scale
from scalemul._kernels.experts.reference import activated
from scalemul._models import glue
from scalemul._models.glue import ExpertsLayout
from scalemul._ops.expert_steps import Gating
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor, assemble
from scalemul._qtensor.reblock import by_rows, reblocked
from scalemul._selection.expert_problems import ACTIVATIONS, Activation
from scalemul.nn._expert_stacking import Expert, halves
from scalemul.nn._quant_experts import QuantExperts
from scalemul.nn._quant_stack import Projection
from scalemul.nn._routed_tokens import routed_copies


class DenseExperts(NamedTuple):
    """A module of transformers' experts interface, which may be on the meta device."""

    module: Module
    layout: ExpertsLayout

    @classmethod
    def of(cls, module: Module) -> "DenseExperts | None":
        layout = glue.experts_layout(module)
        return None if layout is None else cls(module, layout)

    @property
    def size(self) -> int:
        return len(self.module.get_parameter("down_proj"))

    @property
    def dtype(self) -> torch.dtype:
        return self.module.get_parameter("down_proj").dtype

    def views(self, index: int) -> Expert:
        """One expert's dense matrices [N, K] and biases, in the module's own memory."""
        parts: dict[str, dict[str, Any]] = {}
        for name, (role, part) in self.layout.parameters.items():
            one = self.module.get_parameter(name).detach()[index]
            is_turned = part == "weight" and self.layout.is_transposed
            parts.setdefault(role, {})[part] = one.T if is_turned else one
        return as_expert({role: Projection(**each) for role, each in parts.items()}, self.layout)

    def put(self, index: int, expert: Expert) -> None:
        """Copies dense matrices and biases into the module's own memory."""
        parts: list[Any] = [*zip(self.views(index), expert, strict=True)]
        for view, one in parts:
            if view is not None:
                view.weight.copy_(one.weight)
                if view.bias is not None:
                    view.bias.copy_(one.bias)

    def replacement(self, read: Callable[[int], Expert]) -> QuantExperts:
        """It holds the quantized experts that `read` gives."""
        shell = copy.copy(self.module)
        vars(shell).update(
            {name: copy.copy(v) for name, v in vars(shell).items() if type(v) is dict}
        )
        for name, each in self.module.named_parameters(recurse=False):
            shell._parameters[name] = Parameter(each.detach().to("meta"), each.requires_grad)
        kind = QuantExpertsOfCopies if self.layout.takes_copies else QuantExperts
        layer = kind._of(read, self.size, _gating(shell, self.layout), self.dtype)
        vars(layer)["_dense"] = shell  # not a child
        return layer.train(self.module.training)


class QuantExpertsOfCopies(QuantExperts):
    """Llama 4's: rows [E * T, H] hold each token once for each expert, times its weight there."""

    _takes_padding = True

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        return self._sum(*routed_copies(hidden_states, self.num_experts), None)


def as_expert(projections: Mapping[str, Projection], layout: ExpertsLayout) -> Expert:
    """From `down` and either `gate_up`, whose rows are in the layout's order, or its parts."""
    if (both := projections.get("gate_up")) is None:
        return Expert(projections.get("gate"), projections["up"], projections["down"])
    weight: Any = both.weight
    if isinstance(weight, QTensor) and not layout.is_interleaved:
        return Expert(*halves(both), projections["down"])
    half = weight.shape[0] // 2
    spans = (
        (slice(0, None, 2), slice(1, None, 2))
        if layout.is_interleaved
        else (slice(0, half), slice(half, None))
    )
    gate, up = (
        both._replace(
            weight=_rows(weight, rows), bias=None if both.bias is None else both.bias[rows]
        )
        for rows in spans
    )
    return Expert(gate, up, projections["down"])


def _rows(weight: Tensor | QTensor, rows: slice) -> Any:
    if isinstance(weight, Tensor):
        return weight[rows]
    q = reblocked(weight, by_rows(weight.format))
    return assemble(q.data[rows], q.scale[rows], q.format, (0, 0), q.global_scale)


def quantized_expert(dense: Expert, format: FormatLike, act: FormatLike | None) -> Expert:
    """Each matrix on its own, as checkpoints hold them, but gate and up share a global scale."""
    weights: list[Any] = [None if one is None else one.weight for one in dense]
    if dense.gate is not None and has_global_scale(as_scaled_format(format)):
        both = halves(Projection(quantize(torch.cat(weights[:2]), format)))
        weights = [*(half.weight for half in both), quantize(weights[2], format)]
    else:
        weights = [None if weight is None else quantize(weight, format) for weight in weights]
    parts: list[Any] = [
        None if one is None else Projection(weight, one.bias, act)
        for one, weight in zip(dense, weights, strict=True)
    ]
    return Expert(*parts)


@dataclass(frozen=True)
class _OwnGating:
    """The activation of a module of experts, whatever it is."""

    module: Module
    is_interleaved: bool

    def __call__(self, gate: Tensor | None, up: Tensor) -> Tensor:
        if gate is not None:
            up = torch.stack([gate, up], dim=-1 if self.is_interleaved else -2).flatten(-2)
        return glue.apply_gate(self.module, up)


def _gating(module: Module, layout: ExpertsLayout) -> Gating:
    """The activation of `moe` that gives the module's own values, if there is one.

    Models spell these in too many ways to list, so each is tried, far past any clamp.
    """
    own = _OwnGating(module, layout.is_interleaved)
    if not layout.has_gate:
        return own
    sizes = torch.logspace(-2, 4, 49, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    try:
        expected = own(gate, up)
    except RuntimeError:  # it needs the model's own width
        return own
    alpha, limit = (_number(module, name) for name in ("alpha", "limit"))
    for name in ACTIVATIONS:
        known = Activation(name, alpha, limit) if name == "clamped_swiglu" else Activation(name)
        found = activated(gate, up, known)
        if found.shape == expected.shape and torch.allclose(found, expected, 1e-6, 1e-8):
            return known
    return own


def _number(module: Module, name: str) -> float:
    value = getattr(module, name, getattr(module, f"swiglu_{name}", None))
    return float(value) if isinstance(value, int | float) else getattr(Activation, name)
