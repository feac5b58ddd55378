"""The product as a torch.library op, for torch.compile and autograd. Eager inference skips it."""

from typing import Any

import torch
from torch import Tensor

from scalemul._ops import differentiable, matmul_eager
from scalemul._ops.act import AUTO
from scalemul._ops.matmul_problem import LINEAR
from scalemul._ops.op_arguments import (
    Arguments,
    arguments_of,
    operand_of,
    rows_of,
    save_operands,
    saved_operands,
    transposed_arguments,
)
from scalemul._ops.operands import Operand
from scalemul._ops.quantize import quantize_activations
from scalemul._qtensor import flattened
from scalemul._selection.overrides import requested_kernel
from scalemul._targets.fp8_types import format_on_device

# Each operand is spread out as op_arguments.py says. Exported programs hold calls of this op, so it
# only gains trailing defaults.
_library = torch.library.Library("scalemul", "DEF")
_library.define(
    "_linear(Tensor a, Tensor b, Tensor? scale, SymInt[] blocks, Tensor? bias, "
    "ScalarType out_dtype, str? kernel, str? instruction=None, bool is_gradient=False, "
    "Tensor? a_scale=None, SymInt[]? a_blocks=None, str? act=None, str? kind=None, "
    "Tensor? global_scale=None, str? a_kind=None, Tensor? a_global_scale=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define("_rounded(Tensor a, str act) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))


def multiply(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    kernel: str | None,
    instruction: str | None,
    act: str | None = None,
) -> Tensor:
    """a[..., K] @ b[N, K].T + bias, for operands that have been checked."""
    if isinstance(a, Tensor):
        return _call(Arguments(a), arguments_of(b), bias, out_dtype, kernel, instruction, act)
    result = _call(
        arguments_of(flattened(a)), arguments_of(b), bias, out_dtype, kernel, instruction
    )
    return result if len(a.shape) == 2 else result.view(*a.shape[:-1], b.shape[0])


def _call(
    a: Arguments,
    b: Arguments,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    kernel: str | None = None,
    instruction: str | None = None,
    act: str | None = None,
    is_gradient: bool = False,
) -> Tensor:
    options = bias, out_dtype, kernel, instruction, is_gradient
    kinds = b.kind, b.global_scale, a.kind, a.global_scale
    return _linear(a.data, b.data, b.scale, b.blocks, *options, a.scale, a.blocks, act, *kinds)


def _run(
    a: Tensor,
    b: Tensor,
    scale: Tensor | None,
    blocks: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    kernel: str | None,
    instruction: str | None = None,
    is_gradient: bool = False,
    a_scale: Tensor | None = None,
    a_blocks: list[int] | None = None,
    act: str | None = None,
    kind: str | None = None,
    global_scale: Tensor | None = None,
    a_kind: str | None = None,
    a_global_scale: Tensor | None = None,
) -> Tensor:
    x = operand_of(a, a_scale, a_blocks, a_kind, a_global_scale)
    weight = operand_of(b, scale, blocks, kind, global_scale)
    # Read here, so that compiled code obeys an override. Like `kernel=`, it leaves gradients alone.
    kernel = kernel if is_gradient else requested_kernel(kernel)
    return matmul_eager.multiply(x, weight, bias, None, out_dtype, kernel, instruction, LINEAR, act)


def _fake(
    a: Tensor,
    b: Tensor,
    scale: Tensor | None,
    blocks: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    *options: Any,
) -> Tensor:
    a_blocks, _, kind, _, a_kind = (*options, *[None] * 9)[4:9]  # defaults are left off the end
    leading = a.shape[:-1] if a_kind is None else (rows_of(a, a_blocks, a_kind),)
    return a.new_empty((*leading, rows_of(b, blocks, kind)), dtype=out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, scale, blocks, bias = inputs[:5]
    a_scale, a_blocks, ctx.act, kind, global_scale, a_kind, a_global_scale = inputs[9:]
    ctx.dtypes = a.dtype, b.dtype, None if bias is None else bias.dtype
    x = Arguments(a, a_scale, a_blocks, a_kind, a_global_scale)
    w = Arguments(b, scale, blocks, kind, global_scale)
    # Each is kept only for the other's gradient.
    save_operands(ctx, [x if w.is_learnt else None, w if x.is_learnt else None], [])


def times(grad: Tensor, matrix: Arguments, dtype: torch.dtype) -> Tensor:
    """`grad` @ a quantized matrix."""
    return _call(Arguments(grad), transposed_arguments(matrix), None, dtype, is_gradient=True)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Straight through: the gradients take the quantizing of `a` for the identity."""
    ((x, w), _), (a_dtype, b_dtype, bias_dtype) = saved_operands(ctx), ctx.dtypes
    grad_a = grad_b = grad_bias = None
    flat = grad.unsqueeze(0).flatten(0, -2)
    if w is not None:
        grad_a = grad.to(b_dtype) @ w.data if w.scale is None else times(grad, w, a_dtype)
    if x is not None and x.scale is not None:
        grad_b = times(flat.T, x, b_dtype)
    elif x is not None:
        a = x.data.unsqueeze(0).flatten(0, -2)
        if ctx.act not in (None, AUTO):  # "auto" leaves alone what meets a dense weight
            a = torch.ops.scalemul._rounded(a, ctx.act)
        grad_b = flat.to(a.dtype).T @ a
    if bias_dtype is not None and ctx.needs_input_grad[4]:
        grad_bias = flat.sum(0, dtype=torch.float32).to(bias_dtype)
    return grad_a, grad_b, None, None, grad_bias, *[None] * (len(ctx.needs_input_grad) - 5)


def _rounded(a: Tensor, act: str) -> Tensor:
    """The values that the product saw."""
    if not a.numel():
        return a.new_empty(a.shape)
    return quantize_activations(a, format_on_device(act, a.device)).dequantize(a.dtype)


_library.impl("_rounded", _rounded, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_rounded", lambda a, act: a.new_empty(a.shape), lib=_library)
torch.library.register_autograd("scalemul::_rounded", lambda ctx, grad: (grad, None), lib=_library)
_linear = differentiable.register(_library, "_linear", _run, _fake, _backward, _save)
