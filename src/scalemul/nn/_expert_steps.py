"""A layer of experts as grouped products, with gradients. It reads no value on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._ops import experts_library
from scalemul._ops.dispatch import needs_gradient
from scalemul._ops.expert_steps import Gating, Groups, run_steps
from scalemul._ops.grouped import grouped_linear
from scalemul._ops.grouped_eager import Options
from scalemul.nn._input_scale import quantize_rows
from scalemul.nn._quant_stack import Projection


class Steps(NamedTuple):
    stacks: dict[str, Projection]  # gate_up, or up and any gate; and down
    gating: Gating
    first: int  # the id of its first expert

    def run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """In FP32, with `moe`'s roundings."""
        stacks = self.stacks

        def times(name: str, rows: Tensor, groups: Groups) -> Tensor:
            one = stacks[name]
            if needs_gradient(rows, one.bias):
                return _Product.apply(rows, one.bias, one, groups.offsets, groups.experts)
            return _product(rows, one, groups.offsets, groups.experts)

        count = stacks["down"].weight.shape[0]
        return run_steps(
            x, weights, ids, times, self.gating, experts=count, first=self.first, stacks=stacks
        )


class WithGradientsOfSteps(torch.autograd.Function):
    """Gives `run`'s own bits and keeps only its inputs. The backward pass runs the steps."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], steps: Steps, *tensors: Any) -> Tensor:
        """`tensors` are x, the ids, the weights and each stack's bias."""
        ctx.steps = steps
        ctx.save_for_backward(*tensors)
        return run(*tensors[:3])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, steps = ctx.needs_input_grad[2:], ctx.steps
        # New leaves, since the weights were computed from x and hooks must fire only once.
        x, ids, weights, *biases = leaves = [
            t.detach().requires_grad_() if need else t
            for t, need in zip(ctx.saved_tensors, needs, strict=True)
        ]
        pairs = zip(steps.stacks.items(), biases, strict=True)
        stacks = {name: one._replace(bias=bias) for (name, one), bias in pairs}
        with torch.enable_grad():
            y = steps._replace(stacks=stacks).run(x, ids, weights)
        wanted = [t for t, need in zip(leaves, needs, strict=True) if need]
        found = iter(torch.autograd.grad(y, wanted, grad.float()))
        return None, None, *(next(found) if need else None for need in needs)


def _product(rows: Tensor, one: Projection, offsets: Tensor, experts: Tensor) -> Tensor:
    """In FP32, for rows that are sorted by their `experts`."""
    weight, bias, act, scale = one
    if scale is None or act is None:
        return grouped_linear(rows, weight, offsets, bias, act=act, out_dtype=torch.float32)
    codes, factor = quantize_rows(rows, act, scale[experts, None])
    y = grouped_linear(codes, weight, offsets, out_dtype=torch.float32)
    y = y if factor is None else y * factor
    return y if bias is None else y + bias[experts]


class _Product(torch.autograd.Function):
    """As in `linear`, the gradients pass straight through `act`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, bias: Any, one: Projection, offsets: Tensor, experts: Tensor
    ) -> Tensor:
        ctx.transposed, ctx.dtype = one.weight.T, rows.dtype
        ctx.save_for_backward(bias, offsets, experts)
        return _product(rows, one, offsets, experts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (bias, offsets, experts), grad = ctx.saved_tensors, grads[0]
        grad_rows = grad_bias = None
        if ctx.needs_input_grad[0]:  # the op itself, as torch.compile refuses the checks here
            options = Options("rows", None, ctx.dtype, None, None)
            operands = grad.to(ctx.dtype), ctx.transposed, offsets
            grad_rows = experts_library.grouped_linear(*operands, None, options)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.new_zeros(bias.shape).index_add(0, experts, grad).to(bias.dtype)
        return grad_rows, grad_bias, None, None, None
