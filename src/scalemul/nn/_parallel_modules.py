"""What a QuantLinear or a QuantExperts becomes on each rank."""

import torch
from torch import Tensor

from scalemul._formats.tensor_format import FormatLike
from scalemul._ops.act import AUTO
from scalemul._ops.autocast import autocast
from scalemul._ops.dispatch import needs_gradient
from scalemul._ops.matmul import linear
from scalemul._ops.matmul_problem import LINEAR, check_operands
from scalemul._ops.moe_problem import check_id_values, check_routing
from scalemul._qtensor import QTensor
from scalemul._targets.fp8_types import format_on_device
from scalemul.nn import _parallel_layouts as layouts
from scalemul.nn._input_scale import quantize_rows, static_linear, straight_through
from scalemul.nn._parallel_act import WholeWeight, auto_act, quantized_columns, shares_scales
from scalemul.nn._parallel_share import ShardedWeight, Share
from scalemul.nn._quant_experts import QuantExperts
from scalemul.nn._quant_linear import QuantLinear
from scalemul.nn._quant_stack import QuantStack

_LONG_PROMPT = 8192


class ShardedLinear(ShardedWeight, QuantLinear):
    """`in_features`, `out_features` and `weight` are the shard's."""

    _layouts: layouts.Layouts
    _whole: WholeWeight

    def _act_for(self, x: Tensor) -> FormatLike | None:
        if self.act != AUTO or not isinstance(x, Tensor):
            return self.act
        return auto_act(self._whole, x.shape[:-1].numel(), x.dtype, x.device)

    def _prepares(self, weight: QTensor, dtype: torch.dtype | None = None) -> bool:
        """A shard may be too small for "auto" to quantize, where the whole layer is not."""
        if not super()._prepares(weight, dtype):
            return False
        dtype = dtype or self._input_dtype
        return self.act != AUTO or not auto_act(self._whole, _LONG_PROMPT, dtype, weight.device)


class ColwiseQuantLinear(ShardedLinear):
    """Holds some rows of the weight, and so gives some columns of the output."""

    def forward(self, input: Tensor) -> Tensor:
        x = layouts.whole_input(input, self._layouts, self._share.mesh, self.in_features)
        weight, scale = self.weight, self.input_scale
        (x, _), _ = autocast((x, weight), None, None)
        if scale is None:
            y = linear(x, weight, self.bias, act=self._act_for(x))
        else:
            y = static_linear(x, weight, self.bias, self.act, scale)
        return layouts.joined_output(y, self._layouts, self._share)


class RowwiseQuantLinear(ShardedLinear):
    """Holds some columns of the weight, and so gives one term of the output's sum."""

    def forward(self, input: Tensor) -> Tensor:
        x, weight = layouts.own_input(input, self._layouts, self._share), self.weight
        (x, _), dtype = autocast((x, weight), None, None)
        dtype = check_operands(x, weight, self.bias, None, dtype, LINEAR)
        part = self._part(x, weight, self._bias_of_part())
        return layouts.summed_output(part, self._layouts, self._share.mesh, dtype)

    def _bias_of_part(self) -> Tensor | None:
        """The first rank adds it. The others add zeros, so that their copies get its gradient."""
        bias = self.bias
        if bias is None or self._share.rank == 0:
            return bias
        return bias - bias.detach() if needs_gradient(bias) else None

    def _part(self, x: Tensor, weight: QTensor, bias: Tensor | None) -> Tensor:
        act = self._act_for(x)
        codes = None if act is None or not isinstance(x, Tensor) else self._codes(x, act)
        if codes is None:
            return linear(x, weight, bias, act=act, out_dtype=torch.float32)
        part = linear(codes, weight, bias, out_dtype=torch.float32)
        return straight_through(part.view(*x.shape[:-1], self.out_features), x, weight)

    def _codes(self, x: Tensor, act: FormatLike) -> QTensor | None:
        """None if `linear` would quantize these columns as it would the whole of x."""
        format, scale = format_on_device(act, x.device), self.input_scale
        self._share.check_whole_bytes(format, "x")
        rows = x.detach().unsqueeze(0).flatten(0, -2)
        if shares_scales(format, self._share, scale is not None) and rows.shape[0]:
            return quantized_columns(rows, format, self._share, scale)
        return None if scale is None else quantize_rows(rows, act, scale)[0]


class ShardedStack(ShardedWeight, QuantStack):
    """One projection of this rank's experts."""


class ShardedExperts(QuantExperts):
    """Every rank gets every token, and adds what its own experts make of them."""

    _layouts: layouts.Layouts
    _share: Share

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mesh = self._share.mesh
        x, ids, weights = (
            layouts.whole_input(t, self._layouts, mesh, None)
            for t in (hidden_states, top_k_index, top_k_weights)
        )
        (x, _), _ = autocast((x, self._stacks["down"].weight), None, None)
        # A rank takes an id that it does not know for another rank's.
        if ids.is_cpu and not torch.compiler.is_compiling():
            check_routing(x, weights, ids)
            check_id_values(ids, self.num_experts)
        part = self._sum(x, ids, weights, torch.float32)
        return layouts.summed_output(part, self._layouts, mesh, x.dtype)
