"""An operand as verify draws it: a code to a byte, and every scale as the number that it means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scalemul._formats.microscaling import scale_values
from scalemul._formats.tensor_format import DENSE_FORMATS, TensorFormat, block_of
from scalemul._ops.quantize import quantize_activations
from scalemul._qtensor import QTensor
from scalemul._tools.verify.codes import code_of_one, worst_code


@dataclass(frozen=True)
class Matrix:
    """A whole operand, before any shard is cut. With a `scale`, `data` holds codes as bytes.

    It may be a stack, whose values are drawn and changed through its `matrices`.
    """

    format: TensorFormat
    data: Tensor
    scale: Tensor | None
    global_scale: Tensor | None = None

    @property
    def scale_element(self) -> str | None:
        return self.format.scale.element if self.format.scale else None

    @property
    def matrices(self) -> list["Matrix"]:
        """Of a stack, as views."""
        return [
            Matrix(
                self.format, self.data[index], _at(self.scale, index), _at(self.global_scale, index)
            )
            for index in range(len(self.data))
        ]

    def block_indices(self) -> tuple[Tensor, Tensor]:
        """Of each scale, down and across."""
        assert self.scale is not None
        return torch.arange(self.scale.shape[0])[:, None], torch.arange(self.scale.shape[1])

    def spread(self, by_block: Tensor) -> Tensor:
        """Each element's entry."""
        for dim, side in enumerate(block_of(self.format)):
            by_block = by_block.index_select(dim, torch.arange(self.data.shape[dim]) // side)
        return by_block

    def fill_scales(self, value: float) -> None:
        if self.scale is not None:
            self.scale.fill_(value)
        if self.global_scale is not None:
            self.global_scale.fill_(1)

    def pick_columns(self, gain: float = 1) -> None:
        """Each row becomes `gain` in one column, so that a result is a single product."""
        rows, k = self.data.shape
        picks = torch.arange(rows)
        one = gain if self.scale is None else code_of_one(self.format.element)
        self.data.zero_()[picks, 41 * picks % k] = one
        self.fill_scales(gain)

    def spoil(self, where: Tensor) -> None:
        """Puts NaN there or, with scales, in each block that lies wholly there."""
        if self.scale is None:
            self.data[where.expand_as(self.data)] = torch.nan
            return
        blocks = self.spread(torch.arange(self.scale.numel()).view(self.scale.shape))
        is_spoilt = torch.ones(self.scale.numel(), dtype=torch.bool)
        is_spoilt[blocks[~where.expand_as(blocks)]] = False
        self.scale[is_spoilt.view(self.scale.shape)] = torch.nan
        self.data[is_spoilt[blocks]] = worst_code(self.format.element)


def matrix_of(operand: Tensor | QTensor) -> Matrix:
    if isinstance(operand, Tensor):
        return Matrix(DENSE_FORMATS[operand.dtype], operand, None)
    codes = operand._codes(*(slice(0, size) for size in operand.shape[-2:])).view(torch.uint8)
    return Matrix(operand.format, codes, scale_values(operand.scale), operand.global_scale)


def after_act(x: Tensor, format: TensorFormat) -> Matrix:
    """The CPU's quantizer is the definition of `act=`."""
    return matrix_of(quantize_activations(x, format))


def _at(part: Tensor | None, index: int) -> Tensor | None:
    return None if part is None else part[index]
