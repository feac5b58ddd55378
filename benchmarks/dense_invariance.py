"""The time that `batch_invariant` adds to a product of BF16 operands, which then leaves cuBLAS.

    python benchmarks/dense_invariance.py

It times the standard cases as `scalemul bench` does, and needs a GPU.
"""

import itertools
import statistics

import torch

import scalemul as sm
from scalemul._tools.bench import timing
from scalemul._tools.bench.accuracy import CONTRACT, Oracle
from scalemul._tools.bench.figures import band_of
from scalemul._tools.bench.invariance import invariantly
from scalemul._tools.bench.settings import STANDARD_SHAPES, STANDARD_TOKENS, WEIGHT_DEVIATION


def cost(m: int, n: int, k: int) -> float:
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * WEIGHT_DEVIATION
    weights = [w.clone() for _ in range(timing.copy_count(w.nbytes, w.device))]

    def plain(weight: torch.Tensor) -> torch.Tensor:
        return sm.linear(x, weight)

    calls, oracle = (plain, invariantly(plain)), Oracle(x, w)
    for call in calls:
        oracle.check(call(w), CONTRACT)
    timers = [timing.timer_for(call, weights, x) for call in calls]
    plain_us, invariant_us = timing.interleaved_medians([timer.sample for timer in timers])
    print(f"{n}x{k}, M = {m}: {plain_us:.1f} µs, and {invariant_us:.1f} inside it")
    return invariant_us / plain_us


def main() -> None:
    torch.manual_seed(0)
    for band, tokens in itertools.groupby(STANDARD_TOKENS, band_of):
        costs = [cost(m, n, k) for m in tokens for n, k in STANDARD_SHAPES]
        print(f"{band}: {statistics.geometric_mean(costs) - 1:+.0%}, at most {max(costs) - 1:+.0%}")


if __name__ == "__main__":
    main()
