"""The public quantizer, and the one that a product uses for its activations."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import overload

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    check_even,
    dense_format,
    has_global_scale,
    is_microscaled,
)
from scalemul._kernels.quantize import bound, reference
from scalemul._kernels.quantize.recipe import SCALE_RULES, Recipe
from scalemul._ops import quantize_eager, quantize_library
from scalemul._ops.checks import LARGEST_FP32
from scalemul._ops.dispatch import ops_are_intercepted
from scalemul._qtensor import QTensor, check_tensor, held_scale, scale_shape
from scalemul._qtensor.origins import remember
from scalemul._qtensor.scales import held_global_scale, is_swizzled
from scalemul._selection.problem import Problem
from scalemul._targets.fp8_types import format_on_device

Scale = Tensor | float


@overload
def quantize(
    t: Tensor,
    format: FormatLike,
    *,
    dim: int = -1,
    scale: Scale | None = None,
    power_of_two: bool = False,
    scale_rule: str | None = None,
    global_scale: Scale | None = None,
    scale_layout: str = "linear",
) -> QTensor: ...


@overload
def quantize(
    t: Tensor,
    format: FormatLike,
    *,
    dim: tuple[int, int],
    scale: Scale | tuple[Scale, Scale] | None = None,
    power_of_two: bool = False,
    scale_rule: str | None = None,
    global_scale: Scale | None = None,
    scale_layout: str = "linear",
) -> tuple[QTensor, QTensor]: ...


def quantize(
    t: Tensor,
    format: FormatLike,
    *,
    dim: int | tuple[int, int] = -1,
    scale: Scale | tuple[Scale, Scale] | None = None,
    power_of_two: bool = False,
    scale_rule: str | None = None,
    global_scale: Scale | None = None,
    scale_layout: str = "linear",
) -> QTensor | tuple[QTensor, ...]:
    """Quantizes a matrix or a stack of them. `dim` is the axis that a product will sum over.

    Each block's scale maps its largest magnitude to the element's largest, unless `scale` gives it.
    `power_of_two` rounds scales up. Values saturate and round to nearest even, and a block with a
    NaN or an Inf gets a NaN scale. `dim=(-1, -2)` returns a result for each axis.

    An MX format takes a `scale_rule`: "round_up" (the default), "floor" or "even". NVFP4 takes a
    `global_scale`, or computes one for each matrix. Both take a `scale_layout` of "swizzled".
    """
    as_scaled_format(format)
    check_tensor(t, "t")
    format = format_on_device(format, t.device)
    dense_format(t.dtype, "t")
    if t.ndim < 2:
        raise FormatError(f"t has shape {list(t.shape)}; expected [N, K] or a stack of them")
    if not isinstance(power_of_two, bool):
        raise FormatError(f"power_of_two is {power_of_two!r}; expected True or False")
    rule, swizzles = _scale_rule(scale_rule, format), is_swizzled(scale_layout, format)
    recipe = Recipe(format, _dims(dim, t.ndim), power_of_two, False, rule, swizzles)
    if is_microscaled(format):
        _check_microscaled(t, recipe, scale)
    if global_scale is None:
        results = _run(t, recipe, () if scale is None else _static_scales(scale, t, recipe))
    else:
        results = _run_under(global_scale, t, recipe)
    if t.requires_grad or scale is not None or global_scale is not None:
        scales = scale if isinstance(scale, tuple | list) else (scale, global_scale)
        for q in results:
            remember(q, t, scales)
    return results[0] if len(results) == 1 else tuple(results)


def quantize_activations(x: Tensor, format: FormatLike) -> QTensor:
    """`quantize`'s values for x[M, K], but a NaN or an Inf spoils only its own row."""
    if not isinstance(format, TensorFormat):
        format = format_on_device(format, x.device)
    check_even(x.shape, format, "x")
    return _run(x, bound.activation_recipe(format), ())[0]


def activation_quantizer(
    asked: Problem, format: TensorFormat, device: torch.device
) -> Callable[[Tensor], QTensor]:
    """`quantize_activations`, compiled and loaded for the dense x of one problem."""
    dtype = asked.signature["a"].dtype
    return bound.bind_activations((asked.m, asked.k), asked.a, dtype, format, device)


