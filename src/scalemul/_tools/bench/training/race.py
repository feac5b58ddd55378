"""One case: every contender is checked, timed in turn with the others, and checked again."""

import functools
from typing import Any, NamedTuple

import torch

from scalemul._tools.bench.case import noted
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.timing import interleaved_medians
from scalemul._tools.bench.training.contenders import Contender, Torchao, Trained
from scalemul._tools.bench.training.oracle import StepOracle
from scalemul._tools.bench.training.report import StepResult
from scalemul._tools.bench.training.timing import StepTimer, warm_medians
from scalemul._tools.bench.training.workload import Layer, Products, Workload
from scalemul._training import weight_cache


class _Runner(NamedTuple):
    contender: Contender
    layer: Layer
    oracle: StepOracle
    timers: dict[str, StepTimer]  # by their field of the result
    result: StepResult


def race(
    work: Workload, contenders: list[Contender], known_faults: dict[str, Result]
) -> dict[str, StepResult]:
    faults, runners = dict(known_faults), []
    for contender in contenders:
        if contender.name not in faults:
            with noted(contender.name, faults, work.device):
                runners.append(_checked(contender, work))
    runners = [runner for runner in runners if runner.contender.name not in faults]
    results: dict[str, Any] = {}
    for (contender, layer, oracle, _, result), measured in zip(
        runners, _timed(runners), strict=True
    ):
        with noted(contender.name, faults, work.device):
            work.step(layer)  # so that the next is checked back to back, with its weight cached
            error = oracle.check(work.step(layer), contender.tolerance)
            results[contender.name] = {**result, **measured, "error": error}
    results |= faults
    return {contender.name: results[contender.name] for contender in contenders}


def _timed(runners: list[_Runner]) -> list[dict[str, float]]:
    """A model's layers share one switch to autograd's thread, which can outlast a layer."""
    with torch.autograd.set_multithreading_enabled(False):
        times = iter(warm_medians([timer for each in runners for timer in each.timers.values()]))
    measured = [
        {field: next(times) for field in each.timers} | {"host_us": each.timers["us"].host_us}
        for each in runners
    ]
    alone = interleaved_medians([each.timers["us"].sample for each in runners])
    return [fields | {"alone_us": us} for fields, us in zip(measured, alone, strict=True)]


def _checked(contender: Contender, work: Workload) -> _Runner:
    layer, result = contender.layer(work), StepResult(status="ok")
    step = functools.partial(work.step, layer)
    operands = contender.operands(work)
    oracle = StepOracle(work, operands)
    timers = {"us": StepTimer(step, work.device)}
    if isinstance(contender, Trained):
        kernels = contender.kernels(work, operands)
        result["kernels"] = [str(each.kernel) for each in kernels]
        result["is_emulated"] = not all(each.native for each in kernels)
        timers = {"us": StepTimer(functools.partial(_first_step, work, layer), work.device)}
        timers["cached_us"] = StepTimer(step, work.device)
    del operands  # the step needs the room
    oracle.check(_first_step(work, layer), contender.tolerance)
    # A compiled layer saves its own copy of the weight each time, which would count.
    if work.weight.requires_grad and not isinstance(contender, Torchao):
        result["saved_bytes"] = work.saved_bytes(layer)
    return _Runner(contender, layer, oracle, timers, result)


def _first_step(work: Workload, layer: Layer) -> Products:
    weight_cache.forget()  # as an optimizer's step does
    return work.step(layer)
