"""The clocks: CUDA graphs and events on a GPU, the wall clock on a CPU."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._tools.capturing import capturing

Call = Callable[[Any], Tensor]  # from a copy of the loaded weight to the product

COLD_BYTES = 200e6  # four times an H100's L2 cache
MIN_COPIES, MAX_COPIES = 4, 2048
ROUNDS = 5
REPLAYS = 3  # in each round
SETTLE_SECONDS, SETTLE_FACTOR = 0.02, 3  # the longest rest after a turn, and the rest over the turn
LAPS, ENOUGH_CALLS = 3, 100  # the most times round the copies, and the calls that need no more
SPACER_ELEMENTS = 4096  # one token's hidden state
HOST_CALLS = 200  # few enough that the launch queue never fills and blocks the host


def copy_count(weight_bytes: int, device: torch.device) -> int:
    """How many copies of a weight it takes for each to have left L2 before its next turn."""
    if device.type != "cuda":
        return 1
    return min(max(int(COLD_BYTES / weight_bytes) + 1, MIN_COPIES), MAX_COPIES)


class WallTimer:
    """Times one call on each of `weights`. `output` is what the last call wrote."""

    output: Tensor

    def __init__(self, call: Call, weights: Sequence[Any]) -> None:
        self._call, self._weights, self.calls = call, weights, len(weights)

    def _run(self) -> None:
        for weight in self._weights[:-1]:
            self._call(weight)
        self.output = self._call(self._weights[-1])

    def replay(self) -> None:
        self._run()

    def sample(self) -> list[float]:
        """One round's µs a call."""
        start = time.perf_counter()
        self._run()
        return [(time.perf_counter() - start) * 1e6 / len(self._weights)]


class GraphTimer(WallTimer):
    def __init__(self, call: Call, weights: Sequence[Any]) -> None:
        super().__init__(call, weights)
        self._graph = torch.cuda.CUDAGraph()
        with capturing(self._graph):
            self._run()

    def replay(self) -> None:
        self._graph.replay()

    def sample(self) -> list[float]:
        start = time.perf_counter()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for mark in marks:  # the first replay is not timed: it lets the host get ahead
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        # The card rests, so that the next contender does not inherit this one's power draw.
        time.sleep(min(SETTLE_FACTOR * (time.perf_counter() - start), SETTLE_SECONDS))
        return [a.elapsed_time(b) * 1e3 / len(self._weights) for a, b in itertools.pairwise(marks)]


def timer_for(call: Call, weights: Sequence[Any], x: Tensor) -> WallTimer:
    if not x.is_cuda:
        return WallTimer(call, weights)
    # Short calls go round again, so that the gap between replays weighs little.
    laps = min(LAPS, math.ceil(ENOUGH_CALLS / len(weights))) if len(x) <= 256 else 1
    return GraphTimer(call, list(weights) * laps)


class Spacer:
    """A small ordinary kernel, such as a model runs between its products. It cannot start early."""

    def __init__(self, device: torch.device) -> None:
        self._values = torch.ones(SPACER_ELEMENTS, dtype=torch.bfloat16, device=device)
        self._values.neg_()  # so that it is loaded before any capture

    def before(self, call: Call) -> Call:
        def pair(weight: Any) -> Tensor:
            self._values.neg_()
            return call(weight)

        return pair

    def timer(self) -> WallTimer:
        """Of itself alone."""
        return timer_for(Tensor.neg_, [self._values] * ENOUGH_CALLS, self._values)


def host_sample(call: Call, weight: Any, device: torch.device) -> list[float]:
    """One round's µs until an eager call returns."""
    timer = WallTimer(call, [weight] * (HOST_CALLS if device.type == "cuda" else 1))
    times = timer.sample()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return times


def interleaved_medians(samplers: Sequence[Callable[[], list[float]]]) -> list[float]:
    """Each takes a turn in every round, and the lead rotates, so that drift treats all alike."""
    samples: list[list[float]] = [[] for _ in samplers]
    for lead in range(ROUNDS):
        for turn in range(len(samplers)):
            index = (lead + turn) % len(samplers)
            samples[index] += samplers[index]()
    return [statistics.median(times) for times in samples]
