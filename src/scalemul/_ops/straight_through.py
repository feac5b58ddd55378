"""The gradients of a product whose input was quantized beforehand, as `act=` would give them."""

from typing import Any

import torch
from torch import Tensor

from scalemul._ops import differentiable, grouped_gradients, matmul_library
from scalemul._ops.dispatch import needs_gradient
from scalemul._ops.op_arguments import SPREAD, Arguments, save_operands, saved_operands, schema_of


def straight_through(
    y: Tensor, x: Tensor, w: Arguments, offsets: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """`y`, a product of x's codes with `w`, with a gradient that also reaches x.

    With `offsets` it is a grouped product, and `bias` is any that was added to it detached.
    """
    if not needs_gradient(x, bias):
        return y
    return _straight_through(*w, y, x, bias, offsets)


def _run(*arguments: Any) -> Tensor:
    return arguments[SPREAD].clone(memory_format=torch.contiguous_format)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, x, bias, offsets = inputs[SPREAD:]
    ctx.dtypes = x.dtype, None if bias is None else bias.dtype
    save_operands(ctx, [None, Arguments(*inputs[:SPREAD])], [offsets])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ((_, w), (offsets,)), (dtype, bias_dtype) = saved_operands(ctx), ctx.dtypes
    _, needs_x, needs_bias, _ = ctx.needs_input_grad[SPREAD:]
    grad_x = grad_bias = None
    if needs_x and offsets is None:
        grad_x = matmul_library.times(grad.to(dtype), w, dtype)
    elif needs_x:
        grad_x = grouped_gradients.input_gradient(grad, w, offsets, dtype)
    if needs_bias:
        grad_bias = grouped_gradients.bias_gradient(grad, offsets, bias_dtype)
    return *[None] * SPREAD, grad, grad_x, grad_bias, None


# An op, since torch.export keeps only the forward pass of an autograd.Function.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    f"_straight_through({schema_of('w')}Tensor y, Tensor x, Tensor? bias, Tensor? offsets) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_straight_through = differentiable.register(
    _library, "_straight_through", _run, _run, _backward, _save
)
