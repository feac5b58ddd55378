"""`batch_invariant`: asking for results in which no row depends on its batch."""

from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import is_microscaled
from scalemul._ops.operands import Operand
from scalemul._qtensor import assemble
from scalemul._selection.expert_problems import GROUPED, MOE
from scalemul._selection.problem import MAX_ALIGNMENT, Layout, Problem, whole_layout
from scalemul._selection.scoped import Scoped

_OPS = ("matmul", GROUPED, MOE)

_is_on = Scoped("scalemul_batch_invariant", False)
is_invariant = _is_on.get


def batch_invariant(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside it, the bits of a row of `linear` or `moe` depend on neither M nor the other rows.

    It holds for this thread or task, and also for `matmul` and the rows of `grouped_linear`.
    An `act` whose scales several rows share is refused. `False` restores the free choice.
    """
    if not isinstance(enabled, bool):
        raise FormatError(f"enabled is {enabled!r}; expected True or False")
    return _is_on.set_to(enabled)


def in_scope(problem: Problem) -> Problem:
    """With the demand for invariance, if the caller is inside `batch_invariant`."""
    if not is_invariant() or problem.op not in _OPS:
        return problem
    out = problem.out if problem.op == MOE else Layout((problem.n, 1))  # see `plain_destination`
    return replace(problem, batch_invariant=True, out=out)


def plain_destination(out: Tensor | None) -> Tensor | None:
    """None for an output whose layout could sway the choice of kernel. It then gets a copy."""
    if out is None or not is_invariant():
        return out
    return out if out.is_contiguous() and out.data_ptr() % MAX_ALIGNMENT == 0 else None


def with_plain_rows(problem: Problem) -> Problem:
    """A row alone is contiguous whatever its batch's strides, so those must not sway the choice.

    Kernels take MX and NVFP4 activations with any strides.
    """
    if not problem.batch_invariant or is_microscaled(format := problem.signature["a"]):
        return problem
    a, whole = problem.a, whole_layout(format, problem.m, problem.k)
    itemsize = format.dtype.itemsize
    if a.strides[1] == 1 and a.row_alignment(itemsize) >= whole.row_alignment(itemsize):
        return problem
    return replace(problem, a=replace(whole, block_offset=a.block_offset))


def plain_copy(x: Operand) -> Operand:
    """As `with_plain_rows` describes it."""
    if isinstance(x, Tensor):
        return x.clone(memory_format=torch.contiguous_format)
    codes = x.data.clone(memory_format=torch.contiguous_format)
    return assemble(codes, x.scale, x.format, x._offset)
