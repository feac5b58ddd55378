"""`prepare`: repacks a weight where the kernels that would run are faster for it."""

from dataclasses import replace

import torch

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._errors import FormatError
from scalemul._formats.tensor_format import DENSE_FORMATS, FormatLike, TensorFormat
from scalemul._ops.act import act_name, choose_act, plan_or_none
from scalemul._qtensor import PREPARED, QTensor, check_intact
from scalemul._qtensor.repacked import can_be_prepared, fits_tiles, prepared
from scalemul._selection.overrides import requested_kernel
from scalemul._selection.problem import described_problem
from scalemul._targets import Target, as_target

_FEW_AND_MANY_TOKENS = (1, 8192)


def prepare(w: QTensor, *, act: FormatLike | None = None) -> QTensor:
    """The weight `w[N, K]`, repacked without loss if that is faster on its device; else `w` itself.

    Give the `act` that `linear` will get. The result shares nothing with `w`, so drop `w`. Its
    `data`, `scale`, `narrow`, `to` and `dequantize` give copies in the standard layout.
    """
    if not isinstance(w, QTensor):
        raise FormatError(f"w is a {type(w).__name__}; expected a QTensor")
    act = act_name(act)
    if torch.compiler.is_compiling():  # repacking in every call could only lose
        return w
    check_intact(w, "w")
    if is_prepared(w) or not can_be_prepared(w):
        return w
    pays = preparing_pays(w.format, *w.shape, as_target(w.device), act)
    return prepared(w._standard()) if pays else w


def is_prepared(w: QTensor) -> bool:
    """As a weight [N, K], which the `.T` of a prepared one is not."""
    return w._packing == PREPARED and not getattr(w, "_is_transposed", False)


def preparing_pays(
    format: TensorFormat,
    n: int,
    k: int,
    target: Target,
    act: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> bool:
    """Whether the products with activations of `dtype` would all read the prepared layout."""
    if not fits_tiles(format, n, k):
        return False
    kernel = requested_kernel(None)
    for m in _FEW_AND_MANY_TOKENS:
        stored = described_problem(
            "matmul", target, a=DENSE_FORMATS[dtype], b=format, m=m, n=n, k=k
        )
        for problem in {stored, choose_act(stored, act, kernel).problem}:
            plan = plan_or_none(replace(problem, b=replace(problem.b, packing=PREPARED)), kernel)
            if plan is None or plan.restored:
                return False
    return True
