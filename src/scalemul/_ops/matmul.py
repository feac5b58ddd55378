"""The public products."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._formats.tensor_format import FormatLike
from scalemul._ops import matmul_eager, matmul_library
from scalemul._ops.act import checked_act
from scalemul._ops.autocast import any_autocast, autocast, autocast_changes_nothing
from scalemul._ops.checks import check_choice, check_writable
from scalemul._ops.dispatch import filled, is_plain, ops_are_intercepted, refuse_tangents
from scalemul._ops.matmul_problem import LINEAR, MATMUL, Names, check_operands, check_types
from scalemul._ops.operands import Operand
from scalemul._qtensor import QTensor
from scalemul._qtensor.origins import guarded, is_constant
from scalemul._selection.overrides import requested_kernel


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    *,
    act: FormatLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    instruction: str | None = None,
) -> Tensor:
    """`x[..., K] @ w[N, K].T + bias`, like `torch.nn.functional.linear`, summed in FP32.

    `act` is a format to quantize `x` to first, or "auto" to do so only where that is faster.
    The result has `out_dtype`, else `out`'s dtype, else a dense operand's, else BF16. `kernel`
    names the kernel to use and `instruction` the family of matrix instruction; a choice that cannot
    be met is refused with the reason.
    """
    return _multiply(x, w, bias, out, out_dtype, kernel, instruction, LINEAR, act)


def matmul(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    instruction: str | None = None,
) -> Tensor:
    """`a[..., K] @ b[K, N] + bias`. `matmul(x, w.T)` is `linear(x, w)`."""
    check_types(a, b, bias, out, MATMUL)
    return _multiply(a, b.T, bias, out, out_dtype, kernel, instruction, MATMUL, None)


def _multiply(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    kernel: str | None,
    instruction: str | None,
    names: Names,
    act: FormatLike | None,
) -> Tensor:
    if not torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            refuse_tangents({names.a: a, names.b: b, "bias": bias})
        if _is_plain_call(a, b, bias, out, names is LINEAR):
            kernel = requested_kernel(kernel)
            return matmul_eager.multiply(
                a, b, bias, out, out_dtype, kernel, instruction, names, act
            )

    check_types(a, b, bias, out, names)
    check_choice(kernel, instruction)
    act = checked_act(act, isinstance(a, QTensor), names.a)
    (a, b, bias), out_dtype = autocast((a, b, bias), out, out_dtype)
    out_dtype = check_operands(a, b, bias, out, out_dtype, names)
    if out is not None and not torch.compiler.is_compiling():
        check_writable(out)
    result = matmul_library.multiply(a, b, bias, out_dtype, kernel, instruction, act)
    result = guarded(guarded(result, a, names.a), b, names.b, is_weight=names == LINEAR)
    return filled(out, result)


def _is_plain_call(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor | None, is_weight: bool
) -> bool:
    """Whether PyTorch's dispatcher would add nothing, so that the call may go around it."""
    return (
        (is_constant(a, False) if isinstance(a, QTensor) else is_plain(a))
        and (is_constant(b, is_weight) if isinstance(b, QTensor) else is_plain(b))
        and (bias is None or is_plain(bias))
        and (out is None or is_plain(out))
        and not ops_are_intercepted()
        and (not any_autocast() or autocast_changes_nothing(a, b))
    )
