"""The arguments of a query about `matmul`."""

import torch
from torch import Tensor

from scalemul._formats.tensor_format import FormatLike
from scalemul._ops.matmul_problem import MATMUL, check_operands, check_types, problem_of
from scalemul._ops.operands import Operand, destination_of, matrix_of
from scalemul._ops.query import Query
from scalemul._selection.layout_names import LAYOUTS, described_problem
from scalemul._selection.problem import Problem, checked_size
from scalemul._targets import Target


def _described(
    target: Target,
    *,
    a: FormatLike,
    b: FormatLike,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    layout: str,
    out_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> Problem:
    return described_problem(
        "matmul",
        target,
        a=a,
        b=b,
        m=m,
        n=n,
        k=k,
        layout=layout,
        out_dtype=out_dtype,
        instruction=instruction,
    )


def _of_operands(
    target: Target,
    *,
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> Problem:
    check_types(a, b, bias, out, MATMUL)
    out_dtype = check_operands(a, b.T, bias, out, out_dtype, MATMUL)
    m, k, n = map(checked_size, "mkn", (a.shape[:-1].numel(), *b.shape))
    destination = destination_of(out, m, n)
    return problem_of(matrix_of(a, m, k), b.T, bias, destination, out_dtype, target, instruction)


QUERIES = {"matmul": Query(_described, _of_operands, tuple(LAYOUTS))}
