"""The eager quantizer: build one key, look up its call, allocate and launch."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._errors import KernelLoadError
from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.quantize import portable, reference
from scalemul._kernels.quantize.recipe import Launch, Recipe, Request, Storage, storage_of
from scalemul._ops.dispatch import key_of
from scalemul._qtensor import SWIZZLED, QTensor, assemble
from scalemul._qtensor.repacked import from_held
from scalemul._selection.plan import MAX_CACHED_PLANS
from scalemul._targets import as_target


class _Call(NamedTuple):
    """What stays the same among calls with one key. It holds no tensor."""

    launch: Launch
    storages: tuple[Storage, ...]


_calls: dict[Hashable, _Call] = {}
_load_failures: dict[str, KernelLoadError] = {}  # by target


def run(t: Tensor, recipe: Recipe, given: Sequence[Tensor]) -> list[QTensor]:
    given_strides = tuple([scale.stride() for scale in given])
    key = key_of(t), recipe, given_strides
    call = _calls.get(key)
    if call is None:
        call = _Call(_launch_for(t, recipe, given), storages_of(t.shape, recipe))
        if len(_calls) >= MAX_CACHED_PLANS:
            _calls.clear()  # atomic, and a call is quick to prepare again
        _calls[key] = call
    results = allocate(t, call.storages)
    call.launch(t, given, results)
    return results


def bind(request: Request, device: torch.device) -> Callable[[Tensor], QTensor]:
    """For a caller whose own key already fixes the request: one matrix, and no static scale."""
    storages = storages_of(request.shape[1:], request.recipe)
    on_cpu = functools.partial(reference.launch, request.recipe)
    launch = build(request, device) if device.type == "cuda" else on_cpu

    def quantize(t: Tensor) -> QTensor:
        results = allocate(t, storages)
        launch(t, (), results)
        return results[0]

    return quantize


def _launch_for(t: Tensor, recipe: Recipe, given: Sequence[Tensor]) -> Launch:
    if not (t.is_cuda and t.numel()):
        return functools.partial(reference.launch, recipe)
    strides, *given_strides = every = [_stack_strides(each) for each in (t, *given)]
    if strides is None or None in every:
        return functools.partial(_launch_on_each, recipe)
    shape = math.prod(t.shape[:-2]), t.shape[-2], t.shape[-1]
    alignment = math.gcd(t.data_ptr(), 16)
    request = Request(recipe, shape, strides, t.dtype, alignment, (*filter(None, given_strides),))
    return build(request, t.device)


def build(request: Request, device: torch.device) -> Launch:
    """The Triton quantizer. If it does not load, that warns once and the reference runs."""
    target = as_target(device)
    if target.name not in _load_failures:
        try:
            return portable.build(request, target, device.index)
        except KernelLoadError as error:
            if _load_failures.setdefault(target.name, error) is error:
                message = f"scalemul cannot load its quantizer, so a slower one runs: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    return functools.partial(reference.launch, request.recipe)


def _stack_strides(t: Tensor) -> tuple[int, ...] | None:
    """As one stack of matrices, or None if no single stride steps through the leading axes."""
    axes = [(size, step) for size, step in zip(t.shape[:-2], t.stride(), strict=False) if size > 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(axes)):
        return None
    return (axes[-1][1] if axes else 0, *t.stride()[-2:])


def _launch_on_each(
    recipe: Recipe, t: Tensor, given: Sequence[Tensor], results: Sequence[QTensor]
) -> None:
    for index, part in enumerate(t):
        for q, piece in zip(results, run(part, recipe, [s[index] for s in given]), strict=True):
            for whole, one in zip(q._parts, piece._parts, strict=True):
                whole[index] = one


def storages_of(shape: tuple[int, ...], recipe: Recipe) -> tuple[Storage, ...]:
    return tuple(storage_of(shape, recipe, dim) for dim in recipe.dims)


def allocate(t: Tensor, storages: tuple[Storage, ...]) -> list[QTensor]:
    return [
        result_of(
            s.format,
            s.is_swizzled,
            t.new_empty_strided(s.data_shape, s.data_strides, dtype=s.format.dtype),
            t.new_empty_strided(s.scale_shape, s.scale_strides, dtype=s.scale_dtype),
            None if s.global_shape is None else t.new_empty(s.global_shape, dtype=torch.float32),
        )
        for s in storages
    ]


def result_of(
    format: TensorFormat,
    is_swizzled: bool,
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
) -> QTensor:
    if is_swizzled:
        return from_held(SWIZZLED, data, scale, format, global_scale)
    return assemble(data, scale, format, (0, 0), global_scale)
