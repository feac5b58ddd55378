"""A linear layer that trains in low precision."""

import torch
from torch import Tensor

from scalemul._training.recipes import DEFAULT_RECIPE
from scalemul.nn._trained import Trained


class Linear(Trained, torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters, whose three products run quantized.

    `recipe` is "fp8_tensor", "fp8_row", "fp8_block" or "mxfp8". With `cache_weight` the weight is
    quantized once between updates; without it, in each pass.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = DEFAULT_RECIPE,
        cache_weight: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe, self.cache_weight = recipe, cache_weight

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self.weight, self.bias)
