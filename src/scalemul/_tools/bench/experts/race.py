"""One case: every way is checked, the fastest are timed in turn, and those are checked again."""

import contextlib
import statistics
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from scalemul._tools.bench import timing
from scalemul._tools.bench.case import best_of, describe, failure
from scalemul._tools.bench.experts.contender import ExpertContender, Way
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.workload import Workload
from scalemul._tools.bench.report import Result

FINALISTS, WITHIN = 2, 1.05  # of a contender's ways: how many may run on, and how near its best


class DeviceFaultError(RuntimeError):
    """No later call in this process can work."""


class _Runner(NamedTuple):
    contender: ExpertContender
    name: str
    way: Way
    timer: timing.WallTimer


def traced(error: Exception) -> Result:
    """A failure, with the line that raised it, since a peer's assertion may have no message."""
    result = failure(error)
    if result["status"] == "failed" and (frames := traceback.extract_tb(error.__traceback__)):
        file = "/".join(Path(frames[-1].filename).parts[-2:])
        result["reason"] += f" [{file}:{frames[-1].lineno}: {frames[-1].line}]"
    return result


@contextlib.contextmanager
def noted(name: str, faults: dict[str, Result], device: torch.device) -> Iterator[None]:
    """A contender may raise anything. That goes in `faults`, and the others run on if they can."""
    try:
        yield
        _wait(device)
    except Exception as error:
        faults[name] = traced(error)
        try:
            _wait(device)
        except Exception as fault:
            raise DeviceFaultError(f"{name} left the device unusable: {describe(fault)}") from error


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def sound_ways(
    contender: ExpertContender,
    forms: Sequence[str],
    copies: list[Any],
    work: Workload,
    faults: dict[str, Result],
) -> dict[str, Way]:
    """Leaves out the forms and ways that are in `faults`, and adds to those."""
    ways: dict[str, Way] = {}
    for form in forms:
        if form not in faults:
            with noted(form, faults, work.device):
                contender.extend(copies, work)
                ways |= contender.ways(form, copies, work)
    return {name: way for name, way in ways.items() if name not in faults}


def race(
    work: Workload,
    oracles: Oracles,
    copies: Mapping[ExpertContender, list[Any]],
    known_faults: Mapping[ExpertContender, Mapping[str, Result]],
) -> dict[ExpertContender, Result]:
    """`known_faults` has every contender, and a fault for each that is not in `copies`."""
    tried = {
        contender: {name: fault.copy() for name, fault in faults.items()}
        for contender, faults in known_faults.items()
    }
    runners: list[_Runner] = []
    slower: dict[ExpertContender, dict[str, float]] = {}
    for contender, weights in copies.items():
        try:
            finalists, slower[contender] = _heat(
                contender, weights, work, oracles, tried[contender]
            )
        except DeviceFaultError as fault:
            raise DeviceFaultError(f"{contender.label}: {fault}") from fault
        runners += finalists
    times = timing.interleaved_medians([runner.timer.sample for runner in runners])
    for (contender, name, way, timer), us in zip(runners, times, strict=True):
        # A race between one launch and the next shows only in the graph's own output.
        with noted(name, tried[contender], work.device):
            error = way.check(timer.output, oracles)
            tried[contender][name] = Result(status="ok", kernel=name, error=error, us=us)
    results = {contender: best_of(outcomes) for contender, outcomes in tried.items()}
    for contender, others in slower.items():
        if others:
            results[contender].setdefault("set_aside", {}).update(others)
    return results


def _heat(
    contender: ExpertContender,
    copies: list[Any],
    work: Workload,
    oracles: Oracles,
    faults: dict[str, Result],
) -> tuple[list[_Runner], dict[str, float]]:
    """One round of each of its ways. Gives those that run on, and the µs of the others."""
    turns, timed = [*range(len(work.turns))] * contender.repeats, []
    forms = contender.forms(work.layer, work.tokens)
    for name, way in sound_ways(contender, forms, copies, work, faults).items():
        with noted(name, faults, work.device):
            way.check(way.call(turns[-1]), oracles)
            timer = timing.timer_for(way.call, turns, work.x)
            timed.append((statistics.median(timer.sample()), _Runner(contender, name, way, timer)))
    timed.sort(key=lambda pair: pair[0])
    count = sum(us <= WITHIN * timed[0][0] for us, _ in timed[:FINALISTS])
    return [runner for _, runner in timed[:count]], {r.name: us for us, r in timed[count:]}
