"""Runs trials side by side in subprocesses, each of which may fault its device, crash or hang."""

import faulthandler
import multiprocessing
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from typing import NamedTuple, Protocol, TypeVar

import torch
from tqdm import tqdm

from scalemul._tools.bench.case import DeviceFaultError
from scalemul._tools.bench.report import Result
from scalemul._tools.chatter import STDERR
from scalemul._tools.device import free_bytes, on_device, usable_cores

MAX_PROCESSES = 16
CALLS_FOR_A_PROCESS = 4  # starting one takes as long as several compiles
PROCESS_BYTES = 4e9  # of the GPU's memory: its context, and the largest case of the wide set
PATIENCE_SECONDS = 120  # for one trial, whose few kernels compile in a fraction of that
# No fault of the trial's, since the other processes may have taken the memory.
_NO_ROOM = re.compile("out of memory|OUT_OF_MEMORY|ALLOC_FAILED")


class Outcome(NamedTuple):
    faults: dict[str, Result]
    is_spent: bool = False  # its process can run no more


class Runnable(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Those that a crash is blamed on."""

    def run(self) -> Outcome: ...


T = TypeVar("T", bound=Runnable)


def attempt(work: Callable[[dict[str, Result]], None], device: torch.device) -> Outcome:
    """A trial's `run`, for `work` that notes its faults in the dict that it is given."""
    faults: dict[str, Result] = {}
    try:
        with on_device(device):
            work(faults)
    except DeviceFaultError:
        return Outcome(faults, is_spent=True)
    torch.cuda.empty_cache()  # the other processes share the card
    return Outcome(faults)


def run_apart(
    trials: Sequence[T], count: int, meanwhile: Callable[[], object] | None = None
) -> Iterator[tuple[T, dict[str, Result]]]:
    """Gives each trial's faults as it ends. `meanwhile` runs here while the processes start."""
    waiting = deque(trials)
    # A pool of one process each, so that one can be replaced while the others run on.
    pools = [_pool() for _ in range(min(count, len(trials)))]
    idle = list(range(len(pools)))
    running: dict[Future[Outcome], tuple[int, T]] = {}
    progress = tqdm(desc="compiling", total=len(trials), leave=False, mininterval=10)
    try:
        while waiting or running:
            while waiting and idle:
                index, trial = idle.pop(), waiting.popleft()
                running[pools[index].submit(_in_time, trial)] = index, trial
            if meanwhile:
                meanwhile()
                meanwhile = None
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, trial = running.pop(future)
                faults, is_spent = _outcome(future, trial)
                yield trial, {n: f for n, f in faults.items() if not _NO_ROOM.search(f["reason"])}
                if is_spent:
                    pools[index].shutdown(wait=False)
                    pools[index] = _pool()
                idle.append(index)
                progress.update()
    finally:
        progress.close()
        _shut_down(pools)


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _shut_down(pools: list[ProcessPoolExecutor]) -> None:
    """All at once, since a process takes seconds to give up its GPU."""
    with ThreadPoolExecutor(len(pools)) as threads:
        for pool in pools:
            threads.submit(pool.shutdown)


def _outcome(future: Future[Outcome], trial: Runnable) -> Outcome:
    try:
        return future.result()
    except BrokenExecutor:
        reason = f"its process crashed, or took over {PATIENCE_SECONDS} s"
        faults = {name: Result(status="failed", reason=reason) for name in trial.names}
        return Outcome(faults, is_spent=True)
    except Exception:  # not the trial's doing, so the timing finds out for itself
        return Outcome({}, is_spent=True)


def _in_time(trial: Runnable) -> Outcome:
    """A kernel that hangs cannot be interrupted, so the process ends itself."""
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True, file=STDERR)
    try:
        return trial.run()
    finally:
        faulthandler.cancel_dump_traceback_later()


def process_count(calls: int, device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    room = int((free_bytes(device) or 0) / PROCESS_BYTES)
    return min(usable_cores(), room, calls // CALLS_FOR_A_PROCESS, MAX_PROCESSES)
