"""A layer's three products. Each sums over another axis, so each tensor is quantized both ways.

    y  = x    @ W.T    over K
    dx = dy   @ W      over N
    dW = dy.T @ x      over the tokens

With `offsets` the weight is a stack, and each group of tokens has its own matrix.
"""

import torch
from torch import Tensor

from scalemul._kernels.quantize.recipe import Controls
from scalemul._ops import grouped_eager, matmul_eager, quantize_eager
from scalemul._ops.matmul_problem import LINEAR
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import requested_kernel
from scalemul._training import weight_cache
from scalemul._training.recipes import Role, quantizing


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    caches: bool,
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, QTensor | None]:
    """With x.T, for the weight's gradient. The last two say which gradients may follow."""
    along, *down = _quantized(x, recipe, "activation", dims_of(True, for_weight), offsets)
    if caches:
        w = weight_cache.for_forward(weight, recipe, for_x)
    else:
        w = weight_cache.afresh(weight, recipe, -1)
    y = _multiply(along, w, offsets, dtype, bias, requested_kernel(None))
    return y, down[0] if down else None


def backward(
    grad: Tensor,
    x: QTensor | None,
    weight: Tensor | None,
    offsets: Tensor | None,
    recipe: str,
    caches: bool,
    visit: int | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradient of x if `weight` is given, and that of the weight if `x`, as x.T, is."""
    dims = dims_of(weight is not None, x is not None)
    grads = _quantized(grad, recipe, "gradient", dims, offsets)
    grad_x = grad_weight = None
    if weight is not None:
        if caches:
            w = weight_cache.for_backward(weight, recipe, visit)
        else:
            w = weight_cache.afresh(weight, recipe, -2)
        grad_x = _multiply(grads[0], w, offsets, grad.dtype)
    if x is not None:
        grad_weight = _multiply(grads[-1], x, offsets, grad.dtype)
    return grad_x, grad_weight


def dims_of(along: bool, down: bool) -> tuple[int, ...]:
    return (-1,) * along + (-2,) * down


def _quantized(
    t: Tensor, recipe: str, role: Role, dims: tuple[int, ...], offsets: Tensor | None
) -> list[QTensor]:
    """What lies past the last group may hold anything, and must not sway a scale."""
    controls = Controls(end=None if offsets is None else offsets.amax())
    return quantize_eager.run(t, quantizing(recipe, role, dims, t.device), (), controls)


def _multiply(
    a: QTensor,
    b: QTensor,
    offsets: Tensor | None,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """a @ b.T. The groups cut a's rows if b is a stack, and otherwise the summed axis."""
    if offsets is None:
        return matmul_eager.multiply(a, b, bias, None, dtype, kernel, None, LINEAR)
    ragged = "rows" if b.data.ndim == 3 else "k"
    return grouped_eager.multiply(a, b, offsets, bias, None, (ragged, None, dtype, kernel, None))
