"""The gradients of a product whose input was quantized beforehand, as `act=` would give them."""

from typing import Any

import torch
from torch import Tensor

from scalemul._ops import grouped_gradients, matmul_library
from scalemul._ops.dispatch import needs_gradient
from scalemul._ops.op_arguments import Arguments, save_operands, saved_operands


def straight_through(
    y: Tensor, x: Tensor, w: Arguments, offsets: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """`y`, a product of x's codes with `w`, with a gradient that also reaches x.

    With `offsets` it is a grouped product, and `bias` is any that was added to it detached.
    """
    return _StraightThrough.apply(y, x, bias, offsets, *w) if needs_gradient(x, bias) else y


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, bias: Any, offsets: Any, *w: Any) -> Tensor:
        ctx.dtypes = x.dtype, None if bias is None else bias.dtype
        save_operands(ctx, [Arguments(*w)], [offsets])
        return y.clone()  # autograd would forbid writing into `y` itself

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ((w,), (offsets,)), (dtype, bias_dtype), grad = saved_operands(ctx), ctx.dtypes, grads[0]
        grad_x = grad_bias = None
        if ctx.needs_input_grad[1] and offsets is None:
            grad_x = matmul_library.times(grad.to(dtype), w, dtype)
        elif ctx.needs_input_grad[1]:
            grad_x = grouped_gradients.input_gradient(grad, w, offsets, dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grouped_gradients.bias_gradient(grad, offsets, bias_dtype)
        return grad, grad_x, grad_bias, None, *[None] * len(w)
