"""Holds cuBLAS to FP32 sums, which PyTorch's defaults do not."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_REDUCTIONS = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")


@contextlib.contextmanager
def sums_in_fp32() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    saved: dict[str, Any] = {
        name: (getattr(settings, name), getattr(settings, f"{name}_split_k"))
        for name in _REDUCTIONS
    }
    saved["allow_fp16_accumulation"] = settings.allow_fp16_accumulation
    if settings.fp32_precision == "tf32":  # reading allow_tf32 raises once this has been set
        saved["allow_tf32"] = True
    try:
        for name in saved:
            setattr(settings, name, False)
        yield
    finally:
        for name, value in saved.items():
            setattr(settings, name, value)
