"""The time that `batch_invariant` adds to a product of BF16 operands, which then leaves cuBLAS.

    python benchmarks/dense_invariance.py

It times the standard cases as `scalemul bench` does, and needs a GPU.
"""

import statistics

import torch

import scalemul as sm
from scalemul._tools.bench import timing
from scalemul._tools.bench.invariance import invariantly

SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336), (7168, 2048))
BANDS = {"decode": (1, 16), "batch": (64, 256), "prefill": (4096,)}


def cost(m: int, n: int, k: int) -> float:
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * 0.02
    weights = [w.clone() for _ in range(timing.copy_count(w.nbytes, w.device))]

    def plain(weight: torch.Tensor) -> torch.Tensor:
        return sm.linear(x, weight)

    calls, expected = (plain, invariantly(plain)), x[-256:].double() @ w.double().T
    for call in calls:
        assert (call(w)[-256:] - expected).norm() <= 5e-3 * expected.norm()
    timers = [timing.timer_for(call, weights, x) for call in calls]
    plain_us, invariant_us = timing.interleaved_medians([timer.sample for timer in timers])
    print(f"{n}x{k}, M = {m}: {plain_us:.1f} µs, and {invariant_us:.1f} inside it")
    return invariant_us / plain_us


def main() -> None:
    torch.manual_seed(0)
    for band, tokens in BANDS.items():
        costs = [cost(m, n, k) for n, k in SHAPES for m in tokens]
        print(f"{band}: {statistics.geometric_mean(costs) - 1:+.0%}, at most {max(costs) - 1:+.0%}")


if __name__ == "__main__":
    main()
