"""The eager quantizer: build one key, look up its call, allocate and launch."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from scalemul._kernels.quantize import reference
from scalemul._kernels.quantize.bound import allocate, build, storages_of
from scalemul._kernels.quantize.recipe import (
    UNCONTROLLED,
    Controls,
    Launch,
    Recipe,
    Request,
    Storage,
)
from scalemul._ops.call_cache import cache_call
from scalemul._ops.dispatch import key_of
from scalemul._qtensor import QTensor


class _Call(NamedTuple):
    """What stays the same among calls with one key. It holds no tensor."""

    launch: Launch
    storages: tuple[Storage, ...]
    keys: tuple[str, ...]  # of results that no user can alter before their product


_calls: dict[Hashable, _Call] = {}  # no kernel of the registry is in it


def run(
    t: Tensor,
    recipe: Recipe,
    given: Sequence[Tensor] = (),
    controls: Controls = UNCONTROLLED,
    results: list[QTensor] | None = None,
) -> list[QTensor]:
    """It fills `results` again, if they are given. They must be those of a call like this one."""
    given_strides = tuple([scale.stride() for scale in given])
    controlled = controls.is_needed is not None, controls.end is not None
    key = key_of(t), recipe, given_strides, controlled
    call = _calls.get(key)
    if call is None:
        storages = storages_of(t.shape, recipe)
        results = results or allocate(t, storages)
        keys = tuple(q._key for q in results) if recipe.for_products else ()
        call = _Call(_launch_for(t, recipe, given, controlled), storages, keys)
        cache_call(_calls, key, call)
    results = results or allocate(t, call.storages)
    for q, known in zip(results, call.keys, strict=False):
        vars(q)["_key"] = known
    call.launch(t, given, results, controls)
    return results


def _launch_for(
    t: Tensor, recipe: Recipe, given: Sequence[Tensor], controlled: tuple[bool, bool]
) -> Launch:
    if not (t.is_cuda and t.numel()):
        return functools.partial(reference.launch, recipe)
    strides, *given_strides = every = [_stack_strides(each) for each in (t, *given)]
    if strides is None or None in every:
        return functools.partial(_launch_on_each, recipe)
    shape = math.prod(t.shape[:-2]), t.shape[-2], t.shape[-1]
    alignment, static = math.gcd(t.data_ptr(), 16), (*filter(None, given_strides),)
    return build(Request(recipe, shape, strides, t.dtype, alignment, static, controlled), t.device)


def _stack_strides(t: Tensor) -> tuple[int, ...] | None:
    """As one stack of matrices, or None if no single stride steps through the leading axes."""
    axes = [(size, step) for size, step in zip(t.shape[:-2], t.stride(), strict=False) if size > 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(axes)):
        return None
    return (axes[-1][1] if axes else 0, *t.stride()[-2:])


def _launch_on_each(
    recipe: Recipe,
    t: Tensor,
    given: Sequence[Tensor],
    results: Sequence[QTensor],
    controls: Controls,
) -> None:
    for index, part in enumerate(t):
        pieces = run(part, recipe, [s[index] for s in given], Controls(end=controls.end))
        for q, piece in zip(results, pieces, strict=True):
            for whole, one in zip(q._parts, piece._parts, strict=True):
                whole[index] = one
