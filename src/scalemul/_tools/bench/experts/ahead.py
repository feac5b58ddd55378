"""Runs each form once in a subprocess, on the real cases, before the timing.

That fills the compilers' disk caches side by side. It also finds a form that faults the device,
crashes or hangs, which costs only that subprocess and is left out of the timing.
"""

import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tqdm import tqdm

from scalemul._tools.bench.case import noted
from scalemul._tools.bench.experts.contender import ExpertContender
from scalemul._tools.bench.experts.lineup import ExpertLineup
from scalemul._tools.bench.experts.race import sound_ways
from scalemul._tools.bench.experts.workload import Workload, random_stacks
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.trials import Outcome, attempt, process_count, run_apart

CALLS_FOR_A_FORM = 4  # two products, two ways


class Trial(NamedTuple):
    contender: ExpertContender
    form: str
    works: list[Workload]  # one layer and token count, in each routing

    @property
    def names(self) -> list[str]:
        return [self.form]

    def run(self) -> Outcome:
        outcome = attempt(functools.partial(_call_each_way, self), self.works[0].device)
        if outcome.is_spent:  # its other ways would most likely do the same
            *_, last = outcome.faults.values()
            return Outcome({self.form: last}, is_spent=True)
        return outcome


def try_ahead(lineup: ExpertLineup, jobs: int | None) -> None:
    trials = list(_trials(lineup))
    count = jobs or process_count(CALLS_FOR_A_FORM * len(trials), lineup.settings.device)
    if count > 1:
        for trial, faults in run_apart(trials, count):
            _note(lineup, trial, faults)


def _trials(lineup: ExpertLineup) -> Iterator[Trial]:
    """The peers' come first, being slowest. Layers alternate, so that few large ones meet."""
    settings = lineup.settings
    for role in ("peer", "ours", "baseline", "pytorch"):
        for tokens in reversed(settings.tokens):
            for contender in (each for each in lineup.contenders if each.role == role):
                for layer in filter(contender.enters, settings.layers):
                    op, routings = contender.op, settings.routings
                    works = [lineup.workload(op, layer, tokens, routing) for routing in routings]
                    yield from (Trial(contender, f, works) for f in contender.forms(layer, tokens))


def _note(lineup: ExpertLineup, trial: Trial, faults: dict[str, Result]) -> None:
    contender, (work, *_) = trial.contender, trial.works
    lineup.failures[contender, work.layer, work.tokens] |= faults
    for name, fault in faults.items():
        where = f"{contender.label} ({name}) on {work.layer}, M={work.tokens}"
        if fault["status"] == "failed":
            tqdm.write(f"{where}: {fault['reason']}", sys.stderr)


def _call_each_way(trial: Trial, faults: dict[str, Result]) -> None:
    contender, form, works = trial
    layer, device, copies = works[0].layer, works[0].device, []
    with noted(form, faults, device):
        format = contender.format_in(layer)
        copies = [
            contender.load(random_stacks(layer, format, device)) if contender.products else []
        ]
    for work in works:
        torch.cuda.empty_cache()  # a compile is long, and the others need the memory meanwhile
        for name, way in sound_ways(contender, [form], copies, work, faults).items():
            with noted(name, faults, device):
                way.call(len(work.turns) - 1)
