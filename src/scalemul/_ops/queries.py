"""Asking which kernel a call would get, from its operands or from their description."""

import torch
from torch import Tensor

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import FormatLike, dense_format
from scalemul._ops.matmul_problem import (
    MATMUL,
    Operand,
    check_kernel_type,
    check_operands,
    check_types,
    destination_of,
    problem_of,
)
from scalemul._selection.explanation import Explanation, explain_plan
from scalemul._selection.plan import Plan, plan_for
from scalemul._selection.problem import Layout, Problem
from scalemul._selection.registry import check_roles
from scalemul._targets import TargetLike, as_target


def select_kernel(
    op: str,
    *,
    target: TargetLike | None = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    **roles: FormatLike | Operand,
) -> Plan:
    """The plan for a call, without compiling or running anything.

    Give each role a format, with `m`, `n` and `k`, for contiguous operands; or give the operands
    themselves as the op takes them (`a=x, b=w.T`, and any `bias` and `out`), so that their strides
    count too.
    """
    check_roles(op, roles)
    check_kernel_type(kernel)
    a, b = roles["a"], roles["b"]
    if isinstance(a, Operand) and isinstance(b, Operand):
        if (m, n, k) != (None, None, None):
            raise FormatError("m, n or k is given beside the operands; expected one or the other")
        problem = _problem_of_operands(a, b, bias, out, out_dtype, target)
    elif isinstance(a, Operand) or isinstance(b, Operand):
        raise FormatError("a and b are an operand and a format; expected two of either")
    elif bias is not None or out is not None:
        raise FormatError("bias or out is given beside formats; expected operands for a and b")
    else:
        sizes = _size("m", m), _size("n", n), _size("k", k)
        problem = _problem_of_formats(op, a, b, sizes, out_dtype, target)
    return plan_for(problem, kernel)


def explain(
    op: str,
    *,
    target: TargetLike | None = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    **roles: FormatLike | Operand,
) -> Explanation:
    """What `select_kernel` chooses, and why each other kernel lost. It prints as a table."""
    plan = select_kernel(
        op,
        target=target,
        m=m,
        n=n,
        k=k,
        bias=bias,
        out_dtype=out_dtype,
        out=out,
        kernel=kernel,
        **roles,
    )
    return explain_plan(plan, forced=kernel is not None)


def _size(name: str, size: object) -> int:
    if not isinstance(size, int) or isinstance(size, bool) or size < 1:
        raise FormatError(f"{name} is {size!r}; expected a size of 1 or more")
    return size


def _problem_of_operands(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    target: TargetLike | None,
) -> Problem:
    check_types(a, b, bias, out, MATMUL)
    assert isinstance(a, Tensor)
    out_dtype = check_operands(a, b.T, bias, out, out_dtype, MATMUL)
    m, k, n = map(_size, "mkn", (a.shape[:-1].numel(), *b.shape))
    resolved = as_target(a.device if target is None else target)
    return problem_of(a.reshape(m, k), b.T, bias, destination_of(out, m, n), out_dtype, resolved)


def _problem_of_formats(
    op: str,
    a: FormatLike,
    b: FormatLike,
    sizes: tuple[int, int, int],
    out_dtype: torch.dtype | None,
    target: TargetLike | None,
) -> Problem:
    signature, (m, n, k) = format_signature(a=a, b=b), sizes
    if out_dtype is not None:
        dense_format(out_dtype, "the result (out_dtype)")
    return Problem(
        op=op,
        signature=signature,
        target=as_target(target),
        m=m,
        n=n,
        k=k,
        a=Layout((k, 1)),
        b=Layout((k, 1)),
        out=Layout((n, 1)),
        out_dtype=out_dtype or signature["a"].dtype,
    )
