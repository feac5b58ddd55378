"""The eager quantizer: build one key, look up its call, allocate and launch."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._kernels.quantize import reference
from scalemul._kernels.quantize.recipe import Launch, Recipe, Storage, storage_of
from scalemul._qtensor import QTensor, assemble
from scalemul._selection.plan import MAX_CACHED_PLANS


class Call(NamedTuple):
    """What stays the same among calls with one key. It holds no tensor."""

    launch: Launch
    storages: tuple[Storage, ...]


_calls: dict[Hashable, Call] = {}


def run(t: Tensor, recipe: Recipe, given: Sequence[Tensor]) -> list[QTensor]:
    key = t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16, recipe, bool(given)
    call = _calls.get(key)
    if call is None:
        call = Call(functools.partial(reference.launch, recipe), storages_of(t.shape, recipe))
        if len(_calls) >= MAX_CACHED_PLANS:
            _calls.clear()  # atomic, and a call is quick to prepare again
        _calls[key] = call
    results = allocate(t, call.storages)
    call.launch(t, given, results)
    return results


def storages_of(shape: tuple[int, ...], recipe: Recipe) -> tuple[Storage, ...]:
    return tuple(storage_of(shape, recipe, dim) for dim in recipe.dims)


def allocate(t: Tensor, storages: tuple[Storage, ...]) -> list[QTensor]:
    return [
        assemble(
            t.new_empty_strided(t.shape, data_strides, dtype=format.dtype),
            t.new_empty_strided(scale_shape, scale_strides, dtype=torch.float32),
            format,
        )
        for format, data_strides, scale_shape, scale_strides in storages
    ]
