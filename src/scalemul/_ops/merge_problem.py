"""Checks `merge_attention`'s operands, and describes them as a MergeProblem."""

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import TensorFormat, dense_format
from scalemul._kernels.attention.heads import Heads, heads_of, whole_heads
from scalemul._kernels.attention.merge_problem import MERGE, MergeProblem
from scalemul._ops.checks import check_devices
from scalemul._qtensor import check_tensor
from scalemul._targets import Target


def check_operands(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> None:
    check_outputs(out_a, out_b)
    _check_beside(lse_a, "lse_a", out_a.shape[:-1], torch.float32, out_a)
    _check_beside(lse_b, "lse_b", out_a.shape[:-1], torch.float32, out_a)


def check_outputs(out_a: Tensor, out_b: Tensor) -> None:
    check_tensor(out_a, "out_a")
    dense_format(out_a.dtype, "out_a")
    if out_a.ndim < 2:
        raise FormatError(f"out_a has shape {list(out_a.shape)}; expected [..., heads, dim]")
    _check_beside(out_b, "out_b", out_a.shape, out_a.dtype, out_a)


def _check_beside(
    t: Tensor, name: str, shape: torch.Size, dtype: torch.dtype, out_a: Tensor
) -> None:
    check_tensor(t, name)
    if t.dtype != dtype:
        raise FormatError(f"{name} has dtype {t.dtype}; expected {dtype}")
    if t.shape != shape:
        raise FormatError(f"{name} has shape {list(t.shape)}; expected {list(shape)}, from out_a's")
    check_devices(out_a, "out_a", {name: t})


def sizes_of(out: Tensor) -> tuple[int, int, int]:
    """Its tokens, heads and head size."""
    return out.shape[:-2].numel(), out.shape[-2], out.shape[-1]


def problem_of(out_a: Tensor, out_b: Tensor, target: Target) -> MergeProblem:
    """For outputs that have been checked."""
    sizes, format = sizes_of(out_a), dense_format(out_a.dtype, "out_a")
    a, b = (heads_of(t if t.ndim == 3 else t.reshape(sizes)) for t in (out_a, out_b))
    return problem_with(target, format, sizes, a, b)


def problem_with(
    target: Target, format: TensorFormat, sizes: tuple[int, int, int], a: Heads, b: Heads
) -> MergeProblem:
    tokens, heads, dim = sizes
    return MergeProblem(
        op=MERGE,
        signature=format_signature(a=format),
        target=target,
        m=tokens,
        n=heads,
        k=dim,
        a=a,
        b=b,
        out=whole_heads(format, heads, dim),
        out_dtype=format.dtype,
    )
