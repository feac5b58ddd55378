"""Loads and launches the small Triton kernels that run around the experts' products."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from scalemul._errors import KernelLoadError
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import Value, Variant
from scalemul._targets import Target
from scalemul._targets.target import why_too_old

INT32, INT64 = Value("i32"), Value("i64")


def variant_of(name: str, target: Target, warps: int, *arguments: Any) -> Variant:
    """Of `scalemul_<name>` in `<name>_body.py`, whose last parameter says if it starts early."""
    if reason := why_too_old(target, "triton", (3, 6)):
        raise KernelLoadError(reason)
    try:
        body = importlib.import_module(f"{__package__}.{name}_body")
    except ImportError as error:
        raise KernelLoadError(f"Triton cannot be imported ({error})") from error
    early_start = "early_start" in target.features
    options: tuple[tuple[str, Any], ...]
    options = ("num_warps", warps), ("num_stages", 1), ("enable_fp_fusion", True)
    options += (("launch_pdl", True),) * early_start
    return Variant(getattr(body, f"scalemul_{name}"), target, (*arguments, early_start), options)


def launcher(
    variant: Variant, grid: tuple[int, int, int], device: torch.device
) -> Callable[..., None]:
    """It takes every argument up to the last one that is not compiled in."""
    index, arguments = device.index, variant.arguments
    kernel = compiler.loaded(variant, index)[grid]
    last = max(at for at, each in enumerate(arguments) if isinstance(each, Value))
    constants = arguments[last + 1 :]

    def launch(*given: Any) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(*given)
        return kernel(*given, *constants, stream=torch._C._cuda_getCurrentRawStream(index))

    return launch
