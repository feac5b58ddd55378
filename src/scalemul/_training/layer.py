"""The differentiable product of a layer that trains in low precision, with its checks."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from scalemul._errors import FormatError
from scalemul._ops.autocast import autocast_dtype
from scalemul._ops.checks import check_dense_dtypes, check_devices, check_same_dtype
from scalemul._ops.dispatch import needs_gradient, refuse_tangents
from scalemul._ops.grouped_problem import check_offsets
from scalemul._qtensor import check_tensor
from scalemul._training.library import train_forward


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    recipe: str,
    caches: bool,
    is_training: bool,
) -> Tensor:
    """x[..., K] @ weight[N, K].T + bias or, with `offsets`, `grouped_linear` of a stack.

    Under autocast x and the weight are quantized as they are, with no cast before that.
    """
    _check(x, weight, bias, offsets)
    if (dtype := autocast_dtype(x)) is None:
        check_same_dtype(weight, x, "the weight", "the input")
        dtype = x.dtype
    rows = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    # In training a pass with no gradients is often a checkpoint's first, and another will follow.
    wanted = is_training or needs_gradient(x), _may_be_learnt(weight)
    addend = None if bias is None else bias.to(dtype)
    y, _, _ = train_forward(rows, weight, addend, offsets, recipe, dtype, caches, *wanted)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])


def is_dtensor(t: object) -> bool:
    """By name, since importing DTensor takes longer than importing scalemul."""
    return type(t).__name__ == "DTensor"


def _may_be_learnt(weight: Tensor) -> bool:
    """Under vmap a stack of weights does not show that it needs a gradient."""
    return torch.is_grad_enabled() and (
        weight.requires_grad or torch._C._are_functorch_transforms_active()
    )


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None) -> None:
    check_tensor(x, "the input")
    if is_dtensor(weight) or is_dtensor(x):
        raise FormatError(
            f"the {'weight' if is_dtensor(weight) else 'input'} is a DTensor; expected a whole "
            "tensor. This layer cannot be tensor-parallel, and under fully_shard it must be called "
            "through the module that was sharded"
        )
    is_grouped = weight.ndim == 3
    if not is_grouped and (weight.ndim != 2 or offsets is not None):
        expected = f"[{'' if offsets is None else 'groups, '}out_features, in_features]"
        raise FormatError(f"the weight has shape {list(weight.shape)}; expected {expected}")
    k = weight.shape[-1]
    if not x.ndim or x.shape[-1] != k or (is_grouped and x.ndim != 2):
        expected = f"[{'M' if is_grouped else '...'}, {k}], since in_features is {k}"
        raise FormatError(f"the input has shape {list(x.shape)}; expected {expected}")
    if is_grouped:
        check_tensor(offsets, "offsets")
        assert offsets is not None
        check_offsets(offsets, weight.shape[0])
    check_dense_dtypes({"the input": x, "the weight": weight, "the bias": bias})
    check_devices(weight, "the weight", {"the input": x, "the bias": bias, "offsets": offsets})
    if not torch.compiler.is_compiling() and forward_ad._current_level >= 0:
        refuse_tangents({"the input": x, "the weight": weight, "the bias": bias})
