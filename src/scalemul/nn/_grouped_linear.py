"""A linear layer for each expert, which trains in low precision."""

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._training.recipes import DEFAULT_RECIPE
from scalemul.nn._trained import Trained


class GroupedLinear(Trained):
    """`Linear` with a weight [groups, out_features, in_features] and a bias for each group.

    It takes rows that are sorted by group, and int32 `offsets` on their device that say where each
    group ends, as `grouped_linear` does. An empty group gets a gradient of zeros.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = DEFAULT_RECIPE,
        cache_weight: bool = True,
    ) -> None:
        super().__init__()
        sizes = {"groups": groups, "in_features": in_features, "out_features": out_features}
        for name, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise FormatError(f"{name} is {size!r}; expected a size of 1 or more")
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.recipe, self.cache_weight = recipe, cache_weight
        weight = torch.empty(groups, out_features, in_features, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        addends = torch.nn.Parameter(weight.new_empty(groups, out_features)) if bias else None
        self.register_parameter("bias", addends)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each group starts as a `torch.nn.Linear` does."""
        bound = self.in_features**-0.5
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        return self._product(input, self.weight, self.bias, offsets)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        bias = f"bias={self.bias is not None}"
        return f"groups={self.groups}, {sizes}, {bias}, {super().extra_repr()}"
