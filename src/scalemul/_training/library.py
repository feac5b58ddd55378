"""A layer's two passes as torch.library ops, with their gradients.

The quantized weight stays inside them: a compiler would take it for its own, and overwrite it.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.quantize import bound
from scalemul._ops import differentiable
from scalemul._ops.dispatch import refuse_tangents
from scalemul._ops.grouped_gradients import bias_gradient
from scalemul._qtensor import QTensor, assemble
from scalemul._training import products, weight_cache
from scalemul._training.recipes import quantizing

# Exported programs hold calls of these ops, so they only gain trailing defaults. x is a matrix.
# The codes of its transpose, and one-byte scales, are uint8, which Inductor has on every card. An
# output that was not asked for is empty.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_train_forward(Tensor x, Tensor weight, Tensor? bias, Tensor? offsets, str recipe, "
    "ScalarType dtype, bool caches, bool for_x, bool for_weight) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    "_train_backward(Tensor grad, Tensor? codes, Tensor? scales, Tensor? weight, Tensor? offsets, "
    "str recipe, bool caches, int? visit=None) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def _with_parts(y: Tensor, x: QTensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if x is None:
        return y, y.new_empty(0), y.new_empty(0)
    scales = x.scale.view(torch.uint8) if x.scale.itemsize == 1 else x.scale
    return y, x.data.view(torch.uint8), scales


@functools.cache
def _saved_format(recipe: str, device: torch.device) -> TensorFormat:
    return quantizing(recipe, "activation", (-2,), device).result_format(-1)


def _of_parts(codes: Tensor, scales: Tensor, recipe: str) -> QTensor:
    format = _saved_format(recipe, codes.device)
    assert format.scale is not None
    return assemble(codes.view(format.dtype), scales.view(format.scale.dtype), format)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _with_parts(*products.forward(*arguments))


def _fake_forward(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, _, recipe, dtype, _, _, for_weight = others
    storages = bound.storages_of(x.shape, quantizing(recipe, "activation", (-2,), x.device))
    y = x.new_empty((x.shape[0], weight.shape[-2]), dtype=dtype)
    return _with_parts(y, bound.allocate(x, storages)[0] if for_weight else None)


def _backward(
    grad: Tensor,
    codes: Tensor | None,
    scales: Tensor | None,
    weight: Tensor | None,
    offsets: Tensor | None,
    recipe: str,
    caches: bool,
    visit: int | None = None,
) -> tuple[Tensor, ...]:
    x = None if codes is None or scales is None else _of_parts(codes, scales, recipe)
    found = products.backward(grad, x, weight, offsets, recipe, caches, visit)
    return tuple(grad.new_empty(0) if each is None else each for each in found)


def _fake_backward(grad: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    codes, _, weight, offsets, *_ = others
    (m, n), stack = grad.shape, () if offsets is None else offsets.shape
    return (
        grad.new_empty((0,) if weight is None else (m, weight.shape[-1])),
        grad.new_empty((0,) if codes is None else (*stack, n, codes.shape[0])),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, offsets, ctx.recipe, _, ctx.caches, _, ctx.has_kept_x = inputs
    parts = output[1:] if weight.requires_grad else (None, None)
    ctx.save_for_backward(*parts, weight if x.requires_grad else None, offsets)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.visit = weight_cache.visits if type(output[0]) is Tensor else None  # a graph holds none


def _gradients(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    """All are in the result's dtype, and autograd casts each to its input's."""
    found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is None:
        return tuple(found)
    saved, (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
    if for_weight and not ctx.has_kept_x:
        raise ScalemulError(
            "the weight needs a gradient, and its layer kept no input; expected a program that was "
            "traced with gradients on"
        )
    is_eager = not torch.compiler.is_compiling()
    if is_eager and forward_ad._current_level >= 0:
        refuse_tangents({"the gradient": grad})
    if for_x or for_weight:
        visit = ctx.visit if is_eager else None
        grad_x, grad_weight = _train_backward(grad, *saved, ctx.recipe, ctx.caches, visit)
        found[:2] = grad_x if for_x else None, grad_weight if for_weight else None
    if for_bias:
        offsets = saved[-1]
        found[2] = grad.sum(0) if offsets is None else bias_gradient(grad, offsets, grad.dtype)
    return tuple(found)


def _refuse_second_gradient(ctx: Any, *grads: Tensor) -> None:
    raise ScalemulError(
        "a layer that trains in low precision has no second derivative, since it keeps only its "
        "quantized input; expected a backward pass that does not go through another"
    )


train_forward = differentiable.register(
    _library, "_train_forward", _forward, _fake_forward, _gradients, _save
)
_train_backward = differentiable.register(
    _library, "_train_backward", _backward, _fake_backward, _refuse_second_gradient
)
