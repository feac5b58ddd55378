"""Checks a grouped product's operands and describes them as a GroupedProblem."""

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._ops.checks import (
    check_dense_dtypes,
    check_devices,
    check_operand_type,
    check_same_dtype,
    is_past_int32,
    result_dtype,
)
from scalemul._ops.operands import Operand, format_of, layout_of
from scalemul._qtensor import check_tensor
from scalemul._selection.described_experts import MAX_ROWS
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, GroupedProblem
from scalemul._selection.problem import Layout
from scalemul._targets import Target

_OPS = {"rows": GROUPED, "k": GROUPED_K}


def grouped_op(ragged: object) -> str:
    if not isinstance(ragged, str) or ragged not in _OPS:
        raise FormatError(f"ragged is {ragged!r}; expected 'rows' or 'k'")
    return _OPS[ragged]


def check_grouped_types(x: object, w: object, offsets: object, bias: object, out: object) -> None:
    check_operand_type(x, "x")
    check_operand_type(w, "w")
    check_tensor(offsets, "offsets")
    for name, optional in (("bias", bias), ("out", out)):
        if optional is not None:
            check_tensor(optional, name)


def check_grouped(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    ragged: str,
) -> torch.dtype:
    """Checks all but the values of `offsets`, and returns the dtype of the result."""
    check_grouped_types(x, w, offsets, bias, out)
    cuts_rows = grouped_op(ragged) == GROUPED
    if len(w.shape) != (3 if cuts_rows else 2):
        expected = "[E, N, K]" if cuts_rows else "[N, K] with ragged='k'"
        raise FormatError(f"w has shape {list(w.shape)}; expected {expected}")
    n, k = w.shape[-2:]
    if len(x.shape) != 2 or x.shape[1] != k:
        raise FormatError(f"x has shape {list(x.shape)}; expected [M, {k}], since w has K = {k}")
    check_offsets(offsets, w.shape[0] if cuts_rows else None)
    if is_past_int32(x.shape[0] if cuts_rows else k):
        axis = "rows" if cuts_rows else "columns"
        raise FormatError(f"x has shape {list(x.shape)}; expected at most {MAX_ROWS} {axis}")
    if bias is not None and not cuts_rows:
        raise FormatError("bias is given; expected None with ragged='k'")
    if bias is not None and bias.shape != (w.shape[0], n):
        raise FormatError(f"bias has shape {list(bias.shape)}; expected [{w.shape[0]}, {n}]")
    check_dense_dtypes({"x": x, "w": w, "bias": bias, "out": out})
    check_devices(x, "x", {"w": w, "offsets": offsets, "bias": bias, "out": out})
    check_same_dtype(x, w, "x", "w")
    return result_dtype(x, w, out, out_dtype, grouped_shape(x, w, offsets))


def check_offsets(offsets: Tensor, experts: int | None) -> None:
    if offsets.dtype != torch.int32:
        raise FormatError(f"offsets has dtype {offsets.dtype}; expected torch.int32")
    if offsets.ndim != 1 or (experts is not None and offsets.shape[0] != experts):
        expected = "[E]" if experts is None else f"[{experts}], an end for each expert of w"
        raise FormatError(f"offsets has shape {list(offsets.shape)}; expected {expected}")


def check_offset_values(offsets: Tensor, size: int, axis: str) -> None:
    """It reads them, so it is for the CPU."""
    start = 0
    for group, end in enumerate(offsets.tolist()):
        if not start <= end <= size:
            raise FormatError(
                f"offsets[{group}] is {end}; expected {start} to {size}, since offsets never fall "
                f"and x has {size} {axis}"
            )
        start = end


def grouped_shape(x: Operand, w: Operand, offsets: Tensor) -> tuple[int, ...]:
    """Of the result, for checked operands."""
    matrix = x.shape[0], w.shape[-2]
    return matrix if len(w.shape) == 3 else (offsets.shape[0], *matrix)


def grouped_problem_of(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype,
    target: Target,
    instruction: str | None = None,
) -> GroupedProblem:
    """For checked operands: the groups cut K if `w` is one matrix. With no `out`, it is new."""
    (m, k), n, groups, cuts_rows = x.shape, w.shape[-2], len(offsets), len(w.shape) == 3
    whole = Layout((n, 1), stack_stride=0 if cuts_rows or groups == 1 else m * n)
    return GroupedProblem(
        op=GROUPED if cuts_rows else GROUPED_K,
        signature=format_signature(a=format_of(x, "x"), b=format_of(w, "w")),
        target=target,
        m=m,
        n=n,
        k=k,
        a=layout_of(x),
        b=layout_of(w),
        out=whole if out is None else layout_of(out),
        out_dtype=out_dtype,
        bias_dtype=None if bias is None else bias.dtype,
        instruction=instruction,
        groups=groups,
    )
