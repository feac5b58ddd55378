"""The backward pass of `grouped_linear`. Each gradient is a grouped product itself."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from scalemul._ops import experts_library
from scalemul._ops.act import AUTO
from scalemul._ops.op_arguments import (
    SPREAD,
    Arguments,
    arguments_of,
    save_operands,
    saved_operands,
    transposed_arguments,
)


def product(
    x: Arguments,
    w: Arguments,
    offsets: Tensor,
    dtype: torch.dtype,
    ragged: str = "rows",
    bias: Tensor | None = None,
    act: str | None = None,
) -> Tensor:
    """For a backward pass, which an override of the kernel leaves alone."""
    options = ragged, act, dtype, None, None, True
    return torch.ops.scalemul._grouped_linear(*x, *w, offsets, bias, *options)


def input_gradient(grad: Tensor, w: Arguments, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    """Of rows of `dtype` that met the stack `w`. Those past the last offset get zeros."""
    grad = grad.to(w.data.dtype if w.scale is None else dtype).contiguous()
    return product(arguments_of(grad), transposed_arguments(w), offsets, dtype)


def bias_gradient(grad: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of each group's rows, in a fixed order, which `index_add` lacks on a GPU."""
    ones, columns = grad.new_ones(1, grad.shape[0]), grad.contiguous().T
    return product(arguments_of(ones), arguments_of(columns), offsets, dtype, "k").squeeze(1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w = Arguments(*inputs[:SPREAD]), Arguments(*inputs[SPREAD : 2 * SPREAD])
    offsets, bias, ctx.ragged, ctx.act = inputs[2 * SPREAD :][:4]
    ctx.dtypes = x.data.dtype, w.data.dtype, None if bias is None else bias.dtype
    # Each is kept only for the other's gradient.
    save_operands(ctx, [x if w.is_learnt else None, w if x.is_learnt else None], [offsets])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Straight through: the gradients take the quantizing of x for the identity."""
    (x, w), (offsets,) = saved_operands(ctx)
    (x_dtype, w_dtype, bias_dtype), needs = ctx.dtypes, ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(needs)
    grad, cuts_rows = grad.contiguous(), ctx.ragged == "rows"
    if w is not None and cuts_rows:
        grads[0] = input_gradient(grad, w, offsets, x_dtype)
    elif w is not None:
        stack = arguments_of(grad.to(x_dtype))
        grads[0] = product(transposed_arguments(w), stack, offsets, x_dtype).T
    if x is not None:
        if ctx.act not in (None, AUTO):  # "auto" leaves alone what meets a dense weight
            x = arguments_of(_rounded(x.data, ctx.act, offsets, cuts_rows))
        turned, columns = arguments_of(grad.to(w_dtype).mT), transposed_arguments(x)
        if cuts_rows:
            grads[SPREAD] = product(turned, columns, offsets, w_dtype, "k")
        else:
            grads[SPREAD] = product(columns, turned, offsets, w_dtype).T
    if needs[2 * SPREAD + 1]:
        grads[2 * SPREAD + 1] = bias_gradient(grad, offsets, bias_dtype)
    return tuple(grads)


def _rounded(x: Tensor, act: str, offsets: Tensor, cuts_rows: bool) -> Tensor:
    """The values that the product saw, where what lies past the last offset swayed no scale."""
    indices = torch.arange(x.shape[0 if cuts_rows else 1], device=x.device)
    is_used = indices < pad(offsets, (1, 0)).amax()
    return torch.ops.scalemul._rounded(x.where(is_used[:, None] if cuts_rows else is_used, 0), act)


experts_library.register_backward("_grouped_linear", _save, _backward)
