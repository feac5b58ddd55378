"""Quantizing as a torch.library op, for torch.compile and tracers. Eager calls skip it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import scaled_format
from scalemul._kernels.quantize.recipe import Recipe
from scalemul._ops import quantize_eager
from scalemul._qtensor import QTensor, assemble

# A side of 0 spans its axis. The result is the data and the scale for each of `dims`.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_quantize(Tensor t, Tensor[] given, str element, int[] block, int[] dims, bool power_of_two, "
    "bool isolates_rows) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def run(t: Tensor, recipe: Recipe, given: Sequence[Tensor]) -> list[QTensor]:
    format, dims, *options = recipe
    assert format.scale is not None
    block = [side or 0 for side in format.scale.block]
    parts = torch.ops.scalemul._quantize(t.detach(), given, format.element, block, dims, *options)
    return [
        assemble(parts[2 * index], parts[2 * index + 1], recipe.result_format(dim))
        for index, dim in enumerate(dims)
    ]


def _recipe(element: str, block: list[int], dims: list[int], *options: bool) -> Recipe:
    return Recipe(scaled_format(element, block[0] or None, block[1] or None), tuple(dims), *options)


def _parts(results: list[QTensor]) -> list[Tensor]:
    return [part for q in results for part in (q.data, q.scale)]


def _run(t: Tensor, given: list[Tensor], *recipe: Any) -> list[Tensor]:
    return _parts(quantize_eager.run(t, _recipe(*recipe), given))


def _fake(t: Tensor, given: list[Tensor], *recipe: Any) -> list[Tensor]:
    return _parts(quantize_eager.allocate(t, quantize_eager.storages_of(t.shape, _recipe(*recipe))))


_library.impl("_quantize", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_quantize", _fake, lib=_library)
