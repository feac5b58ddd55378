"""The inputs, call and oracle of `route`."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._ops.route import route
from scalemul._ops.route_problem import problem_of
from scalemul._selection.problem import Problem
from scalemul._selection.route_problem import TINY_SUM
from scalemul._targets import Target
from scalemul._tools.verify.experts.route_cases import RouteCase
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.guarded import guarded
from scalemul._tools.verify.oracle import check_each, first_of
from scalemul._tools.verify.placed import Launched, Part
from scalemul._tools.verify.trial import Trial

TOLERANCE, SMALLEST_WEIGHT = 2.0**-14, 2.0**-40  # FP32, with a fast exponential
CLOSE_CALL = 2.0**-16  # FP32 may rank biased scores that are so close either way


def trial(signature: FormatSignature, case: RouteCase, on_gpu: bool) -> Trial:
    generator, dtype = Generator().manual_seed(case.seed), signature["a"].dtype
    logits, bias = _logits(case, generator).to(dtype), _bias(case, generator)
    while (is_close := (oracle := _RouteOracle(logits, bias, case)).is_close).any():
        logits[is_close] = _logits(case, generator).to(dtype)[is_close]
    return Trial(_RouteOperands(logits, bias, case).filled(), oracle, [oracle.finite] * 2)


def problem_for(
    signature: FormatSignature, case: RouteCase, target: Target, instruction: str | None
) -> Problem:
    logits = torch.empty(case.m, case.n, dtype=signature["a"].dtype)
    return _RouteOperands(logits, _bias(case, Generator()), case).problem(target)


class _RouteOperands(Launched):
    def __init__(self, logits: Tensor, bias: Tensor | None, case: RouteCase) -> None:
        self._rule, parts = case.rule, {"logits": Part(logits, case.views[0])}
        if bias is not None:
            parts["correction_bias"] = Part(bias, case.bias_view)
        dtypes = torch.float32, torch.int32
        super().__init__(parts, [guarded((case.m, case.k), dtype, "whole") for dtype in dtypes])

    def problem(self, target: Target) -> Problem:
        return problem_of(*self._operands(), self._rule, target)

    def results_of_op(self, kernel: str | None) -> Sequence[Tensor]:
        logits, bias = self._operands()
        return route(logits, **self._rule._asdict(), correction_bias=bias, kernel=kernel)

    def arguments(self) -> tuple[object, ...]:
        return *self._operands(), *(out.matrix for out in self.outs)

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        return self.tensor("logits"), self.optional("correction_bias")


def _logits(case: RouteCase, generator: Generator) -> Tensor:
    logits = 2 * torch.randn(case.m, case.n, generator=generator)
    if case.logits == "ties":  # no two pairs of these have scores of the same sum
        logits = logits.abs().round().clamp(max=4)
        logits[::7] = 1
    if case.logits == "large":  # their exponentials overflow, and their scores round to 0 or 1
        logits *= 64
    if case.logits == "masked":
        logits[torch.rand(logits.shape, generator=generator) < 0.5] = -torch.inf
    if case.logits == "NaN":
        logits[0::5, -1] = logits[2::5] = torch.nan
    return logits


def _bias(case: RouteCase, generator: Generator) -> Tensor | None:
    """Mostly below -1, so that a score of 0 for an expert that is ruled out would win."""
    if case.bias_dtype is None:
        return None
    spread = 0 if case.logits == "ties" else 0.125
    return (spread * torch.randn(case.n, generator=generator) - 1.25).to(case.bias_dtype)


class _RouteOracle:
    """The best come first, and of equals the lowest. A token with a NaN may take any experts."""

    def __init__(self, logits: Tensor, bias: Tensor | None, case: RouteCase) -> None:
        is_sound = ~logits.isnan().any(1, keepdim=True)
        self.finite, self._experts = is_sound.expand(-1, case.k), case.n
        exact = logits.double().where(is_sound, 0)
        scores = exact.softmax(1) if case.scoring == "softmax" else exact.sigmoid()
        keys = exact if bias is None else scores + bias.double()
        self.is_close = torch.zeros(case.m, dtype=torch.bool)
        self._is_biased = bias is not None
        if case.groups is not None and case.top_groups is not None:
            grouped = keys.view(case.m, case.groups, -1)
            best = grouped.topk(2 if self._is_biased else 1).values.sum(2)
            is_kept = torch.zeros_like(best, dtype=torch.bool)
            is_kept.scatter_(1, self._best(best, case.top_groups), True)
            keys = grouped.where(is_kept[..., None], -torch.inf).flatten(1)
        self._ids = self._best(keys, case.k)
        self.is_close &= is_sound[:, 0]
        weights = scores.gather(1, self._ids)
        total = weights.sum(1, keepdim=True) + TINY_SUM if case.renormalize else 1
        self._weights = weights / total * case.scale

    def _best(self, keys: Tensor, count: int) -> Tensor:
        ranked, order = keys.sort(dim=1, descending=True, stable=True)
        gaps = -ranked[:, : count + 1].diff()
        self.is_close |= ((gaps > 0) & (gaps < CLOSE_CALL)).any(1) & self._is_biased
        return order[:, :count]

    def check(self, weights: Tensor, ids: Tensor) -> float:
        is_repeated = (ids.sort().values.diff() == 0).any(1)
        is_wrong = ((ids < 0) | (ids >= self._experts)).any(1) | is_repeated
        if is_wrong.any():
            (token,) = first_of(is_wrong)
            raise KernelFaultError(
                f"ids[{token}] is {ids[token].tolist()}; expected different ones below "
                f"{self._experts}"
            )
        if (is_wrong := ((ids != self._ids) & self.finite).any(1)).any():
            (token,) = first_of(is_wrong)
            raise KernelFaultError(
                f"{int(is_wrong.sum())} of {len(ids)} tokens have wrong ids; ids[{token}] is "
                f"{ids[token].tolist()}; expected {self._ids[token].tolist()}"
            )
        if lost := int((~weights.isnan() & ~self.finite).sum()):
            raise KernelFaultError(f"{lost} weights are not NaN, though a logit of their token is")
        bound = TOLERANCE * self._weights.abs() + SMALLEST_WEIGHT
        return check_each("weights", weights, self._weights, bound, self.finite)
