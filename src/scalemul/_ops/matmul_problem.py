"""Checks the operands of `linear` and `matmul`, and describes them as a Problem."""

from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._ops.checks import (
    check_dense_dtypes,
    check_devices,
    check_operand_type,
    check_same_dtype,
    result_dtype,
)
from scalemul._ops.operands import Operand, format_of, layout_of
from scalemul._qtensor import check_tensor
from scalemul._selection.problem import Layout, Problem
from scalemul._targets import Target


class Names(NamedTuple):
    """What the caller calls the operands, so that errors speak of what it passed."""

    a: str
    b: str
    b_shape: str


LINEAR, MATMUL = Names("x", "w", "[N, K]"), Names("a", "b", "[K, N]")


def check_types(a: object, b: Operand, bias: object, out: object, names: Names) -> None:
    check_operand_type(a, names.a)
    check_operand_type(b, names.b)
    if len(b.shape) != 2:
        raise FormatError(f"{names.b} has shape {list(b.shape)}; expected {names.b_shape}")
    for name, optional in (("bias", bias), ("out", out)):
        if optional is not None:
            check_tensor(optional, name)


def check_operands(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    names: Names,
) -> torch.dtype:
    """Checks a[..., K] against b[N, K] and returns the dtype of the result."""
    check_types(a, b, bias, out, names)
    n, k = b.shape
    if not a.shape or a.shape[-1] != k:
        raise FormatError(
            f"{names.a} has shape {list(a.shape)}; expected [..., {k}], since {names.b} has K = {k}"
        )
    check_dense_dtypes({names.a: a, names.b: b, "bias": bias, "out": out})
    check_devices(a, names.a, {names.b: b, "bias": bias, "out": out})
    check_same_dtype(a, b, names.a, names.b)
    if bias is not None and bias.shape != (n,):
        raise FormatError(f"bias has shape {list(bias.shape)}; expected [{n}]")
    return result_dtype(a, b, out, out_dtype, (*a.shape[:-1], n))


def problem_of(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype,
    target: Target,
    instruction: str | None = None,
) -> Problem:
    """For checked matrices. With no `out`, the result will be new and contiguous."""
    (m, k), n = a.shape, b.shape[0]
    return Problem(
        op="matmul",
        signature=format_signature(a=format_of(a, "a"), b=format_of(b, "b")),
        target=target,
        m=m,
        n=n,
        k=k,
        a=layout_of(a),
        b=layout_of(b),
        out=Layout((n, 1)) if out is None else layout_of(out),
        out_dtype=out_dtype,
        bias_dtype=None if bias is None else bias.dtype,
        instruction=instruction,
    )
