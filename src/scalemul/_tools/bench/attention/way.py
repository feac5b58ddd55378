"""One way to run a case, and what all of them need: operands and a check."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._tools.bench.accuracy import Sample


class Way(NamedTuple):
    call: Callable[..., Any]  # from one of `copies` to its results. Ours also take `kernel`
    copies: Sequence[Any]  # of the operands, each with values of its own
    check: Callable[[Any, float], float]  # of the last copy's results, within a tolerance


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=generator.device)


def seeded(device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(0)


def check_tokens(found: Tensor, tokens: Tensor, exact: Tensor, tolerance: float) -> float:
    """`exact` is for those `tokens`. Each counts alike, though one with many keys is far smaller.

    It leaves `found` full of NaN, as `Sample` does.
    """
    exact = exact.flatten(1)
    sizes = exact.square().mean(1, keepdim=True).sqrt()
    sample = (found[tokens].flatten(1) / sizes).where(found.isfinite().all(), torch.nan)
    found.fill_(torch.nan)
    return Sample(len(tokens), exact / sizes).check(sample, tolerance)
