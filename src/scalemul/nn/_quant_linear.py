"""A linear layer whose weight is a QTensor."""

from typing import Self

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import FormatLike
from scalemul._ops.matmul import linear
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul.nn._input_scale import INPUT_SCALE, static_linear
from scalemul.nn._quant_weight import QuantWeight


class QuantLinear(QuantWeight):
    """`torch.nn.Linear` with a quantized, frozen weight. `dtype` is the bias's.

    A new layer is all zeros: load a state dict, assign a QTensor to `weight`, or use `from_linear`.
    `act` is passed to `linear`. It says how to run, not what is stored, so a state dict holds it
    only beside an `input_scale`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        format: FormatLike = "fp8_block",
        act: FormatLike | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 0:
                raise FormatError(f"{name} is {size!r}; expected a size of 0 or more")
        super().__init__((out_features, in_features), bias, format, act, device, dtype)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        format: FormatLike = "fp8_block",
        *,
        act: FormatLike | None = None,
    ) -> Self:
        """A layer with `linear`'s weight quantized. The two share their bias."""
        if not isinstance(linear, torch.nn.Linear):
            raise FormatError(f"linear is a {type(linear).__name__}; expected a torch.nn.Linear")
        layer = cls._holding(quantize(linear.weight, format), act, linear.weight.dtype, format)
        layer.bias = linear.bias
        return layer.train(linear.training)

    @classmethod
    def _holding(
        cls,
        weight: QTensor,
        act: FormatLike | None,
        dtype: torch.dtype,
        format: FormatLike | None = None,
    ) -> Self:
        """With no bias, and no copy of `weight`. `format` is its own, or a name for that."""
        out_features, in_features = weight.shape
        format = format or weight.format
        layer = cls(in_features, out_features, bias=False, format=format, act=act, device="meta")
        layer._input_dtype = dtype
        layer._hold_best(weight)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if INPUT_SCALE in self._buffers:
            return static_linear(input, self.weight, self.bias, self.act, self.input_scale)
        return linear(input, self.weight, self.bias, act=self.act)
