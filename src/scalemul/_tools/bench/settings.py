"""The standard cases, and the device that a run is given."""

import torch

from scalemul._errors import ScalemulError
from scalemul._tools.device import checked_device, free_bytes

STANDARD_SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336), (7168, 2048))  # (N, K)
STANDARD_TOKENS = (1, 16, 64, 256, 4096)
WEIGHT_DEVIATION = 0.02  # as in a language model


def check_fits(work: str, needed: int, device: torch.device) -> None:
    if (free := free_bytes(device)) is not None and needed > free:
        raise ScalemulError(
            f"{work} needs about {needed / 1e9:,.1f} GB; {device} has {free / 1e9:,.1f} GB to give"
        )


def timed_device(name: str | None) -> torch.device:
    if name in (None, "cuda") and not torch.cuda.is_available():
        raise ScalemulError(
            "PyTorch finds no GPU. To time the CPU by wall clock, try "
            "`scalemul bench --device cpu --shape 1024x1024 --tokens 1 64`"
        )
    return checked_device(name)
