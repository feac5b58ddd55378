"""What a run is asked for, checked before anything is compiled or allocated."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from scalemul._errors import NoKernelFoundError, ScalemulError
from scalemul._formats.tensor_format import TensorFormat, as_scaled_format
from scalemul._ops.queries import select_kernel
from scalemul._targets.fp8_types import format_on_device
from scalemul._tools.device import checked_device

STANDARD_SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336), (7168, 2048))  # (N, K)
STANDARD_TOKENS = (1, 16, 64, 256, 4096)


@dataclass(frozen=True)
class Settings:
    format: TensorFormat
    shapes: list[tuple[int, int]]
    tokens: list[int]  # ascending
    kernels: list[str]
    device: torch.device


def checked_settings(
    format: str,
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    kernels: Sequence[str],
    device: str | None,
) -> Settings:
    as_scaled_format(format)
    where = _device(device)
    settings = Settings(
        format_on_device(format, where),
        list(dict.fromkeys(shapes)),
        sorted(set(tokens)),
        list(dict.fromkeys(kernels)),
        where,
    )
    for kernel in settings.kernels:
        _check_kernel(kernel, settings)
    return settings


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else None


def _device(name: str | None) -> torch.device:
    if name in (None, "cuda") and not torch.cuda.is_available():
        raise ScalemulError(
            "PyTorch finds no GPU. To time the CPU by wall clock, try "
            "`scalemul bench --device cpu --shape 1024x1024 --tokens 1 64`"
        )
    return checked_device(name)


def _check_kernel(kernel: str, settings: Settings) -> None:
    """A forced kernel may sit out some cases, but not all."""
    refusals = []
    for n, k in settings.shapes:
        for m in settings.tokens:
            try:
                select_kernel(
                    "matmul",
                    target=settings.device,
                    m=m,
                    n=n,
                    k=k,
                    kernel=kernel,
                    a="bf16",
                    b=settings.format,
                )
                return
            except NoKernelFoundError as refusal:
                refusals.append(refusal)
    raise refusals[0]