def _run_under(global_scale: Scale, t: Tensor, recipe: Recipe) -> list[QTensor]:
    if not has_global_scale(recipe.format):
        raise FormatError(
            f"global_scale is given; expected None for {recipe.format}, which has none"
        )
    given = _given(global_scale, "global_scale", t)
    whole, stack = held_global_scale(given, t.shape, t.device, recipe.format), t.shape[:-2]
    assert whole is not None
    results = _run(t, recipe, [whole.expand(stack)[..., None, None]] * len(recipe.dims))
    if whole.ndim < len(stack) and stack.numel():  # one was given for all, so one comes back
        return [q._with_parts(*q._held, q._parts[2].flatten()[0]) for q in results]
    return results


def _run(t: Tensor, recipe: Recipe, given: Sequence[Tensor]) -> list[QTensor]:
    if torch.compiler.is_compiling() or ops_are_intercepted():
        return quantize_library.run(t, recipe, given)
    if _is_plain(t) and (not given or all(map(_is_plain, given))):
        return quantize_eager.run(t, recipe, given)
    if t.is_meta or is_fake(t):
        return quantize_library.run(t, recipe, given)
    results = bound.allocate(t, bound.storages_of(t.shape, recipe))
    reference.launch(recipe, t, given, results)
    return results


def _is_plain(t: Tensor) -> bool:
    """Whether its values are in its own memory. Any other tensor only knows PyTorch's ops."""
    return (
        (type(t) is Tensor or type(t).__torch_dispatch__ is Tensor.__torch_dispatch__)
        and not (t.is_meta or t.is_neg())
        and not torch._C._functorch.is_functorch_wrapped_tensor(t)
    )


def _dims(dim: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    axes = tuple(dim) if isinstance(dim, tuple | list) else (dim,)
    dims = tuple(
        -1 if axis in (-1, ndim - 1) else -2 if axis in (-2, ndim - 2) else 0 for axis in axes
    )
    if dims not in (((-1, -2), (-2, -1)) if isinstance(dim, tuple | list) else ((-1,), (-2,))):
        raise FormatError(f"dim is {dim!r}; expected one of t's last two dimensions, or both")
    return dims


def _scale_rule(scale_rule: object, format: TensorFormat) -> str:
    if scale_rule is None:
        return SCALE_RULES[0]
    if not is_microscaled(format) or has_global_scale(format):
        raise FormatError(
            f"scale_rule is {scale_rule!r}; expected None for {format}, whose scales are not e8m0"
        )
    if not isinstance(scale_rule, str) or scale_rule not in SCALE_RULES:
        raise FormatError(f"scale_rule is {scale_rule!r}; expected one of {', '.join(SCALE_RULES)}")
    return scale_rule


def _check_microscaled(t: Tensor, recipe: Recipe, scale: object) -> None:
    if scale is not None or recipe.power_of_two:
        found = (
            "power_of_two is True; expected False"
            if scale is None
            else "scale is given; expected None"
        )
        option = "global_scale" if has_global_scale(recipe.format) else "scale_rule"
        raise FormatError(
            f"{found} for {recipe.format}, whose scales follow from each block's peak and {option}"
        )
    for dim in recipe.dims:
        check_even(t.shape, recipe.result_format(dim), "t")


def _static_scales(scale: Scale | Sequence[Scale], t: Tensor, recipe: Recipe) -> list[Tensor]:
    is_pair = isinstance(scale, tuple | list) and len(scale) == len(recipe.dims) == 2
    scales = scale if is_pair and isinstance(scale, Sequence) else [scale] * len(recipe.dims)
    return [
        _static_scale(each, t, recipe.result_format(dim))
        for each, dim in zip(scales, recipe.dims, strict=True)
    ]


def _static_scale(scale: object, t: Tensor, format: TensorFormat) -> Tensor:
    given = _given(scale, "scale", t, ", or a pair of them for two dims")
    given = given if given.ndim else given.expand(scale_shape(t.shape, format))
    return held_scale(given, t.shape, t.device, format) if isinstance(scale, Tensor) else given


def _given(scale: object, name: str, t: Tensor, or_else: str = "") -> Tensor:
    if isinstance(scale, Tensor):
        if scale.device != t.device:
            raise FormatError(f"{name} is on {scale.device}; expected {t.device}, where t is")
        return scale
    if isinstance(scale, bool) or not isinstance(scale, int | float | Real):
        raise FormatError(
            f"{name} is a {type(scale).__name__}; expected a number or a torch.Tensor{or_else}"
        )
    if not 0 < (number := float(scale)) <= LARGEST_FP32:
        raise FormatError(f"{name} is {scale!r}; expected a positive number that is finite in FP32")
    # Unlike new_full, a product lets torch.compile keep one graph for every number.
    return t.new_ones((), dtype=torch.float32) * number
