"""One case: every contender is checked, timed in turn with the others, and checked again."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._tools.bench import timing
from scalemul._tools.bench.accuracy import CONTRACT, RIVAL_TOLERANCE, Oracle, WrongResultError
from scalemul._tools.bench.case import best_of, failure
from scalemul._tools.bench.products.contenders import Contender
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.timing import Call

MAX_KEPT_EXACT = 2**27  # elements of a weight: 1 GB in float64


@dataclass(frozen=True)
class _Runner:
    """One of a contender's ways to run, whose eager result was right."""

    contender: Contender
    kernel: str
    call: Call
    timer: timing.WallTimer


class Originals:
    """Each contender's weight of one shape, and the exact values that its checks multiply."""

    def __init__(self, weights: Mapping[Contender, QTensor]) -> None:
        self.weights = weights
        self._exact: dict[TensorFormat, Tensor] = {}

    def exact(self, contender: Contender) -> QTensor | Tensor:
        """Dequantizing takes far longer than the product, so it is done once where that fits."""
        w = self.weights[contender]
        if w.shape.numel() > MAX_KEPT_EXACT:
            return w
        if w.format not in self._exact:
            self._exact[w.format] = w.dequantize(torch.float64)
        return self._exact[w.format]


class _Checker:
    """Holds each contender to the oracle of the operands that it really multiplies."""

    def __init__(self, x: Tensor, originals: Originals) -> None:
        self.x, self._originals = x, originals
        self._oracles: dict[tuple[TensorFormat | None, TensorFormat | None], Oracle] = {}

    def act_of(self, contender: Contender) -> TensorFormat | None:
        return contender.multiplies(self._originals.weights[contender], self.x)

    def check(self, contender: Contender, y: Tensor) -> float:
        x, w, act = self.x, self._originals.weights[contender], self.act_of(contender)
        if (formats := (act, contender.format)) not in self._oracles:
            exact = self._originals.exact(contender)
            self._oracles[formats] = Oracle(quantize(x, act) if act else x, exact)
        tolerance = CONTRACT if contender.ours else RIVAL_TOLERANCE
        return self._oracles[formats].check(contender.as_product(y, w, x), tolerance)


def time_case(
    x: Tensor,
    originals: Originals,
    copies: Mapping[Contender, list[Any]],
    with_host: bool,
    spacer: timing.Spacer | None,
) -> tuple[dict[Contender, Result], float | None]:
    """The results, and the spacer's own µs."""
    checker = _Checker(x, originals)
    results = _race(checker, copies, None, with_host)
    if spacer is None:
        return results, None
    sound = {c: weights for c, weights in copies.items() if results[c]["status"] == "ok"}
    for contender, result in _race(checker, sound, spacer, with_host=False).items():
        results[contender]["spaced"] = result
    return results, timing.interleaved_medians([spacer.timer().sample])[0]


def _race(
    checker: _Checker,
    copies: Mapping[Contender, list[Any]],
    spacer: timing.Spacer | None,
    with_host: bool,
) -> dict[Contender, Result]:
    outcomes: dict[Contender, dict[str, Result]] = {contender: {} for contender in copies}
    runners = []
    for contender, weights in copies.items():
        runners += _runners(contender, weights, checker, spacer, outcomes[contender])

    times = timing.interleaved_medians([runner.timer.sample for runner in runners])
    for runner, us in zip(runners, times, strict=True):
        try:  # a race between one launch and the next shows only in the graph's own output
            error = checker.check(runner.contender, _timed_output(runner))
            result = Result(status="ok", kernel=runner.kernel, error=error, us=us)
            if act := checker.act_of(runner.contender):
                result["act"] = act.name
        except WrongResultError as wrong:
            result = failure(wrong)
        outcomes[runner.contender][runner.kernel] = result

    results = {contender: best_of(tried) for contender, tried in outcomes.items()}
    if with_host:
        best = [r for r in runners if results[r.contender].get("kernel") == r.kernel]
        samplers = [
            functools.partial(timing.host_sample, r.call, copies[r.contender][0], checker.x.device)
            for r in best
        ]
        for runner, us in zip(best, timing.interleaved_medians(samplers), strict=True):
            results[runner.contender]["host_us"] = us
    return results


def _timed_output(runner: _Runner) -> Tensor:
    timer = runner.timer
    if not runner.contender.accumulates:
        return timer.output
    timer.output.zero_()
    timer.replay()
    return timer.output / timer.calls


def _runners(
    contender: Contender,
    weights: list[Any],
    checker: _Checker,
    spacer: timing.Spacer | None,
    faults: dict[str, Result],
) -> list[_Runner]:
    """A contender may raise anything. That goes in `faults`, and the others run on."""
    try:
        calls = contender.calls(weights[0], checker.x)
    except Exception as error:
        faults[contender.name] = failure(error)
        return []
    runners = []
    for kernel, call in calls.items():
        try:
            checker.check(contender, call(weights[0]))
            timer = timing.timer_for(spacer.before(call) if spacer else call, weights, checker.x)
            runners.append(_Runner(contender, kernel, call, timer))
        except Exception as error:
            faults[kernel] = failure(error)
    return runners
