"""Loads and launches the Triton kernels that are not products, such as `route` and `rope`."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import Value, Variant
from scalemul._kernels.triton.demands import check_triton_version, importing_triton
from scalemul._targets import Target


def module_of(name: str, target: Target) -> Any:
    """A module of `_kernels` that imports Triton."""
    check_triton_version(target)
    with importing_triton():
        return importlib.import_module(f"scalemul._kernels.{name}")


def variant_of(
    name: str,
    target: Target,
    warps: int,
    *arguments: Any,
    kernel: str | None = None,
    stages: int = 1,
    fuses: bool = True,
) -> Variant:
    """For "experts.sort", of `scalemul_sort`, or `scalemul_<kernel>`, in `experts/sort_body.py`.

    Its last parameter says if it starts early. `fuses` lets a product and a sum round only once.
    """
    body = module_of(f"{name}_body", target)
    early_start = "early_start" in target.features
    options: tuple[tuple[str, Any], ...]
    options = ("num_warps", warps), ("num_stages", stages), ("enable_fp_fusion", fuses)
    options += (("launch_pdl", True),) * early_start
    function = getattr(body, f"scalemul_{kernel or name.rpartition('.')[2]}")
    return Variant(function, target, (*arguments, early_start), options)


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
