"""`scalemul tune`: times every configuration of every kernel, and stores the best for the card."""

import json
from collections.abc import Sequence

import torch
from tqdm import tqdm

from scalemul._errors import ScalemulError
from scalemul._selection import tuned_table
from scalemul._targets import as_target
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.device import checked_device, on_device
from scalemul._tools.errors import describe, raise_first
from scalemul._tools.tune import report, store
from scalemul._tools.tune.jobs import Job, jobs_for
from scalemul._tools.tune.search import Outcome, search_job
from scalemul._tools.tune.sources import Sources, problems_of
from scalemul._tools.tune.workload import check_memory


def tune(
    sources: Sources,
    *,
    kernels: Sequence[str] = (),
    device: str | None = None,
    as_json: bool = False,
    dry_run: bool = False,
) -> None:
    """Prints the report, even of a run that is cut short. If a kernel was wrong, it then raises."""
    where = _device(device, dry_run)
    target = as_target(where)
    with stdout_to_stderr():
        jobs = jobs_for(problems_of(sources, target), kernels)
    outcomes: list[Outcome] = []

    def show() -> None:
        summary = report.summary(jobs, outcomes, tuned_table.path_for(target), dry_run)
        print(json.dumps(summary, indent=1) if as_json else report.text(summary), flush=True)

    if dry_run:
        show()
        return
    check_memory([job.problem for job in jobs if job.plans], where)
    store.check_table(target)
    try:
        _run(jobs, where, outcomes)
    finally:
        show()
    raise_first(report.errors(outcomes))


def _device(name: str | None, dry_run: bool) -> torch.device:
    if name is None and not dry_run and not torch.cuda.is_available():
        raise ScalemulError("PyTorch finds no GPU; expected one, or --device cpu to tune the CPU")
    return checked_device(name)


def _run(jobs: list[Job], device: torch.device, outcomes: list[Outcome]) -> None:
    """Each outcome is stored as it comes, so that an interrupt loses one problem at most."""
    with (
        on_device(device),
        stdout_to_stderr(),
        tqdm([job for job in jobs if job.plans], unit="problem", leave=False) as progress,
    ):
        for job in progress:
            progress.set_description(f"{job.problem.n}x{job.problem.k}, M={job.problem.m}")
            try:
                outcome = search_job(job, device, progress.set_postfix_str)
            except RuntimeError as error:  # out of memory, most likely
                raise ScalemulError(f"tuning {job.problem} gave {describe(error)}") from error
            store.add(outcome)
            outcomes.append(outcome)
