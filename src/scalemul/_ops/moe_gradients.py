"""The backward pass of `moe`. Only the inputs are kept, and the layer runs again as steps."""

from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import as_format
from scalemul._kernels.experts.layer import rows_share_a_scale
from scalemul._ops import experts_library
from scalemul._ops.act import AUTO
from scalemul._ops.expert_steps import Groups, run_steps
from scalemul._ops.grouped_gradients import product
from scalemul._ops.moe_eager import Options
from scalemul._ops.moe_problem import checked_activation
from scalemul._ops.op_arguments import (
    SPREAD,
    Arguments,
    arguments_of,
    operand_of,
    save_operands,
    saved_operands,
)
from scalemul._ops.quantize import quantize_activations
from scalemul._ops.straight_through import straight_through
from scalemul._qtensor import QTensor
from scalemul._qtensor.stacks import with_separate_rows
from scalemul._selection.described_experts import inner_format

# Where the op takes x, the two stacks, the weights and the two biases.
_PLACES = (0, SPREAD, 2 * SPREAD, 3 * SPREAD, 3 * SPREAD + 2, 3 * SPREAD + 3)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands = [Arguments(*inputs[start : start + SPREAD]) for start in _PLACES[:3]]
    save_operands(ctx, operands, inputs[3 * SPREAD :][:4])
    ctx.options = Options(*inputs[3 * SPREAD + 4 :])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    operands, (weights, ids, *biases) = saved_operands(ctx)
    tensors = [*(operand.data for operand in operands), weights, *biases]
    is_dense = [operand.scale is None for operand in operands] + [True] * 3
    wanted = [i for i, place in enumerate(_PLACES) if ctx.needs_input_grad[place] and is_dense[i]]
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if not wanted:
        return tuple(grads)
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, since the weights may have been computed from x, and hooks must fire only once.
        tensors = [t.view_as(t) if i in wanted else t for i, t in enumerate(tensors)]
        x, *stacks = (one._replace(data=t) for one, t in zip(operands, tensors, strict=False))
        y = _layer(x, stacks, tensors[4:], tensors[3], ids, ctx.options)
    inputs = [tensors[i] for i in wanted]
    found = torch.autograd.grad(y, inputs, grad.float(), create_graph=is_differentiated)
    for i, one in zip(wanted, found, strict=True):
        grads[_PLACES[i]] = one
    return tuple(grads)


def _layer(
    given: Arguments,
    stacks: list[Arguments],
    biases: list[Any],
    weights: Tensor,
    ids: Tensor,
    options: Options,
) -> Tensor:
    """Its products meet the codes that `moe`'s did."""
    x, act, codes, inner = operand_of(*given), options.act, None, None
    if isinstance(x, QTensor):
        codes, inner = with_separate_rows(x), inner_format(x.format)
        x = weights.new_zeros((), dtype=options.out_dtype).expand(x.shape)  # for its shape and type
    elif act not in (None, AUTO) and rows_share_a_scale(as_format(act)):
        # The gathered rows would share other scales than the tokens did.
        codes = quantize_activations(x.detach().unsqueeze(0).flatten(0, -2), act)

    def times(name: str, rows: Tensor, groups: Groups) -> Tensor:
        which, offsets = int(name == "down"), groups.offsets
        w, bias = stacks[which], biases[which]
        if name == "gate_up" and codes is not None:
            parts = (torch.ops.scalemul._rows_at(part, groups.tokens) for part in codes._held)
            q = codes._with_parts(next(parts), next(parts), codes.global_scale)
        elif inner is not None:
            q = quantize_activations(rows.detach(), inner)
        else:
            return product(arguments_of(rows), w, offsets, torch.float32, bias=bias, act=act)
        y = product(arguments_of(q), w, offsets, torch.float32, bias=bias)
        return straight_through(y, rows, w, offsets)

    gating = checked_activation(options.activation, options.alpha, options.limit)
    experts, first = stacks[1].data.shape[0], (options.local_experts or (0,))[0]
    return run_steps(x, weights, ids, times, gating, experts=experts, first=first)


def _rows_at(t: Tensor, rows: Tensor) -> Tensor:
    held = t.view(torch.uint8) if t.itemsize == 1 else t
    return held.index_select(0, rows).view(t.dtype)


# An op, since Inductor cannot move 8-bit floats on every card.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define("_rows_at(Tensor t, Tensor rows) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("_rows_at", _rows_at, "CompositeExplicitAutograd")
torch.library.register_fake(
    "scalemul::_rows_at", lambda t, rows: t.new_empty(rows.shape[0], t.shape[1]), lib=_library
)
experts_library.register_backward("_moe", _save, _backward)
