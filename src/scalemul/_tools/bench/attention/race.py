"""One case: every way is checked, the fastest are timed in turn, and those are checked again."""

import statistics
from collections.abc import Mapping

from torch import Tensor

from scalemul._tools.bench import timing
from scalemul._tools.bench.accuracy import CONTRACT, RIVAL_TOLERANCE
from scalemul._tools.bench.attention.way import Way
from scalemul._tools.bench.case import best_of
from scalemul._tools.bench.experts.race import FINALISTS, WITHIN, noted
from scalemul._tools.bench.report import Result


def race(
    ways: Mapping[str, Mapping[str, Way]],
    ours: Mapping[str, Mapping[str, Result]],
    tokens: Tensor,
) -> dict[str, Result]:
    """By contender. `ours` has the faults that each of ours is known to have.

    `tokens` is on the case's device, with an entry for each of its queries.
    """
    tried = {contender: dict(ours.get(contender, {})) for contender in ways}
    tolerances = {each: CONTRACT if each in ours else RIVAL_TOLERANCE for each in ways}
    runners, slower = [], {}
    for contender, its_ways in ways.items():
        timers, slower[contender] = _heat(its_ways, tolerances[contender], tokens, tried[contender])
        runners += [(contender, name, timer) for name, timer in timers.items()]
    times = timing.interleaved_medians([timer.sample for *_, timer in runners])
    for (contender, name, timer), us in zip(runners, times, strict=True):
        # A race between one launch and the next shows only in the graph's own output.
        with noted(name, tried[contender], tokens.device):
            timer.replay()  # a cache is shared with other kernels, whose checks clear it
            error = ways[contender][name].check(timer.output, tolerances[contender])
            tried[contender][name] = Result(status="ok", kernel=name, error=error, us=us)
    results = {contender: best_of(outcomes) for contender, outcomes in tried.items()}
    for contender, others in slower.items():
        if others:
            results[contender].setdefault("set_aside", {}).update(others)
    return results


def _heat(
    ways: Mapping[str, Way], tolerance: float, tokens: Tensor, faults: dict[str, Result]
) -> tuple[dict[str, timing.WallTimer], dict[str, float]]:
    """One round of each of a contender's ways. Gives those that run on, and the others' µs."""
    timed = []
    for name, way in ways.items():
        if name not in faults:
            with noted(name, faults, tokens.device):
                way.check(way.call(way.copies[-1]), tolerance)
                timer = timing.timer_for(way.call, way.copies, tokens)
                timed.append((statistics.median(timer.sample()), name, timer))
    timed.sort(key=lambda entry: entry[0])
    count = sum(us <= WITHIN * timed[0][0] for us, *_ in timed[:FINALISTS])
    finalists = {name: timer for _, name, timer in timed[:count]}
    return finalists, {name: us for us, name, _ in timed[count:]}
