"""What the layers that train in low precision share: their recipe, and their product."""

from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._training import layer, weight_cache
from scalemul._training.recipes import checked_recipe


def checked_cache_weight(caches: object) -> bool:
    if not isinstance(caches, bool):
        raise FormatError(f"cache_weight is {caches!r}; expected True or False")
    return caches


class Trained(torch.nn.Module):
    """Its parameters are ordinary ones, and it holds no other tensor."""

    @property
    def recipe(self) -> str:
        """The name of the formats that its products use."""
        return self._recipe

    @recipe.setter
    def recipe(self, name: str) -> None:
        self._recipe = checked_recipe(name)

    @property
    def cache_weight(self) -> bool:
        """Whether the quantized weight is kept until its next update, at two bytes a value."""
        return self._cache_weight

    @cache_weight.setter
    def cache_weight(self, caches: bool) -> None:
        self._cache_weight = checked_cache_weight(caches)

    def _product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None = None
    ) -> Tensor:
        options = self._recipe, self._cache_weight, self.training
        return layer.product(x, weight, bias, offsets, *options)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 comes through here to put a gathered parameter in its shard's place."""
        held = vars(self).get("_parameters", {}).get(name)
        if layer.is_dtensor(held) and type(value) is torch.nn.Parameter:
            weight_cache.follow_shard(held, value.detach())
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        weight_cache.forget()  # under FSDP2 it writes the shards, whose versions are their own
        super()._load_from_state_dict(*arguments, **options)

    def extra_repr(self) -> str:
        parts = [super().extra_repr(), f"recipe={self.recipe}"]
        return ", ".join(filter(None, parts)) + ", cache_weight=False" * (not self.cache_weight)
