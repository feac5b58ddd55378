"""One case: every way is checked, the fastest are timed in turn, and those are checked again."""

from collections.abc import Mapping

from torch import Tensor

from scalemul._tools.bench import timing
from scalemul._tools.bench.accuracy import CONTRACT, RIVAL_TOLERANCE
from scalemul._tools.bench.attention.way import Way
from scalemul._tools.bench.heats import Entrant, final, heat
from scalemul._tools.bench.report import Result


def race(
    ways: Mapping[str, Mapping[str, Way]],
    ours: Mapping[str, Mapping[str, Result]],
    tokens: Tensor,
) -> dict[str, Result]:
    """By contender. `ours` has the faults that each of ours is known to have.

    `tokens` is on the case's device, with an entry for each of its queries.
    """
    heats = {}
    for contender, its_ways in ways.items():
        tolerance = CONTRACT if contender in ours else RIVAL_TOLERANCE
        entrants = {name: _entrant(way, tolerance, tokens) for name, way in its_ways.items()}
        heats[contender] = heat(entrants, dict(ours.get(contender, {})), tokens.device)
    return final(heats, tokens.device)


def _entrant(way: Way, tolerance: float, tokens: Tensor) -> Entrant:
    def start() -> timing.WallTimer:
        way.check(way.call(way.copies[-1]), tolerance)
        return timing.timer_for(way.call, way.copies, tokens)

    def check(timer: timing.WallTimer) -> float:
        timer.replay()  # a cache is shared with other kernels, whose checks clear it
        return way.check(timer.output, tolerance)

    return Entrant(start, check)
