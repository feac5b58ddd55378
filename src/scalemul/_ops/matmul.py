"""The public products."""

import torch
from torch import Tensor

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._ops import matmul_eager, matmul_library
from scalemul._ops.matmul_problem import LINEAR, MATMUL, Names, Operand, check_operands, check_types


def linear(
    x: Tensor,
    w: Operand,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`x[..., K] @ w[N, K].T + bias`, like `torch.nn.functional.linear`, summed in FP32.

    The result has `out_dtype`, else `out`'s dtype, else `x`'s. `kernel` names the kernel to use;
    one that cannot take the operands is refused with its reason.
    """
    return _multiply(x, w, bias, out, out_dtype, kernel, LINEAR)


def matmul(
    a: Tensor,
    b: Operand,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`a[..., K] @ b[K, N] + bias`. `matmul(x, w.T)` is `linear(x, w)`."""
    check_types(a, b, bias, out, MATMUL)
    return _multiply(a, b.T, bias, out, out_dtype, kernel, MATMUL)


def _multiply(
    a: Tensor,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    names: Names,
) -> Tensor:
    needs_grad = torch.is_grad_enabled() and (
        getattr(a, "requires_grad", False)
        or getattr(b, "requires_grad", False)
        or getattr(bias, "requires_grad", False)
        or getattr(out, "requires_grad", False)
    )
    if not (needs_grad or torch.compiler.is_compiling()):
        return matmul_eager.multiply(a, b, bias, out, out_dtype, kernel, names)
    result = matmul_library.multiply(
        a, b, bias, check_operands(a, b, bias, out, out_dtype, names), kernel
    )
    return result if out is None else out.copy_(result)
