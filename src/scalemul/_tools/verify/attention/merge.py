"""The cases, call and oracle of `merge_attention`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Generator, Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._ops.merge import merge_attention
from scalemul._ops.merge_problem import problem_of
from scalemul._selection.problem import Problem
from scalemul._targets import Target
from scalemul._tools.verify.attention.oracle import check_shown
from scalemul._tools.verify.cases import Case, Depth
from scalemul._tools.verify.guarded import guarded
from scalemul._tools.verify.oracle import check_each, rounding_of
from scalemul._tools.verify.placed import Launched, Part
from scalemul._tools.verify.trial import Trial

TOLERANCE = 2.0**-14  # FP32, with a fast exponential and logarithm
SMALLEST_WEIGHT = 2.0**-40

Sums = Literal["close", "large", "far apart", "empty", "NaN"]


@dataclass(frozen=True, kw_only=True)
class MergeCase(Case):
    """m tokens of n heads of size k. `views` are of the two outputs, and of each lse."""

    sums: Sums = "close"


_PLAIN = MergeCase("close sums", 37, 6, 128, free="m")
_SUMS: dict[Sums, str] = {
    "large": "large sums",
    "far apart": "sums far apart",
    "empty": "empty sides",
    "NaN": "NaN",
}


def merge_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    cases = [_PLAIN, *(replace(_PLAIN, name=name, sums=sums) for sums, name in _SUMS.items())]
    if depth >= Depth.THOROUGH:
        cases += [
            MergeCase("one value", 1, 1, 1, free=""),
            replace(_PLAIN, name="heads of 72", k=72, sums="empty"),
            replace(_PLAIN, name="heads of 1100", m=3, k=1100),
            replace(_PLAIN, name="odd layouts", views=("odd", "transposed", "step")),
        ]
    return list(cases)


def trial(signature: FormatSignature, case: MergeCase, on_gpu: bool) -> Trial:
    outs, lses = _inputs(signature, case)
    return Trial(_MergeOperands(outs, lses, case).filled(), _MergeOracle(outs, lses), [True, True])


def problem_for(
    signature: FormatSignature, case: MergeCase, target: Target, instruction: str | None
) -> Problem:
    outs = torch.empty(2, case.m, case.n, case.k, dtype=signature["a"].dtype)
    return _MergeOperands(outs, torch.empty(2, case.m, case.n), case).problem(target)


def _inputs(signature: FormatSignature, case: MergeCase) -> tuple[Tensor, Tensor]:
    """Each has both sides along its first dimension."""
    generator, shape = Generator().manual_seed(case.seed), (2, case.m, case.n)
    outs = torch.randn(*shape, case.k, generator=generator).to(signature["a"].dtype)
    lses = torch.randn(shape, generator=generator) * (100 if case.sums == "far apart" else 2)
    if case.sums == "large":  # their exponentials overflow, or round to 0
        lses += 200 * torch.randn(shape[1:], generator=generator)
    if case.sums == "empty":
        is_empty = torch.rand(shape, generator=generator) < 0.5
        outs[is_empty], lses[is_empty] = torch.nan, -torch.inf
    if case.sums == "NaN":
        lses[0, 0::3, 0] = lses[1, 1::3, -1] = outs[0, 2::3, 1, 0] = torch.nan
    return outs, lses


class _MergeOperands(Launched):
    def __init__(self, outs: Tensor, lses: Tensor, case: MergeCase) -> None:
        parts: dict[str, Part] = {}
        for side, out, lse, view in zip("ab", outs, lses, case.views, strict=False):
            parts |= {f"out_{side}": Part(out, view), f"lse_{side}": Part(lse, case.views[2])}
        super().__init__(parts, [guarded(t.shape[1:], t.dtype, "whole") for t in (outs, lses)])

    def problem(self, target: Target) -> Problem:
        return problem_of(self.tensor("out_a"), self.tensor("out_b"), target)

    def results_of_op(self, kernel: str | None) -> Sequence[Tensor]:
        return merge_attention(*map(self.tensor, self.inputs), kernel=kernel)

    def arguments(self) -> tuple[object, ...]:
        return *map(self.tensor, self.inputs), *(out.matrix for out in self.outs)


class _MergeOracle:
    def __init__(self, outs: Tensor, lses: Tensor) -> None:
        self._lse, is_there = lses.double().logsumexp(0), (lses != -torch.inf)[..., None]
        weights = (lses - self._lse).exp()[..., None].where(is_there, 0)
        values = outs.double().where(is_there, 0)
        self._out = (weights * values).sum(0)
        # A kernel may take its weights from the FP32 lse, whose rounding grows with its size.
        self._lse_bound = TOLERANCE + 2.0**-21 * self._lse.abs().nan_to_num(0, 0)
        error = ((self._lse_bound[..., None] * weights + SMALLEST_WEIGHT) * values.abs()).sum(0)
        self._bound = error + rounding_of(self._out.abs() + error, outs.dtype)

    def check(self, out: Tensor, lse: Tensor) -> float:
        check_shown("out", out, self._out.isnan())
        check_shown("lse", lse, self._lse.isnan())
        return max(
            check_each("out", out, self._out, self._bound, ~self._out.isnan()),
            check_each("lse", lse, self._lse, self._lse_bound, ~self._lse.isnan()),
        )
