"""The hard cases: shapes, views and values on which kernels go wrong.

A compiler makes a variant for each token tile, alignment and raggedness, so cases differ in those
only where that is their point.
"""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import DENSE_ELEMENTS

View = Literal["whole", "slice", "odd", "step", "transposed", "expanded"]
Values = Literal[
    "random",
    "positive",
    "every code of a",
    "every code of b",
    "extreme scales",
    "zeros",
    "not finite",
]

OTHER_TOKEN_COUNTS = (8, 1, 256)
ROUND_SIZE, LARGE_SIZE = 256, 4096


class Depth(enum.IntEnum):
    """How many of the cases a signature gets."""

    BRIEF = enum.auto()
    CORE = enum.auto()
    THOROUGH = enum.auto()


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
    scale_view: View | None = None  # None is the view of their operand
    a_start: tuple[int, int] = (0, 0)  # where each starts in a larger operand
    b_start: tuple[int, int] = (0, 0)
    is_tiled: bool = False  # `b` is preshuffled
    scaled: str = ""  # the operands that must have scales, if the case is to apply
    bias_dtype: torch.dtype | None = None
    bias_view: View = "whole"
    out_dtype: torch.dtype | None = None  # None is the signature's usual one


_FP32 = torch.float32
_B_SLICE: tuple[View, View, View] = ("whole", "slice", "whole")

# One shape, and so one compile. Even blocks of 256 end inside it, on every axis.
_BLOCKS = Case("several blocks", 270, 272, 336)
_BRIEF = (
    _BLOCKS,
    replace(_BLOCKS, name="every code", values="every code of b", scaled="b"),
    replace(_BLOCKS, name="every code of a", values="every code of a", scaled="a"),
    replace(_BLOCKS, name="NaN and Inf scales", values="not finite", scaled="a"),
)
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
    Case("aligned shard", 13, 192, 336, b_start=(80, 48), scaled="b"),
    Case("odd shard", 13, 203, 203, b_start=(101, 59), scaled="b"),
    Case("shards in step", 13, 192, 336, a_start=(120, 48), b_start=(80, 48), scaled="ab"),
    Case("all positive", 70, 48, 16384, free="mn", values="positive", scaled="a"),
    replace(_BLOCKS, name="transposed scales", scale_view="transposed"),
    replace(_BLOCKS, name="zero blocks", values="zeros"),
    Case("preshuffled", 13, 272, 352, is_tiled=True, scaled="b"),
)
_FURTHER = (
    Case("one token", 1, 400, 768, free="nk"),
    Case("16 tokens", 16, 400, 768, free="nk"),
    Case("17 tokens", 17, 400, 768, free="nk"),
    Case("300 tokens", 300, 400, 592, free="nk"),
    Case("whole tiles", 256, 512, 512, free="m"),
    Case("odd N", 70, 77, 592, free="mk"),
    Case("shard of rows", 70, 192, 592, b_start=(192, 0), scaled="b"),
    Case("shard of columns", 70, 192, 592, b_start=(0, 208), scaled="b"),
    Case("slices", 70, 192, 592, views=("slice", "slice", "slice")),
    Case("odd offsets", 13, 192, 592, views=("odd", "odd", "odd")),
    Case("odd output", 13, 192, 592, views=("whole", "whole", "odd")),
    Case("steps", 13, 192, 592, views=("step", "step", "step")),
    Case("transposed b", 70, 192, 592, views=("whole", "transposed", "whole")),
    Case("transposes", 13, 192, 592, views=("transposed", "transposed", "transposed")),
    Case("expanded row", 13, 192, 592, views=("expanded", "whole", "whole")),
    Case("zeros", 13, 272, 592, values="zeros"),
    Case("NaN and Inf rows", 70, 192, 592, values="not finite"),
    Case("shard of tokens", 70, 192, 592, a_start=(101, 0), scaled="a"),
    Case("odd shard of a", 13, 203, 203, a_start=(123, 59), scaled="a"),
    Case("transposed a", 70, 192, 592, views=("transposed", "whole", "whole"), scaled="a"),
    Case("all positive in FP32", 13, 48, 16384, "mn", "positive", out_dtype=_FP32, scaled="a"),
    Case("preshuffled slice", 70, 272, 352, views=_B_SLICE, is_tiled=True, scaled="b"),
    Case("preshuffled shard", 13, 192, 352, b_start=(80, 48), is_tiled=True, scaled="b"),
)
_WAVES = Case("more tiles than processors", 2064, 2320, 144, free="nk")


def cases_for(
    signature: FormatSignature, depth: Depth, on_gpu: bool, reads_tiles: bool
) -> list[Case]:
    cases = list(_BRIEF)
    if depth >= Depth.CORE:
        cases += _CORE
    if depth >= Depth.THOROUGH:
        cases += [*_FURTHER, *_cases_by_dtype(usual_dtype(signature)), *[_WAVES] * on_gpu]
    scaled = {role for role, format in signature.roles if format.scale}
    return [case for case in cases if _applies(case, scaled) and (reads_tiles or not case.is_tiled)]


def usual_dtype(signature: FormatSignature) -> torch.dtype:
    """Of the result: a dense operand's, or else BF16."""
    return next((each.dtype for _, each in signature.roles if not each.scale), torch.bfloat16)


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


def _applies(case: Case, scaled: set[str]) -> bool:
    is_about_scales = case.values == "extreme scales" or case.scale_view is not None
    return bool(scaled) if is_about_scales else scaled >= set(case.scaled)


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
