"""An operand as verify draws it: a code to a byte, and every scale as the number that it means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat, block_of
from scalemul._tools.verify.codes import code_of_one


@dataclass(frozen=True)
class Matrix:
    """A whole operand, before any shard is cut. With a `scale`, `data` holds codes as bytes."""

    format: TensorFormat
    data: Tensor
    scale: Tensor | None
    global_scale: Tensor | None = None

    @property
    def scale_element(self) -> str | None:
        return self.format.scale.element if self.format.scale else None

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
