"""Quantizing as a torch.library op, for torch.compile and tracers. Eager calls skip it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import scaled_format
from scalemul._kernels.quantize import bound
from scalemul._kernels.quantize.recipe import Recipe
from scalemul._ops import quantize_eager
from scalemul._qtensor import QTensor

# A side of 0 spans its axis. The result is the data, the scale and any global scale, for each dim.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_quantize(Tensor t, Tensor[] given, str element, int[] block, int[] dims, bool power_of_two, "
    "bool isolates_rows, str scale_rule='round_up', bool is_swizzled=False, "
    "str scale_element='fp32') -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def run(t: Tensor, recipe: Recipe, given: Sequence[Tensor]) -> list[QTensor]:
    format, dims, *options, for_products = recipe
    assert not for_products  # training has ops of its own
    assert format.scale is not None
    block = [side or 0 for side in format.scale.block]
    parts = torch.ops.scalemul._quantize(
        t.detach(), given, format.element, block, dims, *options, format.scale.element
    )
    each = len(parts) // len(dims)
    return [
        bound.result_of(
            recipe.result_format(dim), recipe.is_swizzled, *parts[each * index : each * (index + 1)]
        )
        for index, dim in enumerate(dims)
    ]


def _recipe(element: str, block: list[int], dims: list[int], *options: Any) -> Recipe:
    """The dispatcher leaves out trailing defaults, so those here are the schema's."""
    format = scaled_format(element, block[0] or None, block[1] or None, *options[4:])
    return Recipe(format, tuple(dims), *options[:4])


def _parts(results: list[QTensor]) -> list[Tensor]:
    return [part for q in results for part in q._parts]


def _run(t: Tensor, given: list[Tensor], *recipe: Any) -> list[Tensor]:
    return _parts(quantize_eager.run(t, _recipe(*recipe), given))


def _fake(t: Tensor, given: list[Tensor], *recipe: Any) -> list[Tensor]:
    return _parts(bound.allocate(t, bound.storages_of(t.shape, _recipe(*recipe))))


_library.impl("_quantize", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_quantize", _fake, lib=_library)
