"""The hard cases: shapes, views and values on which kernels go wrong.

A compiler makes a variant for each token tile, alignment and raggedness, so cases differ in those
only where that is their point.
"""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import DENSE_ELEMENTS, TensorFormat, is_microscaled
from scalemul._qtensor import PREPARED, STANDARD, SWIZZLED
from scalemul._qtensor.repacked import fits_tiles


class Gaps(NamedTuple):
    """A slice of a wider matrix, in elements."""

    before: int
    between_rows: int


View = Literal["whole", "slice", "odd", "step", "transposed", "expanded"] | Gaps
Values = Literal[
    "random",
    "positive",
    "every code of a",
    "every code of b",
    "extreme scales",
    "zeros",
    "not finite",
    "small scale bytes of a",
    "large scale bytes of a",
    "small scale bytes of b",
    "large scale bytes of b",
    "e8m0 bytes 0 and 254",
    "subnormal scales",
    "NaN scale bytes",
    "FP16 overflow on the way",
]


class Depth(enum.IntEnum):
    """How many of the cases a signature gets."""

    BRIEF = enum.auto()
    VALUES = enum.auto()  # and those that cost few further compiles
    CORE = enum.auto()
    THOROUGH = enum.auto()


@dataclass(frozen=True)
class Case:
    """One product to check. `free` holds the sizes that can change without losing its point."""

    OTHER_TOKEN_COUNTS: ClassVar[tuple[int, ...]] = (8, 1, 256)  # for a kernel that declines m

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
    packing: str = STANDARD  # of the operands that `packed_roles` gives
    scaled: str = ""  # the operands that must have scales, if the case is to apply
    bias_dtype: torch.dtype | None = None
    bias_view: View = "whole"
    out_dtype: torch.dtype | None = None  # None is the signature's usual one
    act: TensorFormat | None = None
    is_matmul: bool = False  # the call is `matmul`, and not `linear`
    seed: int = 0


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
_ZEROS = replace(_BLOCKS, name="zero blocks", values="zeros")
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
# A layer's two backward products. The second sums over the tokens, which nobody pads.
_GRADIENTS = (
    Case("input gradient", 70, 192, 592, views=("whole", "transposed", "whole")),
    Case("weight gradient", 192, 272, 145, views=("transposed", "transposed", "whole")),
)
_EVERY_SCALE: dict[str, tuple[Values, Values]] = {
    "a": ("small scale bytes of a", "large scale bytes of a"),
    "b": ("small scale bytes of b", "large scale bytes of b"),
}
_LONG = Case("long", 13, 48, 4096, free="mn")
_PACKABLE_VIEWS: dict[str, tuple[View, ...]] = {
    SWIZZLED: ("whole", "transposed"),
    PREPARED: ("whole",),
}


def packed(cases: Iterable[Case], packing: str) -> list[Case]:
    """Those that can be had in that layout."""
    possible = (case for case in cases if _can_be_packed(case, packing))
    return [replace(case, name=f"{packing}, {case.name}", packing=packing) for case in possible]


def product_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    cases = [*_BRIEF, *_microscaled_cases(signature, depth)]
    if depth >= Depth.VALUES:
        cases.append(_ZEROS)
    if depth >= Depth.CORE:
        cases += _CORE
    if depth >= Depth.THOROUGH:
        cases += [*_FURTHER, *_cases_by_dtype(usual_dtype(signature)), *[_WAVES] * on_gpu]
    return [case for case in cases if applies(case, signature)]


def packed_roles(packing: str, signature: FormatSignature) -> list[str]:
    """The operands that a case gives that layout: all that can have it."""
    if packing == SWIZZLED:
        return [role for role, format in signature.roles if is_microscaled(format)]
    weights = (format for role, format in signature.roles if role == "b" and format.scale)
    return ["b" for weight in weights if packing == PREPARED and fits_tiles(weight, 256, 256)]


def packing_of(role: str, case: Case, signature: FormatSignature) -> str:
    return case.packing if role in packed_roles(case.packing, signature) else STANDARD


def _can_be_packed(case: Case, packing: str) -> bool:
    is_whole = case.a_start == case.b_start == (0, 0) and not case.is_tiled
    has_own_strides = case.scale_view is not None or any(
        view not in _PACKABLE_VIEWS[packing] for view in case.views[:2]
    )
    return is_whole and not has_own_strides


def _microscaled_cases(signature: FormatSignature, depth: Depth) -> Iterator[Case]:
    roles = [role for role, format in signature.roles if is_microscaled(format)]
    kinds = {format.scale.element if format.scale else "dense" for _, format in signature.roles}
    roomy = replace(_BLOCKS, out_dtype=roomy_dtype(usual_dtype(signature)))
    cases = [(roomy, values) for role in roles for values in _EVERY_SCALE[role]]
    if roles and depth >= Depth.VALUES:
        cases.append((_BLOCKS, "NaN scale bytes"))
        if "e4m3" in kinds:
            cases.append((_BLOCKS, "subnormal scales"))
        if kinds <= {"e8m0", "dense"}:  # nothing else can undo such scales
            cases.append((roomy, "e8m0 bytes 0 and 254"))
        if "dense" in kinds or kinds == {"e4m3"}:
            cases.append((_LONG, "FP16 overflow on the way"))
        if "e4m3" in kinds:
            bias_dtype = usual_dtype(signature)
            yield replace(_LONG, name="bias beside a global scale", bias_dtype=bias_dtype)
        if "dense" not in kinds or depth >= Depth.CORE:
            yield from _GRADIENTS
        if depth == Depth.VALUES:  # deeper ones have shards of their own
            a, b = ((21, 10) if signature[role].scale else (0, 0) for role in "ab")
            yield Case("shard inside a block", 13, 192, 336, a_start=a, b_start=b)
    if roles and depth >= Depth.CORE:
        yield Case("K tail of 32", 70, 272, 352, free="mn")
    yield from (replace(case, name=values, values=values) for case, values in cases)


def roomy_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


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
    yield Case("extreme scales", 13, 528, 592, values="extreme scales", out_dtype=roomy_dtype(own))


def applies(case: Case, signature: FormatSignature) -> bool:
    scaled = {role for role, format in signature.roles if format.scale}
    if case.is_tiled and is_microscaled(signature["b"]):
        return False
    is_about_scales = case.values == "extreme scales" or case.scale_view is not None
    return bool(scaled) if is_about_scales else scaled >= set(case.scaled)
