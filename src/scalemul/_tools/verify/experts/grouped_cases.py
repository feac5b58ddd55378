"""The hard cases of the grouped products. Those that share a shape share a compile."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import is_microscaled
from scalemul._tools.verify.cases import Case, Depth, View, applies, roomy_dtype, usual_dtype

INT32 = torch.iinfo(torch.int32)


@dataclass(frozen=True, kw_only=True)
class GroupedCase(Case):
    OTHER_TOKEN_COUNTS = (32, *Case.OTHER_TOKEN_COUNTS)  # 8 for each of 4 groups

    ends: tuple[int, ...]  # the offsets, where the ragged side is `length` long
    length: int
    cuts_k: bool = False

    @property
    def offsets(self) -> list[int]:
        """At another size the groups keep their shares."""
        size = self.k if self.cuts_k else self.m
        scaled = (ceil_div(end * size, self.length) for end in self.ends)
        return [min(max(end, INT32.min), INT32.max) for end in scaled]

    @property
    def spans(self) -> list[range]:
        """What each group holds, once the offsets are made to rise and to fit."""
        size = self.k if self.cuts_k else self.m
        ends = [min(end, size) for end in itertools.accumulate(self.offsets, max, initial=0)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))


def _ends(*sizes: int) -> tuple[int, ...]:
    return tuple(itertools.accumulate(sizes))


_EVERY_VIEW: dict[str, View] = {"slices": "slice", "odd offsets": "odd", "steps": "step"}
# Most of them short or empty, and more than a warp has lanes.
_MANY = _ends(*(0, 1, 17, 0, 0, 8, 16, 3, 9, 2) * 4)

_ROWS = GroupedCase("groups of 5, 0, 130, 0", 270, 272, 352, ends=_ends(5, 0, 130, 0), length=270)
_FULL = replace(_ROWS, name="no row left over", ends=_ends(64, 1, 77, 128))
_SMALL = replace(_ROWS, m=40, n=144, ends=_ends(3, 0, 20, 9), length=40)

_COLUMNS = GroupedCase(
    "groups of 5, 0, 130, 0",
    144,
    272,
    400,
    views=("transposed", "transposed", "whole"),  # as a weight gradient has them
    ends=_ends(5, 0, 130, 0),
    length=400,
    cuts_k=True,
)


def row_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    cases = [_ROWS, _FULL, *_routings(_ROWS, on_gpu), *_hard_values(signature)]
    own = usual_dtype(signature)
    if depth >= Depth.CORE:
        cases += [
            replace(_ROWS, name="bias", bias_dtype=own),
            replace(_ROWS, name="one row", m=1, free="nk", ends=(0, 0, 1, 1), length=1),
            replace(_ROWS, name="40 groups", n=48, ends=_MANY),
            replace(_ROWS, name="transposed scales", scale_view="transposed"),
        ]
    if depth >= Depth.THOROUGH:
        cases += [
            *_views(replace(_SMALL, bias_dtype=own)),
            replace(_SMALL, name="transposed stack", views=("whole", "transposed", "whole")),
            replace(_SMALL, name="odd sizes", n=77, k=203, free="m"),
            replace(_SMALL, name="shard of a stack", b_start=(80, 48), scaled="b"),
            replace(_SMALL, name="K of 4160", n=48, k=4160, free="mn"),
            replace(_SMALL, name="one group", ends=(33,)),
            replace(_SMALL, name="fp32 output", out_dtype=torch.float32, bias_dtype=torch.float32),
        ]
        if on_gpu:
            waves = replace(_FULL, m=2064, n=2320, k=160, free="nk")
            cases.append(replace(waves, name="more tiles than processors"))
    return [case for case in cases if applies(case, signature)]


def column_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    full = replace(_COLUMNS, name="no column left over", ends=_ends(128, 1, 77, 194))
    cases = [_COLUMNS, full, *_routings(_COLUMNS, on_gpu)]
    cases.append(replace(full, name="NaN and Inf", values="not finite"))
    whole: tuple[View, View, View] = ("whole", "whole", "whole")
    if depth >= Depth.CORE:
        cases.append(replace(_COLUMNS, name="contiguous along K", views=whole))
    if depth >= Depth.THOROUGH:
        small = replace(_COLUMNS, m=40, n=48)
        cases += [
            *_views(small),
            replace(small, name="40 groups", ends=_MANY),
            replace(small, name="odd sizes", m=13, n=77, k=203, free=""),
            replace(small, name="shards", a_start=(120, 48), b_start=(80, 48), scaled="ab"),
            replace(small, name="fp32 output", out_dtype=torch.float32),
        ]
    return [case for case in cases if applies(case, signature)]


def _routings(case: GroupedCase, on_gpu: bool) -> Iterator[GroupedCase]:
    yield replace(case, name="all in one group", ends=_ends(0, 0, case.length, 0))
    yield replace(case, name="every group empty", ends=_ends(0, 0, 0, 0))
    if on_gpu:  # on a CPU they raise
        yield replace(case, name="falling offsets", ends=(-7, 140, 30, 150))
        yield replace(case, name="wild offsets", ends=(INT32.min, 21, INT32.max, case.length + 1))


def _hard_values(signature: FormatSignature) -> Iterator[GroupedCase]:
    """A kernel may treat these on a path of its own, which must find the right expert too."""
    yield replace(_FULL, name="NaN and Inf", values="not finite")
    if is_microscaled(signature["b"]):
        roomy = replace(_FULL, out_dtype=roomy_dtype(usual_dtype(signature)))
        yield replace(roomy, name="small scale bytes", values="small scale bytes of b")
        yield replace(roomy, name="large scale bytes", values="large scale bytes of b")
        yield replace(_FULL, name="NaN scale bytes", values="NaN scale bytes")


def _views(case: GroupedCase) -> Iterator[GroupedCase]:
    for name, view in _EVERY_VIEW.items():
        yield replace(case, name=name, views=(view, view, view), bias_view=view)
