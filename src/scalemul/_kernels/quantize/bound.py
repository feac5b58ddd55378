"""A quantizer that is built for one request, and the memory for its results."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from scalemul._errors import FormatError, KernelLoadError
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    check_even,
    is_microscaled,
    long_axis,
)
from scalemul._kernels.quantize import portable, reference
from scalemul._kernels.quantize.recipe import Launch, Recipe, Request, Storage, storage_of
from scalemul._qtensor import SWIZZLED, QTensor, assemble
from scalemul._qtensor.repacked import from_held
from scalemul._selection.problem import Layout
from scalemul._targets import as_target

# By target. Not the errors, whose tracebacks would keep every caller's tensors alive.
_load_failures: dict[str, str] = {}


def activation_recipe(format: TensorFormat) -> Recipe:
    assert format.scale is not None
    if is_microscaled(format) and long_axis(format) == -2:
        raise FormatError(f"act is {format}, whose blocks run across rows; expected them along K")
    return Recipe(format, (-1,), False, format.scale.block[0] != 1)


def activation_format(format: FormatLike) -> TensorFormat:
    """The format of activations that were quantized to `format`: no two rows share a scale."""
    return activation_recipe(as_scaled_format(format)).result_format(-1)


def bind_activations(
    shape: tuple[int, int],
    layout: Layout,
    dtype: torch.dtype,
    format: TensorFormat,
    device: torch.device,
) -> Callable[[Tensor], QTensor]:
    """For a caller whose own key already fixes the matrix."""
    check_even(shape, format, "x")
    recipe = activation_recipe(format)
    request = Request(recipe, (1, *shape), (0, *layout.strides), dtype, layout.alignment)
    storages = storages_of(shape, recipe)
    on_cpu = functools.partial(reference.launch, recipe)
    launch = build(request, device) if device.type == "cuda" else on_cpu

    def quantize(t: Tensor) -> QTensor:
        results = allocate(t, storages)
        launch(t, (), results)
        return results[0]

    return quantize


def build(request: Request, device: torch.device) -> Launch:
    """The Triton quantizer. If it does not load, that warns once and the reference runs."""
    target = as_target(device)
    if target.name not in _load_failures:
        try:
            return portable.build(request, target, device.index)
        except KernelLoadError as error:
            message = f"scalemul cannot load its quantizer, so a slower one runs: {error}"
            if _load_failures.setdefault(target.name, message) is message:
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    return functools.partial(reference.launch, request.recipe)


def storages_of(shape: tuple[int, ...], recipe: Recipe) -> tuple[Storage, ...]:
    storages = {dim: storage_of(shape, recipe, dim) for dim in recipe.dims}
    return tuple(each.turned() if recipe.turns(dim) else each for dim, each in storages.items())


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
