"""Fills Triton's disk cache from other processes, since it holds the GIL for much of a compile.

Whatever they miss is compiled again by the run itself, so a fault here costs only time.
"""

import contextlib
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

import torch

from scalemul._selection import plugins, registry
from scalemul._selection.expert_problems import MOE
from scalemul._selection.spec import KernelSpec
from scalemul._tools.device import free_bytes, on_device, usable_cores

MIN_PROCESSES, MAX_PROCESSES = 6, 16  # threads do as well as fewer
CALLS_FOR_A_PROCESS = 24  # most share a compile, and starting one takes as long as several
PROCESS_BYTES = 1.5e9  # of the GPU's memory, for its context

Call = tuple[Callable[..., object], tuple[Any, ...]]


def gains_by_it(spec: KernelSpec) -> bool:
    """Any `moe` may sort or quantize in Triton. A plugin is loaded in one process only."""
    uses_triton = spec.op == MOE or "triton" in spec.traits.get("versions", {})
    return uses_triton and registry.plugin_of(spec) is None


def process_count(calls: int, device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    count = min(most_processes(device), calls // CALLS_FOR_A_PROCESS)
    return count if count >= MIN_PROCESSES else 0


def most_processes(device: torch.device) -> int:
    most = min(usable_cores(), MAX_PROCESSES)
    if device.type != "cuda":
        return most
    return min(most, int((free_bytes(device) or 0) / 2 / PROCESS_BYTES))


@contextlib.contextmanager
def rehearsed(calls: Sequence[Call], device: torch.device) -> Iterator[Callable[[int], None]]:
    """Starts them elsewhere, if they are many. Gives a function that waits for one by its index."""
    futures: list[Future[None]] = []

    def wait_for(index: int) -> None:
        if index < len(futures):
            futures[index].exception()

    with contextlib.ExitStack() as stack:
        if processes := process_count(len(calls), device):
            with contextlib.suppress(OSError, NotImplementedError, BrokenExecutor):
                pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start)
                stack.callback(pool.shutdown, cancel_futures=True)
                futures.extend(pool.submit(_make, call, device) for call in calls)
        yield wait_for


def _start() -> None:
    os.environ[plugins.DISABLE_VARIABLE] = "*"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def _make(call: Call, device: torch.device) -> None:
    function, arguments = call
    with contextlib.suppress(Exception), on_device(device):
        function(*arguments)
