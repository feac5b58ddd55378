"""A layer's experts, with quantized weights."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import FormatLike, TensorFormat, dense_format
from scalemul._ops.act import act_name
from scalemul._ops.autocast import autocast
from scalemul._ops.expert_steps import Gating
from scalemul._ops.moe import moe
from scalemul._ops.moe_problem import (
    check_stacks,
    checked_activation,
)
from scalemul._qtensor import QTensor, check_tensor
from scalemul._selection.expert_problems import Activation
from scalemul.nn._expert_stacking import Expert, stacked, unstacked
from scalemul.nn._expert_steps import sum_by_steps
from scalemul.nn._quant_stack import QuantStack
from scalemul.nn._routed_tokens import check_routed
from scalemul.nn._state_entries import read_tensor


class QuantExperts(Module):
    """`moe` as a module that holds copies of its stacks. `dtype` is that of the inputs to come.

    Its children are `gate_up` and `down`. A loaded layer that one call of `moe` would not give
    exactly runs as grouped products, and its repr says why. The stacks are frozen; gradients reach
    the input, the routing weights and the biases.
    """

    _gating: Gating
    _first: int | None = None  # the id of its first expert, if it holds only some
    _takes_padding = False  # an id of -1, which adds nothing
    _given_format: TensorFormat | None = None  # of the matrices, before they were stacked
    _dense: Module | None = None  # what it replaced, with no weights

    def __init__(
        self,
        w_gate_up: QTensor,
        w_down: QTensor,
        *,
        activation: str = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        alpha: float | None = None,
        limit: float | None = None,
        act: FormatLike | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        for name, stack in (("w_gate_up", w_gate_up), ("w_down", w_down)):
            if not isinstance(stack, QTensor):
                raise FormatError(f"{name} is a {type(stack).__name__}; expected a QTensor")
        for name, bias in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)):
            if bias is not None:
                check_tensor(bias, name)
        check_stacks(w_gate_up, w_down, gate_up_bias, down_bias)
        self._gating = checked_activation(activation, alpha, limit)
        self.num_experts = w_down.shape[0]
        for name, weight, bias in (
            ("gate_up", w_gate_up, gate_up_bias),
            ("down", w_down, down_bias),
        ):
            child = QuantStack(tuple(weight.shape), False, weight.format, act, "meta", dtype)
            child.weight = weight
            child.bias = None if bias is None else Parameter(bias.detach().clone())
            self.add_module(name, child)

    @classmethod
    def _of(
        cls, read: Callable[[int], Expert], count: int, gating: Gating, dtype: torch.dtype
    ) -> Self:
        """Of the experts that `read` gives, of which it holds one at a time."""
        layer = object.__new__(cls)
        Module.__init__(layer)
        vars(layer).update(_gating=gating, num_experts=count)

        def noting_the_format(index: int) -> Expert:
            layer._given_format = (expert := read(index)).up.weight.format
            return expert

        for name, stack in stacked(noting_the_format, count, dtype).items():
            layer.add_module(name, stack)
        return layer

    @property
    def act(self) -> FormatLike | None:
        """That of the first product. Assigning one sets it for every product."""
        return next(iter(self._stacks.values())).act

    @act.setter
    def act(self, act: FormatLike | None) -> None:
        for stack in self._stacks.values():
            stack.act = act

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sends tokens [..., H] through the experts [..., top_k] and sums them by weight."""
        return self._sum(hidden_states, top_k_index, top_k_weights, None)

    def extra_repr(self) -> str:
        gating = self._gating.name if isinstance(self._gating, Activation) else "custom"
        reason = self._why_not_one_call()
        path = "moe" if reason is None else f"grouped_linear, since {reason}"
        return f"num_experts={self.num_experts}, activation={gating}, runs as {path}"

    @property
    def _stacks(self) -> dict[str, QuantStack]:
        return {name: m for name, m in self._modules.items() if isinstance(m, QuantStack)}

    @property
    def _start(self) -> int | None:
        """The id of its first expert, or None if an id that it lacks is an error."""
        return self._first or 0 if self._takes_padding else self._first

    def _why_not_one_call(self) -> str | None:
        stacks = self._stacks
        if not isinstance(self._gating, Activation):
            return "moe lacks its activation"
        if "gate_up" not in stacks:
            return "gate and up differ in format, global scale or input scale"
        first, second = stacks["gate_up"], stacks["down"]
        if first.is_static or second.is_static:
            return "its activation scales are static"
        if (first._format, act_name(first.act)) != (second._format, act_name(second.act)):
            return "its two products differ in format"
        return None

    def _sum(
        self, x: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor:
        """What the experts that it holds add to the layer's result."""
        if self._why_not_one_call() is not None:
            return self._sum_by_steps(x, ids, weights, out_dtype)
        gating, stacks = self._gating, self._stacks
        assert isinstance(gating, Activation)
        first, second, start = stacks["gate_up"], stacks["down"], self._start
        is_clamped = gating.name == "clamped_swiglu"
        return moe(
            x,
            first.weight,
            second.weight,
            weights,
            ids,
            activation=gating.name,
            gate_up_bias=first.bias,
            down_bias=second.bias,
            alpha=gating.alpha if is_clamped else None,
            limit=gating.limit if is_clamped else None,
            local_experts=None if start is None else (start, start + second._stack[0]),
            act=first.act,
            out_dtype=out_dtype,
        )

    def _sum_by_steps(
        self, x: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor:
        stacks = {name: stack.whole for name, stack in self._stacks.items()}
        down = stacks["down"].weight
        check_routed(
            x, ids, weights, down.shape[1], self.num_experts if self._start is None else None
        )
        (x, _), _ = autocast((x, down), None, None)
        dense_format(x.dtype, "x")
        y = sum_by_steps(x, ids, weights, stacks, self._gating, self._first or 0)
        return y.to(out_dtype or x.dtype)

    def _experts(self) -> Iterator[Expert]:
        """Each as separate matrices, in the format that they came in if that still holds them."""
        return unstacked(self._stacks, self._given_format)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Entries of the experts that it replaced turn it back into them, and so load whole."""
        dense = self._dense
        if dense is None or not any(prefix + name in state_dict for name in dense._parameters):
            return super()._load_from_state_dict(state_dict, prefix, *args)
        # All are checked first, or a failed load would leave memory that holds nothing.
        for name, shape in dense.named_parameters(recurse=False):
            read_tensor(state_dict, prefix + name, shape.shape, None)
        down = self._stacks["down"]
        like: dict[str, Any] = {"device": down.weight_data.device, "dtype": down._input_dtype}
        empty = {
            name: Parameter(torch.empty_like(shape, **like), shape.requires_grad)
            for name, shape in dense.named_parameters(recurse=False)
        }
        hooks = {name: value for name, value in vars(self).items() if "_hook" in name}
        state = vars(dense) | hooks | {"_parameters": empty, "training": self.training}
        vars(self).clear()
        vars(self).update(state)
        object.__setattr__(self, "__class__", type(dense))
        return self._load_from_state_dict(state_dict, prefix, *args)
