"""The product as a torch.library op, for torch.compile and autograd. Eager inference skips it."""

from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import FP32_SCALED_FORMATS, block_of
from scalemul._formats.tiles import TILE_SIDE, as_matrix
from scalemul._ops import matmul_eager
from scalemul._ops.act import AUTO
from scalemul._ops.matmul_problem import LINEAR, Operand
from scalemul._ops.quantize import quantize_activations
from scalemul._qtensor import QTensor, assemble, flattened
from scalemul._selection.overrides import requested_kernel
from scalemul._targets.fp8_types import format_on_device
from scalemul._tiled_qtensor import TiledQTensor

_FORMATS = {(format.dtype, *block_of(format)): format for format in FP32_SCALED_FORMATS}

# `blocks` is a block's rows and columns, then where `b` starts inside its first one. A `b` of four
# dimensions is tiled. Exported programs hold calls of this op, so it only gains trailing defaults.
_library = torch.library.Library("scalemul", "DEF")
_library.define(
    "_linear(Tensor a, Tensor b, Tensor? scale, SymInt[] blocks, Tensor? bias, "
    "ScalarType out_dtype, str? kernel, str? instruction=None, bool is_gradient=False, "
    "Tensor? a_scale=None, SymInt[]? a_blocks=None, str? act=None) -> Tensor",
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
    rest = *_parts(b), bias, out_dtype, kernel, instruction
    if isinstance(a, Tensor):
        return torch.ops.scalemul._linear(a, *rest, act=act)
    data, scale, blocks = _parts(flattened(a))
    result = torch.ops.scalemul._linear(data, *rest, False, scale, blocks)
    return result if len(a.shape) == 2 else result.view(*a.shape[:-1], b.shape[0])


def _parts(t: Operand) -> tuple[Tensor, Tensor | None, list[int]]:
    if isinstance(t, QTensor):
        return t.data, t.scale, [*block_of(t.format), *t._offset]
    return t, None, []


def _operand(data: Tensor, scale: Tensor | None, blocks: list[int] | None) -> Operand:
    if scale is None or blocks is None:
        return data
    rows, columns, row_offset, k_offset = blocks
    format, offset = _FORMATS[data.dtype, rows, columns], (row_offset, k_offset)
    if data.ndim == 2:
        return assemble(data, scale, format, offset)
    is_as_stored = data.stride()[1:] == (TILE_SIDE**2, TILE_SIDE, 1)  # a compiler may change that
    return TiledQTensor(data if is_as_stored else data.contiguous(), scale, format, offset)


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
) -> Tensor:
    x, weight = _operand(a, a_scale, a_blocks), _operand(b, scale, blocks)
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
    *options: object,
) -> Tensor:
    n = b.shape[0] if b.ndim == 2 else b.shape[0] * TILE_SIDE
    return a.new_empty((*a.shape[:-1], n), dtype=out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, scale, ctx.blocks, bias = inputs[:5]
    a_scale, ctx.a_blocks, ctx.act = inputs[9:]
    ctx.a_dtype, ctx.bias_dtype = a.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(*((a, a_scale) if b.requires_grad else (None, None)), b, scale)


def _times(
    grad: Tensor, data: Tensor, scale: Tensor, blocks: list[int], dtype: torch.dtype
) -> Tensor:
    """`grad` @ the quantized matrix that has these parts."""
    if data.ndim == 4:
        data = as_matrix(data)
    swapped = [blocks[i] for i in (1, 0, 3, 2)]
    return torch.ops.scalemul._linear(
        grad, data.T, scale.T, swapped, None, dtype, None, is_gradient=True
    )


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Straight through: the gradients take the quantizing of `a` for the identity."""
    a, a_scale, b, scale = ctx.saved_tensors
    grad_a = grad_b = grad_bias = None
    flat = grad.unsqueeze(0).flatten(0, -2)
    if ctx.needs_input_grad[0] and scale is None:
        grad_a = grad.to(b.dtype) @ b
    elif ctx.needs_input_grad[0]:
        grad_a = _times(grad, b, scale, ctx.blocks, ctx.a_dtype)
    if a_scale is not None:
        grad_b = _times(flat.T, a, a_scale, ctx.a_blocks, b.dtype)
    elif a is not None:
        a = a.unsqueeze(0).flatten(0, -2)
        if ctx.act not in (None, AUTO):  # "auto" leaves alone what meets a dense weight
            a = torch.ops.scalemul._rounded(a, ctx.act)
        grad_b = flat.to(a.dtype).T @ a
    if ctx.bias_dtype is not None and ctx.needs_input_grad[4]:
        grad_bias = flat.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return grad_a, grad_b, None, None, grad_bias, *[None] * (len(ctx.needs_input_grad) - 5)


def _rounded(a: Tensor, act: str) -> Tensor:
    """The values that the product saw."""
    if not a.numel():
        return a.new_empty(a.shape)
    return quantize_activations(a, format_on_device(act, a.device)).dequantize(a.dtype)


_library.impl("_rounded", _rounded, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_rounded", lambda a, act: a.new_empty(a.shape), lib=_library)
torch.library.register_autograd("scalemul::_rounded", lambda ctx, grad: (grad, None), lib=_library)
_library.impl("_linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_linear", _fake, lib=_library)
torch.library.register_autograd("scalemul::_linear", _backward, setup_context=_save, lib=_library)
