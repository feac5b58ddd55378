"""Dense operands go to torch.mm, which is cuBLAS on an NVIDIA GPU."""

import torch
from torch import Tensor

from scalemul._kernels import signatures
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch

CPU_TILE_K = 32


def _rejects(problem: Problem) -> str | None:
    dtype = problem.signature["a"].dtype
    for name, other in (("output", problem.out_dtype), ("bias", problem.bias_dtype)):
        if other not in (None, dtype):
            return f"the {name} is {other}, and it needs the operands' {dtype}"
    return None


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(a, b.T, out=out)
    else:
        torch.addmm(bias, a, b.T, out=out)


def _multiply_padded(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    padding = 0, -a.shape[1] % CPU_TILE_K
    _multiply(torch.nn.functional.pad(a, padding), torch.nn.functional.pad(b, padding), bias, out)


def _build(problem: Problem, config: None, device: torch.device) -> Launch:
    # On CPUs with AMX torch reads a K tail on into the next row and multiplies that by zero,
    # which hands one token's NaN or Inf to the token before it.
    is_16_bit = problem.signature["a"].dtype.itemsize == 2
    may_leak = device.type == "cpu" and is_16_bit and problem.m > 1 and problem.k % CPU_TILE_K
    return _multiply_padded if may_leak else _multiply


SPEC = KernelSpec(
    name="torch_mm",
    op="matmul",
    signatures=signatures.DENSE,
    build=_build,
    rejects=_rejects,
    priority=TUNED,
)
