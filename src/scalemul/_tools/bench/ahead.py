"""Fills the compilers' disk caches before the timing, by making each call once in a subprocess.

Threads would not do: DeepGEMM holds the GIL while nvcc runs, and Triton for much of a compile.
What is left out here is compiled by its first call, so a fault costs only time.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from typing import Any

import torch
from tqdm import tqdm

from scalemul._ops.quantize import quantize
from scalemul._tools.bench.case import failure
from scalemul._tools.bench.contenders import Contender
from scalemul._tools.bench.lineup import Lineup
from scalemul._tools.bench.quantizers import VARIANTS, Variant
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.settings import Settings, free_bytes, on_device

MAX_PROCESSES = 16
CALLS_FOR_A_PROCESS = 4  # starting one takes as long as several compiles
PROCESS_BYTES = 4e9  # of the GPU's memory: its context, and the largest standard case


def compile_ahead(
    lineups: Sequence[Lineup],
    quantizer_shape: tuple[int, int] | None,
    device: torch.device,
    jobs: int | None,
) -> None:
    """Notes in each lineup the rivals that failed, so that none fails slowly a second time."""
    cases = [
        (lineup, (m, n, k))
        for lineup in lineups
        for n, k in lineup.settings.shapes
        for m in lineup.settings.tokens
    ]
    cases.sort(key=lambda case: case[1][::-1])  # different runs side by side share no kernels
    variants = VARIANTS if quantizer_shape else ()
    processes = jobs or process_count(len(cases) + len(variants), device)
    if processes < 2:
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        products = {
            pool.submit(call_each, lineup.settings, lineup.contenders, *size): (lineup, size)
            for lineup, size in cases
        }
        futures: list[Future[Any]] = [*products]
        if quantizer_shape:
            futures += [pool.submit(_quantize, each, quantizer_shape, device) for each in variants]
        for future in tqdm(
            as_completed(futures), "compiling", len(futures), leave=False, mininterval=1
        ):
            if future in products and future.exception() is None:
                lineup, size = products[future]
                lineup.failures[size] = future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def process_count(calls: int, device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    room = int((free_bytes(device) or 0) / PROCESS_BYTES)
    return min(cores or 1, room, calls // CALLS_FOR_A_PROCESS, MAX_PROCESSES)


def call_each(
    settings: Settings, contenders: Sequence[Contender], m: int, n: int, k: int
) -> dict[str, Result]:
    """Returns the rivals that could not run in any way."""
    failures = {}
    with on_device(settings.device):
        w = quantize(_ones((n, k), settings.device), settings.format)
        x = _ones((m, k), settings.device)
        for contender in contenders:
            errors: list[Exception] = []
            calls = {}
            with _noted(errors):
                weight = contender.load(contender.own_weight(w), [m])
                calls = contender.calls(weight, x)
            for call in calls.values():
                with _noted(errors):
                    call(weight)
            if errors and len(errors) >= len(calls) and not contender.ours:
                failures[contender.name] = failure(errors[0])
        if x.is_cuda:
            torch.cuda.synchronize()  # raises after a fault, for which any of them may be to blame
    return failures


@contextlib.contextmanager
def _noted(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # the other processes may have caused it
        raise
    except Exception as error:
        errors.append(error)


def _quantize(variant: Variant, shape: tuple[int, int], device: torch.device) -> None:
    variant.call(device)(_ones(shape, device))


def _ones(shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.bfloat16, device=device)
