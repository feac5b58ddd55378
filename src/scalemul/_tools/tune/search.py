"""One problem's search: compile all, check and time each once, then time the best few in turns."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from scalemul._errors import ScalemulError
from scalemul._selection.plan import Plan, launch_of
from scalemul._selection.spec import Launch
from scalemul._tools.bench import timing
from scalemul._tools.bench.accuracy import WrongResultError
from scalemul._tools.errors import describe
from scalemul._tools.tune.jobs import Job, variants_of
from scalemul._tools.tune.ranking import ranked
from scalemul._tools.tune.workload import Workload

FINALISTS = 4  # of each kernel, beside its own choice


@dataclass(eq=False)
class Candidate:
    plan: Plan
    is_heuristic: bool  # it is what the kernel's `configure` gives
    launch: Launch | None = None
    us: float = math.inf
    status: Literal["ok", "failed", "wrong"] = "ok"
    reason: str = ""

    def drop(self, error: Exception) -> None:
        is_wrong = isinstance(error, WrongResultError)
        self.status = "wrong" if is_wrong else "failed"
        self.reason = str(error) if is_wrong else describe(error)


class Outcome(NamedTuple):
    job: Job
    candidates: list[Candidate]  # the first is what runs with no table
    winners: list[Candidate]  # one for each kernel that works, the preferred first


def search_job(job: Job, device: torch.device, show: Callable[[str], None]) -> Outcome:
    by_kernel = [
        [Candidate(variant, variant is plan) for variant in variants_of(plan)] for plan in job.plans
    ]
    candidates = [candidate for group in by_kernel for candidate in group]
    show(f"compiling {len(candidates)}")
    _build_all(candidates, device)
    workload = Workload(job.problem, device)
    show(f"timing {len(candidates)}")
    for candidate in _sound(candidates):
        with _dropped_on_a_fault(candidate, device):
            _time_once(candidate, workload)
    finalists = [_finalists(group) for group in by_kernel]
    _time_in_turns([candidate for group in finalists for candidate in group], workload, device)
    for candidate in candidates:  # outcomes are kept to the end, and a launch may hold memory
        candidate.launch = None
    winners = [ranked(sound)[0] for sound in map(_sound, finalists) if sound]
    return Outcome(job, candidates, ranked(winners))


def _sound(candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.status == "ok"]


def _build_all(candidates: list[Candidate], device: torch.device) -> None:
    def build(candidate: Candidate) -> None:
        try:
            candidate.launch = launch_of(candidate.plan, device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            candidate.drop(error)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, candidates))


def _time_once(candidate: Candidate, workload: Workload) -> None:
    """Its graph is freed on return, so that the first pass holds one at a time."""
    assert candidate.launch is not None
    workload.check_call(candidate.launch)
    timer = workload.timer(candidate.launch, is_quick=True)
    candidate.us = statistics.median(workload.checked_sample(timer))


def _finalists(group: list[Candidate]) -> list[Candidate]:
    """The kernel's own choice, then its fastest others."""
    sound = sorted(_sound(group), key=lambda candidate: (not candidate.is_heuristic, candidate.us))
    return sound[: 1 + FINALISTS]


def _time_in_turns(finalists: list[Candidate], workload: Workload, device: torch.device) -> None:
    timers = {}
    for candidate in finalists:
        with _dropped_on_a_fault(candidate, device):
            assert candidate.launch is not None
            timers[candidate] = workload.timer(candidate.launch, is_quick=False)

    def sampler(candidate: Candidate) -> Callable[[], list[float]]:
        def sample() -> list[float]:
            if candidate.status == "ok":
                with _dropped_on_a_fault(candidate, device):
                    return workload.checked_sample(timers[candidate])
            return [math.inf]

        return sample

    medians = timing.interleaved_medians([sampler(candidate) for candidate in timers])
    for candidate, us in zip(timers, medians, strict=True):
        candidate.us = us


@contextlib.contextmanager
def _dropped_on_a_fault(candidate: Candidate, device: torch.device) -> Iterator[None]:
    """A kernel may raise anything. The search goes on, unless the device cannot."""
    try:
        yield
    except torch.OutOfMemoryError:  # which says nothing of the candidate
        raise
    except Exception as error:
        candidate.drop(error)
        if not _still_works(device):
            plan = candidate.plan
            raise ScalemulError(
                f"{plan.kernel} with {plan.config!r} left {device} unusable, in {plan.problem}: "
                f"{candidate.reason}"
            ) from error


def _still_works(device: torch.device) -> bool:
    """After a fault such as a bad address, every later call in the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
