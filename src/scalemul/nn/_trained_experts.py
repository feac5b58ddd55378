"""Mixins that make a transformers model's stacked experts train in low precision.

The module keeps its own class as a base, and its name. So it keeps its parameters, its layout and
its activation, and the model's initializer and any wrapping policy still know it.
"""

from typing import Any

from torch import Tensor
from torch.nn import Module

from scalemul._ops.autocast import autocast_dtype
from scalemul._ops.expert_steps import Groups, run_steps
from scalemul.nn._routed_tokens import check_routed, routed_copies
from scalemul.nn._trained import Trained


class TrainedExperts(Trained):
    """For a module of transformers' experts interface, which supplies the attributes below."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool  # [E, K, N]
    act_fn: Any
    _apply_gate: Any
    _bases: tuple[type["TrainedExperts"], type[Module]]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sends tokens [..., H] through the experts [..., top_k] and sums them by weight."""
        x, ids, weights = hidden_states, top_k_index, top_k_weights
        count, hidden, _ = self._stack("down")[0].shape
        check_routed(x, ids, weights, hidden, count)
        return self._sum(x, ids, weights)

    def _sum(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        def product(name: str, rows: Tensor, groups: Groups) -> Tensor:
            return self._product(rows, *self._stack(name), groups.offsets)

        # The first product stays whole, as "up": the module knows where the gates are in it.
        y = run_steps(
            x.to(autocast_dtype(x) or x.dtype),
            weights,
            ids,
            product,
            lambda _, projected: self._activated(projected),
            experts=self._stack("down")[0].shape[0],
            stacks=("up", "down"),
        )
        return y.to(x.dtype)

    def _stack(self, name: str) -> tuple[Tensor, Tensor | None]:
        """The weight as [E, N, K], and the bias."""
        key = "gate_up_proj" if name == "up" and self.has_gate else f"{name}_proj"
        weight, bias = getattr(self, key), getattr(self, f"{key}_bias") if self.has_bias else None
        return weight.mT if self.is_transposed else weight, bias

    def _activated(self, projected: Tensor) -> Tensor:
        return self._apply_gate(projected) if self.has_gate else self.act_fn(projected)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """No module has its class as an attribute, where pickle would look for it."""
        return _empty, self._bases, self.__getstate__()


class TrainedExpertsOfCopies(TrainedExperts):
    """Llama 4's: rows [E * T, H] hold each token once for each expert, times its weight there."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        return self._sum(*routed_copies(hidden_states, self._stack("down")[0].shape[0]))

    def _stack(self, name: str) -> tuple[Tensor, Tensor | None]:
        return getattr(self, "gate_up_proj" if name == "up" else "down_proj").mT, None

    def _activated(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return up * self.act_fn(gate)


_classes: dict[tuple[type, type], type[TrainedExperts]] = {}


def mixed(mixin: type[TrainedExperts], dense: type[Module]) -> type[TrainedExperts]:
    if (bases := (mixin, dense)) not in _classes:
        _classes[bases] = type(dense.__name__, bases, {"_bases": bases})
    return _classes[bases]


def _empty(mixin: type[TrainedExperts], dense: type[Module]) -> TrainedExperts:
    """Pickles name this function."""
    return object.__new__(mixed(mixin, dense))
