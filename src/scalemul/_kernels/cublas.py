"""Dense operands go to torch.mm, which is cuBLAS on an NVIDIA GPU."""

import torch
from torch import Tensor

from scalemul._kernels import signatures
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec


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


SPEC = KernelSpec(
    name="torch_mm",
    op="matmul",
    signatures=signatures.DENSE,
    build=lambda problem, config, device: _multiply,
    rejects=_rejects,
    priority=TUNED,
)
