"""What a quantizer is asked for, and how its results lie in memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.microscaling import E2M1_LARGEST
from scalemul._formats.tensor_format import (
    TensorFormat,
    block_of,
    has_global_scale,
    is_microscaled,
    scaled_format,
    stored_shape,
    transposed,
)
from scalemul._qtensor import scale_shape
from scalemul._qtensor.scales import swizzled_scale_shape

SMALLEST_SCALE = 2.0**-126
SMALLEST_E4M3, LARGEST_E4M3 = 2.0**-9, 448.0
SCALE_RULES = ("round_up", "floor", "even")
Strides = tuple[int, ...]

# launch(t, given, results, controls=UNCONTROLLED) fills one result for each of a recipe's dims.
# `given` holds the static scales, if any. For NVFP4 those are global scales, of shape [..., 1, 1].
Launch = Callable[..., None]


class Controls(NamedTuple):
    """Scalars that steer a quantizer from the device, so that the host need not read them."""

    is_needed: Tensor | None = None  # a bool. If it is false the results may be left as they are
    end: Tensor | None = None  # an int32. The rows of a matrix from there on count as zeros


UNCONTROLLED = Controls()


class Recipe(NamedTuple):
    format: TensorFormat
    dims: tuple[int, ...] = (-1,)  # a result for each: -1 or -2, the axis that will be summed
    power_of_two: bool = False
    isolates_rows: bool = False  # a NaN or an Inf spoils its own row, not the rest of its block
    scale_rule: str = "round_up"  # of e8m0 scales
    is_swizzled: bool = False
    # Each result comes with its summed axis last, and zeros up to a K that the tuned kernels take.
    for_products: bool = False

    def peak_block(self, dim: int) -> tuple[int, int]:
        """The elements that share a divisor, in the tensor's own orientation."""
        rows, columns = block_of(self.format)
        return (rows, columns) if dim == -1 else (columns, rows)

    def turns(self, dim: int) -> bool:
        """Whether that result comes as its transpose."""
        return self.for_products and dim == -2

    def result_format(self, dim: int) -> TensorFormat:
        format = with_row_scales(self.format) if self.isolates_rows else self.format
        return format if dim == -1 else transposed(format)

    def result_shape(self, shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
        if not self.for_products:
            return shape
        multiple, sizes = 32 if is_microscaled(self.format) else 16, list(shape)
        sizes[dim] = (sizes[dim] + multiple - 1) // multiple * multiple
        return tuple(sizes)


class Request(NamedTuple):
    """A call on a stack of matrices, with no tensor in it."""

    recipe: Recipe
    shape: tuple[int, int, int]
    strides: Strides
    dtype: torch.dtype
    alignment: int = 16
    given_strides: tuple[Strides, ...] = ()  # of each result's static scales
    controls: tuple[bool, ...] = (False, False)  # which of the Controls are given


class Storage(NamedTuple):
    """How one result is allocated, in the tensor's own orientation."""

    format: TensorFormat
    data_shape: tuple[int, ...]
    data_strides: Strides
    scale_shape: tuple[int, ...]
    scale_strides: Strides
    scale_dtype: torch.dtype
    global_shape: tuple[int, ...] | None
    is_swizzled: bool

    def turned(self) -> "Storage":
        """The same memory as the result's transpose, with linear scales."""
        sizes: Any = [(*each[:-2], each[-1], each[-2]) for each in self[1:5]]
        return Storage(transposed(self.format), *sizes, *self[5:])  # type: ignore[call-arg]


def with_row_scales(format: TensorFormat) -> TensorFormat:
    assert format.scale is not None
    rows, columns = format.scale.block
    return format if rows == 1 else scaled_format(format.element, 1, columns)


def storage_of(shape: tuple[int, ...], recipe: Recipe, dim: int) -> Storage:
    """Codes run along the summed axis. FP32 group scales run along the other, in 16-byte lines."""
    format, shape = recipe.result_format(dim), recipe.result_shape(shape, dim)
    assert format.scale is not None
    data, scales = stored_shape(shape, format), scale_shape(shape, format)
    other, summed = block_of(format) if dim == -1 else block_of(format)[::-1]
    if recipe.is_swizzled:
        scales = swizzled_scale_shape(torch.Size(shape), format)
        scale_strides = _strides(scales, -1)
    elif other == 1 and summed != WHOLE and not is_microscaled(format):
        scale_strides = _strides(scales, -3 - dim, 4)
    else:
        scale_strides = _strides(scales, dim)
    stack = tuple(shape[:-2]) if has_global_scale(format) else None
    parts = data, _strides(data, dim), scales, scale_strides
    return Storage(format, *parts, format.scale.dtype, stack, recipe.is_swizzled)


def _strides(shape: tuple[int, ...], along: int, multiple: int = 1) -> Strides:
    line = (torch.sym_max(shape[along], 1) + multiple - 1) // multiple * multiple
    strides, step = [line, 1] if along == -1 else [1, line], line
    for size in (shape[-3 - along], *shape[-3:0:-1])[: len(shape) - 2]:
        step = step * torch.sym_max(size, 1)
        strides.insert(0, step)
    return tuple(strides)


def largest_value(element: str) -> float:
    if element in FP8_ELEMENTS:
        return torch.finfo(FP8_ELEMENTS[element].dtype).max
    return E2M1_LARGEST if element == "e2m1" else 127.0


def exponent_rule(element: str, scale_rule: str) -> int:
    """Add this to a peak's FP32 bits, and their exponent field is the e8m0 scale, if not negative.

    It takes off the element's largest exponent, and carries from mantissas that need the next one.
    """
    fraction, exponent = math.frexp(largest_value(element))
    mantissa_bits = FP8_ELEMENTS[element].mantissa_bits if element in FP8_ELEMENTS else 1
    carry = {
        "round_up": int((1 - fraction) * 2**24) - 1,
        "floor": 0,
        "even": 1 << 22 - mantissa_bits,
    }[scale_rule]
    return carry - (exponent - 1 << 23)


def peak_rule(element: str) -> tuple[float, int]:
    """A scale is max(peak / the first, 2^-126), doubled as often as the second says.

    A fnuz element gets its OCP twin's bytes under twice the scale, so either moves to the other.
    """
    fp8 = FP8_ELEMENTS.get(element)
    return (largest_value(fp8.twin), 1) if fp8 and fp8.is_fnuz else (largest_value(element), 0)
