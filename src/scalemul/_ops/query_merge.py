"""The arguments of queries about `merge_attention`."""

from torch import Tensor

from scalemul._formats.tensor_format import FormatLike, as_format
from scalemul._kernels.attention.heads import whole_heads
from scalemul._kernels.attention.merge_problem import MERGE, MergeProblem
from scalemul._ops.merge_problem import check_outputs, problem_of, problem_with, sizes_of
from scalemul._ops.query import Query
from scalemul._selection.problem import checked_size
from scalemul._targets import Target

_SIZES = ("m", "heads", "head_dim")


def _described(
    target: Target, *, a: FormatLike, m: int | None = None, heads: int = 32, head_dim: int = 128
) -> MergeProblem:
    tokens, heads, dim = map(checked_size, _SIZES, (m, heads, head_dim))
    format = as_format(a, "a")
    layout = whole_heads(format, heads, dim)
    return problem_with(target, format, (tokens, heads, dim), layout, layout)


def _of_operands(target: Target, *, a: Tensor, out_b: Tensor | None = None) -> MergeProblem:
    """`a` is out_a. With no `out_b`, that lies as `a` does."""
    out_b = a if out_b is None else out_b
    check_outputs(a, out_b)
    for name, size in zip(_SIZES, sizes_of(a), strict=True):
        checked_size(name, size)
    return problem_of(a, out_b, target)


QUERIES = {
    MERGE: Query(
        _described,
        _of_operands,
        takes_act=False,
        details=lambda problem: {"heads": problem.n, "head_dim": problem.k},
    )
}
