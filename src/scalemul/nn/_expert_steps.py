"""A layer of experts that one call of `moe` would not give, as grouped products."""

import torch
from torch import Tensor

from scalemul._ops.expert_steps import Gating, Groups, run_steps
from scalemul._ops.grouped import grouped_linear
from scalemul._ops.op_arguments import arguments_of
from scalemul._ops.straight_through import straight_through
from scalemul.nn._input_scale import quantize_rows
from scalemul.nn._quant_stack import Projection


def sum_by_steps(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stacks: dict[str, Projection],
    gating: Gating,
    first: int,
) -> Tensor:
    """In FP32, with `moe`'s roundings. `first` is the id of the stacks' first expert."""

    def times(name: str, rows: Tensor, groups: Groups) -> Tensor:
        return _product(rows, stacks[name], groups)

    count = stacks["down"].weight.shape[0]
    return run_steps(x, weights, ids, times, gating, experts=count, first=first, stacks=stacks)


def _product(rows: Tensor, one: Projection, groups: Groups) -> Tensor:
    (weight, bias, act, scale), (offsets, experts, _) = one, groups
    if scale is None or act is None:
        return grouped_linear(rows, weight, offsets, bias, act=act, out_dtype=torch.float32)
    codes, factor = quantize_rows(rows, act, scale[experts, None])
    y = grouped_linear(codes, weight, offsets, out_dtype=torch.float32)
    y = y if factor is None else y * factor
    y = y if bias is None else y + bias.detach()[experts]
    return straight_through(y, rows, arguments_of(weight), offsets, bias)
