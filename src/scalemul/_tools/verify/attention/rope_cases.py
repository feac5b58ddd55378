"""The hard cases of `rope`."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._tools.verify.attention.caches import CachedCase
from scalemul._tools.verify.cases import Case, Depth


@dataclass(frozen=True, kw_only=True)
class RopeCase(CachedCase):
    """m tokens of n heads of size k. `views` are of q, of k and v, and of the caches.

    `bias_view` is that of the positions, the slots and cos_sin.
    """

    width: int | None = None  # None is the whole head
    style: str = "neox"
    inplace: bool = False
    index_dtype: torch.dtype = torch.int32
    table_dtype: torch.dtype = torch.float32
    has_wild_indices: bool = False


_WRITING = RopeCase("cache write", 37, 6, 128, page_size=16)
_PARTIAL: dict[str, Any] = {"width": 48, "index_dtype": torch.int64, "table_dtype": torch.bfloat16}


def rope_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    """Each is with a cache and, if that is dense, also without one."""
    cases = [
        _WRITING,
        replace(_WRITING, name="wild positions and slots", has_wild_indices=True),
        replace(_WRITING, name="zeros, NaN and Inf", values="not finite"),
    ]
    if depth >= Depth.CORE:
        further = replace(_WRITING, has_one_scale=False, has_wild_indices=True, **_PARTIAL)
        cases += [
            replace(further, name="interleaved part, in place", style="interleaved", inplace=True),
            replace(further, name="part of the head"),
        ]
    if depth >= Depth.THOROUGH:
        odd: dict[str, Any] = {"kv_heads": 3, "n": 21, "k": 80, "width": 20, "fixed": ("k",)}
        cases += [
            replace(_WRITING, name="in place", inplace=True, views=("slice", "slice", "slice")),
            replace(_WRITING, name="one token", m=1),
            replace(_WRITING, name="heads of 80, pages of 5", page_size=5, **odd),
            replace(_WRITING, name="heads of 256", k=256, style="interleaved", fixed=("k",)),
            replace(_WRITING, name="heads before slots", is_head_major=True),
            replace(_WRITING, name="odd layouts", views=("odd", "step", "odd"), bias_view="step"),
        ]
        cases += [replace(_WRITING, name="a cache above 2^31 elements", is_huge=True)] * on_gpu
    if signature["kv"].scale is None:
        cases += [
            replace(each, name=f"no cache, {each.name}".removesuffix(", cache write"), page_size=0)
            for each in cases
            if not (each.is_huge or each.is_head_major)
        ]
    return list(cases)
