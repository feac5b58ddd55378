"""Deals the families out to processes, and reports what they found."""

import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

import torch
from tqdm import tqdm

from scalemul._tools.bench.chatter import stdout_to_stderr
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
    with stdout_to_stderr(), tqdm(total=len(chosen), leave=False, disable=None) as progress:
        try:
            for some in _checked(seed, chosen, where):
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


def _checked(seed: int, indices: Sequence[int], device: torch.device) -> Iterator[list[Result]]:
    """A fault that leaves the device unusable ends its family. New processes take the others."""
    families = defaultdict(list)
    for index in indices:
        families[family_of(index)].append(index)
    wanted = len(families) if device.type == "cuda" else len(indices) // PROBLEMS_FOR_A_PROCESS
    processes = min(most_processes(device), wanted)
    if processes <= 1:
        yield from (check_problems(seed, each, device) for each in families.values())
        return
    context = multiprocessing.get_context("spawn")
    while families:
        pool = ProcessPoolExecutor(processes, context, torch.set_num_threads, (1,))
        before = len(families)
        try:
            futures = [
                pool.submit(check_problems, seed, each, device) for each in families.values()
            ]
            for future in as_completed(futures):
                if results := future.result():
                    del families[family_of(results[0].index)]
                    yield results
        finally:
            pool.shutdown(wait=not families, cancel_futures=True)
        if len(families) == before:
            return
