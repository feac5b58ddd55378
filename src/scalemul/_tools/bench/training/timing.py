"""Times steps as a training loop runs them: eagerly, and back to back."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from scalemul._tools.bench.timing import interleaved_medians

# At its power limit a card's clock depends on what has just run, so each turn starts untimed.
LEAD_SECONDS, TURN_SECONDS = 0.1, 0.05
WARM_SECONDS = 1.0


class _WallMark:
    """What a CPU has for a CUDA event."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_WallMark") -> float:
        return 1e3 * (end._time - self._time)


class StepTimer:
    def __init__(self, step: Callable[[], object], device: torch.device) -> None:
        self._step, self._device, self._lead, self._steps = step, device, 1, 1
        self._host_us: list[float] = []

    @property
    def host_us(self) -> float:
        """Until a step returns. Where this nears its time, the host sets the pace."""
        return statistics.median(self._host_us)

    def warm_up(self) -> None:
        """One turn, which also finds how many steps fill the next."""
        (us,) = self.sample()
        self._lead = max(1, math.ceil(LEAD_SECONDS * 1e6 / us))
        self._steps = max(1, math.ceil(TURN_SECONDS * 1e6 / us))
        self._host_us.clear()

    def sample(self) -> list[float]:
        """One turn's µs a step."""
        start, end = self._mark(), self._mark()
        for _ in range(self._lead):  # these also let the host get ahead, and cache the weight
            self._step()
        start.record()
        began = time.perf_counter()
        for _ in range(self._steps):
            self._step()
        self._host_us.append((time.perf_counter() - began) * 1e6 / self._steps)
        end.record()
        end.synchronize()
        return [start.elapsed_time(end) * 1e3 / self._steps]

    def _mark(self) -> Any:
        return torch.cuda.Event(enable_timing=True) if self._device.type == "cuda" else _WallMark()


def warm_medians(timers: Sequence[StepTimer]) -> list[float]:
    """The card never rests, so all of them meet it at the clock that a long run would have."""
    warm_at = time.perf_counter() + WARM_SECONDS
    while timers:
        for timer in timers:
            timer.warm_up()
        if time.perf_counter() >= warm_at:
            break
    return interleaved_medians([timer.sample for timer in timers])
