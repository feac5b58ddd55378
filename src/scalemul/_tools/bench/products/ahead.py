"""Fills the compilers' disk caches before the timing, by making each call once in a subprocess.

Threads would not do: DeepGEMM holds the GIL while nvcc runs, and Triton for much of a compile.
A contender that faults the device there is left out of that case, so the others are still timed.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from scalemul._ops.quantize import quantize
from scalemul._tools.bench.case import failure
from scalemul._tools.bench.products.contenders import Contender
from scalemul._tools.bench.products.lineup import Lineup
from scalemul._tools.bench.products.settings import Settings
from scalemul._tools.bench.quantizers import VARIANTS, Variant
from scalemul._tools.bench.trials import (
    PROCESS_BYTES,
    Outcome,
    process_count,
    run_apart,
)
from scalemul._tools.device import on_device


@dataclass(frozen=True)
class _Product:
    """One contender on one case."""

    lineup: int
    settings: Settings
    contender: Contender
    size: tuple[int, int, int]  # (M, N, K)

    @property
    def names(self) -> list[str]:
        return [self.contender.name]

    def run(self) -> Outcome:
        name, device = self.contender.name, self.settings.device
        try:
            with on_device(device):
                error = self._call_each_way()
                if device.type == "cuda":
                    torch.cuda.synchronize()
        except RuntimeError as fault:
            return Outcome({name: failure(fault)}, is_spent=True)
        if device.type == "cuda" and torch.cuda.memory_reserved(device) > PROCESS_BYTES / 3:
            torch.cuda.empty_cache()  # the other processes share the card
        # An exception of ours is quickly met again, where it is timed.
        return Outcome({name: failure(error)} if error and not self.contender.ours else {})

    def _call_each_way(self) -> Exception | None:
        """The first error, unless some way ran."""
        (m, n, k), contender, device = self.size, self.contender, self.settings.device
        errors: list[Exception] = []
        calls = {}
        w = quantize(_ones((n, k), device), self.settings.format)
        with _noted(errors):
            weight = contender.load(contender.own_weight(w), [m])
            calls = contender.calls(weight, _ones((m, k), device))
        for call in calls.values():
            with _noted(errors):
                call(weight)
        return errors[0] if errors and len(errors) >= len(calls) else None


@dataclass(frozen=True)
class _Quantizer:
    variant: Variant
    shape: tuple[int, int]
    device: torch.device

    @property
    def names(self) -> list[str]:
        return []

    def run(self) -> Outcome:
        with on_device(self.device):
            self.variant.call(self.device)(_ones(self.shape, self.device))
        return Outcome({})


def compile_ahead(
    lineups: Sequence[Lineup],
    quantizer_shape: tuple[int, int] | None,
    device: torch.device,
    jobs: int | None,
) -> None:
    """Notes in each lineup those that failed, so that none fails slowly a second time."""
    cases = [
        (index, lineup, (m, n, k))
        for index, lineup in enumerate(lineups)
        for n, k in lineup.settings.shapes
        for m in lineup.settings.tokens
    ]
    trials: list[_Product | _Quantizer] = []
    if quantizer_shape:
        trials += [_Quantizer(variant, quantizer_shape, device) for variant in VARIANTS]
    processes = jobs or process_count(len(cases) + len(trials), device)
    trials += [
        _Product(index, lineup.settings, contender, size)
        for index, lineup, size in cases
        for contender in lineup.contenders
        if not contender.dense  # which compiles nothing
    ]
    if processes < 2 or not trials:
        return
    # Neighbouring cases share kernels. Side by side they would each compile it, or wait for it.
    random.Random(0).shuffle(trials)
    for trial, faults in run_apart(trials, processes):
        if isinstance(trial, _Product):
            lineups[trial.lineup].failures.setdefault(trial.size, {}).update(faults)


@contextlib.contextmanager
def _noted(errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append(error.with_traceback(None))  # whose frames would keep the operands


def _ones(shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.bfloat16, device=device)
