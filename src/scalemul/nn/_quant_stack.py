"""One projection of every expert of a layer."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from scalemul._formats.tensor_format import FormatLike
from scalemul._qtensor import QTensor, matrix_at
from scalemul._qtensor.repacked import prepared
from scalemul.nn._input_scale import INPUT_SCALE
from scalemul.nn._quant_weight import QuantWeight


class Projection(NamedTuple):
    """A matrix [N, K], and what else its product needs."""

    weight: QTensor
    bias: Tensor | None = None
    act: FormatLike | None = None
    input_scale: Tensor | None = None


class QuantStack(QuantWeight):
    """Weights [E, N, K], with a bias [E, N] and an `input_scale` [E] if it has them."""

    @classmethod
    def like(cls, one: Projection, count: int, dtype: torch.dtype) -> Self:
        """Zeros, with room for `count` such projections."""
        weight, has_bias = one.weight, one.bias is not None
        stack = cls((count, *weight.shape), has_bias, weight.format, one.act, weight.device, dtype)
        stack.input_scale = one.input_scale
        return stack

    def put(self, index: int, one: Projection) -> None:
        """Straight into the buffers, so that the stack is never held twice."""
        weight = prepared(one.weight) if self._is_prepared else one.weight
        with torch.no_grad():
            for whole, part in zip(self.weight._parts, weight._parts, strict=True):
                whole[index].copy_(part)
            for held, given in ((self.bias, one.bias), (self.input_scale, one.input_scale)):
                if held is not None and given is not None:
                    held[index].copy_(given)

    def get(self, index: int) -> Projection:
        bias, scale = (None if t is None else t[index] for t in (self.bias, self.input_scale))
        return Projection(matrix_at(self.weight, index)._standard(), bias, self.act, scale)

    @property
    def is_static(self) -> bool:
        return INPUT_SCALE in self._buffers

    @property
    def whole(self) -> Projection:
        """Of every expert at once."""
        return Projection(self.weight, self.bias, self.act, self.input_scale)
