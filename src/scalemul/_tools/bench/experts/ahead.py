"""Runs each form once in a subprocess, on the real cases, before the timing.

That fills the compilers' disk caches side by side. It also finds a form that faults the device,
crashes or hangs, which costs only that subprocess and is left out of the timing.
"""

import faulthandler
import multiprocessing
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from typing import NamedTuple

import torch
from tqdm import tqdm

from scalemul._tools.bench.ahead import process_count
from scalemul._tools.bench.chatter import STDERR
from scalemul._tools.bench.experts.contender import ExpertContender
from scalemul._tools.bench.experts.lineup import ExpertLineup
from scalemul._tools.bench.experts.race import DeviceFaultError, noted, sound_ways
from scalemul._tools.bench.experts.workload import Workload, random_stacks
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.settings import on_device

PATIENCE_SECONDS = 120  # for one form, whose few kernels compile in a fraction of that
CALLS_FOR_A_FORM = 4  # two products, two ways


class Trial(NamedTuple):
    contender: ExpertContender
    form: str
    works: list[Workload]  # one layer and token count, in each routing


class Outcome(NamedTuple):
    faults: dict[str, Result]
    is_spent: bool = False  # its process can run no more


def try_ahead(lineup: ExpertLineup, jobs: int | None) -> None:
    trials = deque(_trials(lineup))
    count = jobs or process_count(CALLS_FOR_A_FORM * len(trials), lineup.settings.device)
    if count < 2:
        return
    # A pool of one process each, so that one can be replaced while the others run on.
    pools = [_pool() for _ in range(min(count, len(trials)))]
    idle = list(range(len(pools)))
    running: dict[Future[Outcome], tuple[int, Trial]] = {}
    progress = tqdm(desc="compiling", total=len(trials), leave=False, mininterval=10)
    try:
        while trials or running:
            while trials and idle:
                index, trial = idle.pop(), trials.popleft()
                running[pools[index].submit(_in_time, trial)] = index, trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, trial = running.pop(future)
                outcome = _outcome(future, trial)
                _note(lineup, trial, outcome.faults)
                if outcome.is_spent:
                    pools[index].shutdown(wait=False)
                    pools[index] = _pool()
                idle.append(index)
                progress.update()
    finally:
        progress.close()
        _shut_down(pools)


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


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _shut_down(pools: list[ProcessPoolExecutor]) -> None:
    """All at once, since a process takes seconds to give up its GPU."""
    with ThreadPoolExecutor(len(pools)) as threads:
        for pool in pools:
            threads.submit(pool.shutdown)


def _outcome(future: Future[Outcome], trial: Trial) -> Outcome:
    try:
        return future.result()
    except BrokenExecutor:
        reason = f"its process crashed, or took over {PATIENCE_SECONDS} s"
        return Outcome({trial.form: Result(status="failed", reason=reason)}, is_spent=True)
    except Exception:  # not the form's doing, so the timing finds out for itself
        return Outcome({}, is_spent=True)


def _note(lineup: ExpertLineup, trial: Trial, faults: dict[str, Result]) -> None:
    contender, (work, *_) = trial.contender, trial.works
    # The other processes may have taken the memory.
    faults = {name: f for name, f in faults.items() if "out of memory" not in f["reason"]}
    lineup.failures[contender, work.layer, work.tokens] |= faults
    for name, fault in faults.items():
        where = f"{contender.label} ({name}) on {work.layer}, M={work.tokens}"
        if fault["status"] == "failed":
            tqdm.write(f"{where}: {fault['reason']}", sys.stderr)


def _in_time(trial: Trial) -> Outcome:
    """A kernel that hangs cannot be interrupted, so the process ends itself."""
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True, file=STDERR)
    try:
        return run_trial(trial)
    finally:
        faulthandler.cancel_dump_traceback_later()


def run_trial(trial: Trial) -> Outcome:
    faults: dict[str, Result] = {}
    try:
        with on_device(trial.works[0].device):
            _call_each_way(trial, faults)
    except DeviceFaultError:  # its other ways would most likely do the same
        *_, last = faults.values()
        return Outcome({trial.form: last}, is_spent=True)
    torch.cuda.empty_cache()
    return Outcome(faults)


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
