"""Who takes part in each case, and their trial in subprocesses before the timing.

The trial fills the compilers' disk caches side by side. A contender that fails in it, faults the
device, crashes or hangs is left out of that case.
"""

import contextlib
import importlib
import importlib.util
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from scalemul._tools.bench.case import noted
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.training.contenders import (
    TORCHAO_RECIPES,
    Contender,
    Frozen,
    Torchao,
    Trained,
)
from scalemul._tools.bench.training.settings import FROZEN, LINEAR, Sizing, TrainingSettings
from scalemul._tools.bench.training.workload import Workload
from scalemul._tools.bench.trials import (
    CALLS_FOR_A_PROCESS,
    Outcome,
    attempt,
    process_count,
    run_apart,
)

Faults = defaultdict[Sizing, dict[str, Result]]


def has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


def contenders_of(case: Sizing, settings: TrainingSettings) -> list[Contender]:
    if case.table == FROZEN:
        return [Contender(), *map(Frozen, settings.formats)]
    peers = [peer for pair in _peers(case, settings) for peer in pair]
    return [Contender(), *map(Trained, settings.recipes), *peers]


def _peers(case: Sizing, settings: TrainingSettings) -> list[tuple[Contender, ...]]:
    if case.table != LINEAR or not settings.with_peers or not has_torchao():
        return []
    recipes = (recipe for recipe in settings.recipes if recipe in TORCHAO_RECIPES)
    return [(Torchao(recipe, False), Torchao(recipe, True)) for recipe in recipes]


def forget_compiled(contenders: Sequence[Contender]) -> None:
    """Dynamo keeps at most 8 versions of torchao's `forward`, and a case takes 4."""
    if any(isinstance(contender, Torchao) for contender in contenders):
        torch.compiler.reset()


class Trial(NamedTuple):
    case: Sizing
    contenders: tuple[Contender, ...]  # which share their kernels
    device: torch.device

    @property
    def names(self) -> list[str]:
        return [contender.name for contender in self.contenders]

    def run(self) -> Outcome:
        with self._compiling_alone():
            return attempt(self._step_each, self.device)

    def _compiling_alone(self) -> contextlib.AbstractContextManager[object]:
        """Or each process would start as many more as there are cores."""
        if not isinstance(self.contenders[0], Torchao):
            return contextlib.nullcontext()
        return importlib.import_module("torch._inductor.config").patch(compile_threads=1)

    def _step_each(self, faults: dict[str, Result]) -> None:
        forget_compiled(self.contenders)
        work = Workload(self.case, self.device)
        for contender in self.contenders:
            with noted(contender.name, faults, self.device):
                contender.operands(work)
                layer = contender.layer(work)
                for _ in range(2):  # the second finds the weight cached
                    work.step(layer)


def try_ahead(settings: TrainingSettings, jobs: int | None) -> Faults:
    trials, known = list(_trials(settings)), Faults(dict)
    count = jobs or process_count(CALLS_FOR_A_PROCESS * len(trials), settings.device)
    if count > 1:
        has_peers = isinstance(trials[0].contenders[0], Torchao)
        for trial, faults in run_apart(trials, count, _import_peer if has_peers else None):
            known[trial.case] |= faults
    return known


def _trials(settings: TrainingSettings) -> Iterator[Trial]:
    """The peers' come first, being slowest. Then the cases alternate, so that few large ones meet,
    and each starts at another contender, so that few compile the same kernels at once.
    """
    queues = []
    for index, case in enumerate(settings.cases):
        yield from (Trial(case, pair, settings.device) for pair in _peers(case, settings))
        others = (each for each in contenders_of(case, settings) if not isinstance(each, Torchao))
        queues.append(deque(Trial(case, (each,), settings.device) for each in others))
        queues[-1].rotate(index)
    for turn in itertools.zip_longest(*queues):
        yield from filter(None, turn)


def _import_peer() -> None:
    with contextlib.suppress(Exception):  # its own cells will say why
        for module in ("torchao.float8", "torch._inductor.compile_fx"):
            importlib.import_module(module)
