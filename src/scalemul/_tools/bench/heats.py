"""Times contenders that have many ways to run: one round of each way, and five of the fastest."""

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

from scalemul._tools.bench import timing
from scalemul._tools.bench.case import best_of, noted
from scalemul._tools.bench.report import Result

FINALISTS, WITHIN = 2, 1.05  # of a contender's ways: how many may run on, and how near its best

Key = TypeVar("Key")


class Entrant(NamedTuple):
    """One way. Both raise if its result is wrong."""

    start: Callable[[], timing.WallTimer]  # checks an eager call, and captures the graph
    check: Callable[[timing.WallTimer], float]  # gives the error of the graph's own output


class Heat(NamedTuple):
    """One contender's ways, by name."""

    faults: dict[str, Result]
    finalists: dict[str, tuple[Entrant, timing.WallTimer]]
    slower: dict[str, float]  # their µs


def heat(entrants: Mapping[str, Entrant], faults: dict[str, Result], device: torch.device) -> Heat:
    """Leaves out those in `faults`, and adds to them."""
    timers, times = {}, {}
    for name, entrant in entrants.items():
        if name not in faults:
            with noted(name, faults, device):
                timers[name] = entrant.start()
                times[name] = statistics.median(timers[name].sample())
    ranked = sorted(times, key=times.__getitem__)
    count = sum(times[name] <= WITHIN * times[ranked[0]] for name in ranked[:FINALISTS])
    finalists = {name: (entrants[name], timers[name]) for name in ranked[:count]}
    return Heat(faults, finalists, {name: times[name] for name in ranked[count:]})


def final(heats: Mapping[Key, Heat], device: torch.device) -> dict[Key, Result]:
    """Each contender's best. A race between one launch and the next shows only in this check."""
    tried = {key: dict(each.faults) for key, each in heats.items()}
    runners = [
        (key, name, *finalist)
        for key, each in heats.items()
        for name, finalist in each.finalists.items()
    ]
    times = timing.interleaved_medians([timer.sample for *_, timer in runners])
    for (key, name, entrant, timer), us in zip(runners, times, strict=True):
        with noted(name, tried[key], device):
            tried[key][name] = Result(status="ok", kernel=name, error=entrant.check(timer), us=us)
    results = {key: best_of(outcomes) for key, outcomes in tried.items()}
    for key, each in heats.items():
        if each.slower:
            results[key].setdefault("set_aside", {}).update(each.slower)
    return results
