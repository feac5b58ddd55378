"""Deals the families out to processes, and reports what they found."""

import contextlib
import multiprocessing
import signal
import sys
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

import torch
from tqdm import tqdm

from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.device import checked_device
from scalemul._tools.verify.ahead import most_processes
from scalemul._tools.verify.claims import check_ops
from scalemul._tools.verify.fuzz import report
from scalemul._tools.verify.fuzz.checks import Result, check_problems
from scalemul._tools.verify.fuzz.problems import family_of, op_of
from scalemul._tools.verify.report import conclude, setting_of

PROBLEMS_FOR_A_PROCESS = 100  # on a CPU, where fewer take less time than starting one


def verify_random(
    indices: Sequence[int],
    seed: int = 0,
    ops: Sequence[str] = (),
    *,
    device: str | None = None,
    as_json: bool = False,
) -> None:
    """Prints the report, after an interrupt too. If the run did not pass, it then raises."""
    check_ops(ops)
    where, chosen = checked_device(device), [i for i in indices if not ops or op_of(i) in ops]
    setting, results = setting_of(where), []
    stopped = None
    with (
        stdout_to_stderr(),
        tqdm(total=len(chosen), leave=False, disable=None) as progress,
        contextlib.closing(_checked(seed, chosen, where)) as batches,
    ):
        try:
            for some in batches:
                results += some
                progress.update(len(some))
                if failure := next((each for each in some if each.fault), None):
                    # At once, in case a later family hangs.
                    progress.write(f"problem {failure.index} failed: {failure.fault}", sys.stderr)
        except KeyboardInterrupt:
            stopped = "it was interrupted"
        except BrokenExecutor:
            stopped = "a process ended abruptly"
    found = report.report_of(setting, seed, chosen, results, where.type != "cpu", stopped)
    conclude(found, report.as_text(found), as_json)


def _checked(
    seed: int, indices: Sequence[int], device: torch.device
) -> Generator[list[Result], None, None]:
    """A fault that leaves the device unusable ends its family. New processes take the others."""
    families = defaultdict(list)
    for index in indices:
        families[family_of(index)].append(index)
    wanted = len(families) if device.type == "cuda" else len(indices) // PROBLEMS_FOR_A_PROCESS
    processes = min(most_processes(device), wanted)
    if processes <= 1:
        yield from (check_problems(seed, each, device) for each in families.values())
        return
    while before := len(families):
        with _pool_of(processes) as pool:
            jobs = [pool.submit(check_problems, seed, each, device) for each in families.values()]
            for job in as_completed(jobs):
                if results := job.result():
                    del families[family_of(results[0].index)]
                    yield results
        if len(families) == before:
            return


@contextlib.contextmanager
def _pool_of(processes: int) -> Iterator[ProcessPoolExecutor]:
    """An interrupt kills its processes, since one may be waiting for a kernel that hangs."""
    others, context = multiprocessing.active_children(), multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(processes, context, _start)
    try:
        yield pool
    except BaseException:
        for child in set(multiprocessing.active_children()).difference(others):
            child.kill()
        raise
    finally:
        pool.shutdown()


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which a terminal sends to them all
    torch.set_num_threads(1)
