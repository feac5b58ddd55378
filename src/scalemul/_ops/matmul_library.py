"""The product as a torch.library op, for torch.compile and autograd. Eager inference skips it."""

from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import SCALED_FORMATS, block_of
from scalemul._ops import matmul_eager
from scalemul._ops.matmul_problem import LINEAR, Operand
from scalemul._qtensor import QTensor, assemble
from scalemul._selection.overrides import requested_kernel

_FORMATS = {(format.dtype, *block_of(format)): format for format in SCALED_FORMATS}

# `blocks` is a block's rows and columns, then where `b` starts inside its first one.
_library = torch.library.Library("scalemul", "DEF")
_library.define(
    "_linear(Tensor a, Tensor b, Tensor? scale, SymInt[] blocks, Tensor? bias, "
    "ScalarType out_dtype, str? kernel, str? instruction=None, bool is_gradient=False) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def multiply(
    a: Tensor,
    b: Operand,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    kernel: str | None,
    instruction: str | None,
) -> Tensor:
    """a[..., K] @ b[N, K].T + bias, for operands that have been checked."""
    if isinstance(b, QTensor):
        parts = b.data, b.scale, [*block_of(b.format), *b._offset]
        return torch.ops.scalemul._linear(a, *parts, bias, out_dtype, kernel, instruction)
    return torch.ops.scalemul._linear(a, b, None, [], bias, out_dtype, kernel, instruction)


def _operand(data: Tensor, scale: Tensor | None, blocks: list[int]) -> Operand:
    if scale is None:
        return data
    rows, columns, row_offset, k_offset = blocks
    return assemble(data, scale, _FORMATS[data.dtype, rows, columns], (row_offset, k_offset))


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
) -> Tensor:
    weight = _operand(b, scale, blocks)
    # Read here, so that compiled code obeys an override. Like `kernel=`, it leaves gradients alone.
    kernel = kernel if is_gradient else requested_kernel(kernel)
    return matmul_eager.multiply(a, weight, bias, None, out_dtype, kernel, instruction, LINEAR)


def _fake(
    a: Tensor,
    b: Tensor,
    scale: Tensor | None,
    blocks: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype,
    kernel: str | None,
    instruction: str | None = None,
    is_gradient: bool = False,
) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[0]), dtype=out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, scale, ctx.blocks, bias = inputs[:5]
    ctx.a_dtype, ctx.bias_dtype = a.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(a if b.requires_grad else None, b, scale)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, scale = ctx.saved_tensors
    grad_a = grad_b = grad_bias = None
    flat = grad.unsqueeze(0).flatten(0, -2)
    if ctx.needs_input_grad[0] and scale is None:
        grad_a = grad.to(b.dtype) @ b
    elif ctx.needs_input_grad[0]:
        swapped = [ctx.blocks[i] for i in (1, 0, 3, 2)]
        grad_a = torch.ops.scalemul._linear(
            grad, b.T, scale.T, swapped, None, ctx.a_dtype, None, is_gradient=True
        )
    if a is not None:
        grad_b = flat.to(a.dtype).T @ a.unsqueeze(0).flatten(0, -2)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[4]:
        grad_bias = flat.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return grad_a, grad_b, None, None, grad_bias, *[None] * (len(ctx.needs_input_grad) - 5)


_library.impl("_linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_linear", _fake, lib=_library)
torch.library.register_autograd("scalemul::_linear", _backward, setup_context=_save, lib=_library)
