"""One case: every way is checked, the fastest are timed in turn, and those are checked again."""

from collections.abc import Mapping, Sequence
from typing import Any

from scalemul._tools.bench import timing
from scalemul._tools.bench.case import DeviceFaultError, noted
from scalemul._tools.bench.experts.contender import ExpertContender, Way
from scalemul._tools.bench.experts.oracles import Oracles
from scalemul._tools.bench.experts.workload import Workload
from scalemul._tools.bench.heats import Entrant, Heat, final, heat
from scalemul._tools.bench.report import Result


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
    heats = {}
    for contender, known in known_faults.items():
        faults = {name: fault.copy() for name, fault in known.items()}
        try:
            heats[contender] = _heat(contender, copies.get(contender), work, oracles, faults)
        except DeviceFaultError as fault:
            raise DeviceFaultError(f"{contender.label}: {fault}") from fault
    return final(heats, work.device)


def _heat(
    contender: ExpertContender,
    copies: list[Any] | None,
    work: Workload,
    oracles: Oracles,
    faults: dict[str, Result],
) -> Heat:
    turns = [*range(len(work.turns))] * contender.repeats

    def entrant(way: Way) -> Entrant:
        def start() -> timing.WallTimer:
            way.check(way.call(turns[-1]), oracles)
            return timing.timer_for(way.call, turns, work.x)

        return Entrant(start, lambda timer: way.check(timer.output, oracles))

    forms = contender.forms(work.layer, work.tokens)
    ways = sound_ways(contender, forms, copies, work, faults) if copies else {}
    return heat({name: entrant(way) for name, way in ways.items()}, faults, work.device)
