"""What the kernels that call torch._scaled_mm share: its demands, and the call.

Torch tells the kind of scaling from the scales' shapes, and hands on their addresses and the bias's
with few checks. So what it would misread is rejected or copied, not only what it refuses.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from scalemul._selection.problem import Problem

ALIGNMENT = 16
MAX_SPAN = 2**31 - 1
ELEMENT_PAIRS = [("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3")]  # no e5m2 x e5m2


def widths(problem: Problem) -> tuple[int, int, int]:
    return problem.k, problem.k, problem.n


def layout_faults(problem: Problem) -> Iterator[str]:
    heights = problem.m, problem.n, problem.m
    for name, rows, width in zip(("a", "b", "out"), heights, widths(problem), strict=True):
        if (stride := getattr(problem, name).strides[0]) < width:
            yield f"{name}'s rows overlap, with a stride of {stride}; it needs {width} or more"
        if rows * stride > MAX_SPAN:
            yield f"{name} spans {rows * stride} elements, and it takes under 2^31"
    if (found := problem.out.row_alignment(problem.out_dtype.itemsize)) < ALIGNMENT:
        yield f"out's rows are {found}-byte aligned; it needs {ALIGNMENT}"


def bias_faults(problem: Problem) -> Iterator[str]:
    """Adding such a bias afterwards would round twice."""
    if problem.bias_dtype is not None and problem.out_dtype == torch.float32:
        yield "the output is torch.float32, to which it adds no bias"
    if problem.bias_dtype not in (None, problem.out_dtype):
        yield f"the bias is {problem.bias_dtype}, and it needs the output's {problem.out_dtype}"


def packed(t: Tensor) -> Tensor:
    if t.is_contiguous() and t.data_ptr() % ALIGNMENT == 0:
        return t
    return t.clone(memory_format=torch.contiguous_format)


def multiply(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """x[M, K] @ w[N, K].T, with the scales as torch takes them."""
    if len(x) == 1:  # a lone row's stride is arbitrary, yet becomes the leading dimension
        x, out = (t.as_strided(t.shape, (t.shape[1], 1)) for t in (x, out))
    torch._scaled_mm(
        x,
        w.T,
        x_scale,
        w_scale,
        None if bias is None else packed(bias),
        out_dtype=out.dtype,
        use_fast_accum=False,  # which would leave all of K in the tensor cores' short sums
        out=out,
    )
