"""The hard cases: shapes, views and values on which kernels go wrong.

A compiler makes a variant for each token tile, alignment and raggedness, so cases differ in those
only where that is their point.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import DENSE_ELEMENTS

View = Literal["whole", "slice", "odd", "step", "transposed", "expanded"]
Values = Literal["random", "every code", "extreme scales", "zeros", "not finite"]

OTHER_TOKEN_COUNTS = (8, 1, 256)
ROUND_SIZE, LARGE_SIZE = 256, 4096


@dataclass(frozen=True)
class Case:
    """One product to check. `free` holds the sizes that can change without losing its point."""

    name: str
    m: int
    n: int
    k: int
    free: str = "mnk"
    values: Values = "random"
    views: tuple[View, View, View] = ("whole", "whole", "whole")  # of a, b and the output
    shard_start: tuple[int, int] = (0, 0)  # where `b` starts in a larger weight
    bias_dtype: torch.dtype | None = None
    bias_view: View = "whole"
    out_dtype: torch.dtype | None = None  # None is the dtype of `a`


# What a block's shape can break.
_CORE = (
    Case("partial blocks", 13, 192, 576, free="m"),
    Case("1x1x1", 1, 1, 1, free=""),
    Case("3x5x2", 3, 5, 2, free=""),
    Case("K of 128", 1, 272, 128, free="mn"),
    Case("K of 640", 8, 144, 640, free="mn"),
    Case("K of 4160", 13, 48, 4160, free="mn"),
    Case("K tail of 16", 70, 272, 336, free="mn"),
    Case("odd K tail", 13, 77, 203, free="mn"),
    Case("aligned shard", 13, 192, 336, shard_start=(80, 48)),
    Case("odd shard", 13, 203, 203, shard_start=(101, 59)),
    Case("every code", 13, 256, 256, values="every code"),
)
_FURTHER = (
    Case("one token", 1, 400, 768, free="nk"),
    Case("16 tokens", 16, 400, 768, free="nk"),
    Case("17 tokens", 17, 400, 768, free="nk"),
    Case("300 tokens", 300, 400, 592, free="nk"),
    Case("whole tiles", 256, 512, 512, free="m"),
    Case("odd N", 70, 77, 592, free="mk"),
    Case("shard of rows", 70, 192, 592, shard_start=(192, 0)),
    Case("shard of columns", 70, 192, 592, shard_start=(0, 208)),
    Case("slices", 70, 192, 592, views=("slice", "slice", "slice")),
    Case("odd offsets", 13, 192, 592, views=("odd", "odd", "odd")),
    Case("odd output", 13, 192, 592, views=("whole", "whole", "odd")),
    Case("steps", 13, 192, 592, views=("step", "step", "step")),
    Case("transposed b", 70, 192, 592, views=("whole", "transposed", "whole")),
    Case("transposes", 13, 192, 592, views=("transposed", "transposed", "transposed")),
    Case("expanded row", 13, 192, 592, views=("expanded", "whole", "whole")),
    Case("zeros", 70, 272, 592, values="zeros"),
    Case("NaN and Inf rows", 70, 192, 592, values="not finite"),
)
_WAVES = Case("more tiles than processors", 2064, 2320, 144, free="nk")


def cases_for(signature: FormatSignature, is_thorough: bool, on_gpu: bool) -> list[Case]:
    cases = list(_CORE)
    if is_thorough:
        cases += [*_FURTHER, *_cases_by_dtype(signature["a"].dtype), *[_WAVES] * on_gpu]
    return [case for case in cases if signature["b"].scale or not _needs_scales(case)]


def _cases_by_dtype(own: torch.dtype) -> Iterator[Case]:
    yield Case("bias", 70, 192, 592, bias_dtype=own)
    yield Case("bias after a long K", 40, 144, 4160, bias_dtype=own)
    yield Case("bias with a step", 70, 192, 592, bias_dtype=own, bias_view="step")
    for name, dtype in DENSE_ELEMENTS.items():
        if dtype != own:
            yield Case(f"{name} bias", 13, 192, 592, bias_dtype=dtype)
            yield Case(f"{name} output", 13, 192, 592, out_dtype=dtype)
    roomy = torch.float32 if own == torch.float16 else own
    yield Case("extreme scales", 13, 528, 592, values="extreme scales", out_dtype=roomy)


def _needs_scales(case: Case) -> bool:
    return case.values in ("every code", "extreme scales") or any(case.shard_start)


def resized(case: Case) -> Iterator[Case]:
    """The case itself, then the same at sizes that a choosier kernel may take."""
    others = {
        "m": OTHER_TOKEN_COUNTS,
        "n": [ceil_div(case.n, ROUND_SIZE) * ROUND_SIZE],
        "k": [ceil_div(case.k, ROUND_SIZE) * ROUND_SIZE],
    }
    choices = (
        dict.fromkeys([getattr(case, name), *([*sizes, LARGE_SIZE] if name in case.free else ())])
        for name, sizes in others.items()
    )
    for m, n, k in sorted(itertools.product(*choices), key=lambda sizes: sizes.count(LARGE_SIZE)):
        yield replace(case, m=m, n=n, k=k)
