"""The hard cases of `attention` and `paged_attention`.

Each head size, group, page size and set of options may cost a compile, so a case changes several.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._tools.verify.attention.caches import CachedCase
from scalemul._tools.verify.cases import Case, Depth

Twist = Literal[
    "large scores",
    "small keys, large values",
    "large keys, small values",
    "NaN",  # in the q, the k and the v of three sequences
    "bad pages",
    "falling cu_seqlens",
    "cu_seqlens past the tokens",
]


@dataclass(frozen=True, kw_only=True)
class AttentionCase(CachedCase):
    """m tokens of n heads of size k. `views` are of q, k and v.

    `bias_dtype` is the sinks', and `bias_view` the page table's.
    """

    keys: tuple[int, ...]  # of each sequence
    # None is one for each key or, with pages, decode. Tokens that are left over are padding.
    queries: tuple[int, ...] | None = None
    twist: Twist | None = None
    causal: bool = True
    softmax_scale: float | None = None
    window: int | None = None
    logit_cap: float | None = None
    return_lse: bool = True

    @property
    def query_counts(self) -> tuple[int, ...]:
        return self.queries or ((1,) * len(self.keys) if self.page_size else self.keys)

    def others(self) -> dict[str, tuple[Any, ...]]:
        return super().others() | {"return_lse": (False,)}


def _like(case: AttentionCase, name: str, padding: int = 0, **changes: Any) -> AttentionCase:
    """With as many tokens as its sequences have."""
    changed = replace(case, name=name, **changes)
    return replace(changed, m=sum(changed.query_counts) + padding)


def _twisted(case: AttentionCase, *twists: Twist) -> Iterable[AttentionCase]:
    return (replace(case, name=f"{case.name}, {twist}", twist=twist) for twist in twists)


BROKEN_ENDS: tuple[Twist, ...] = ("falling cu_seqlens", "cu_seqlens past the tokens")
_OPTIONS: dict[str, Any] = {"window": 70, "logit_cap": 3.0, "bias_dtype": torch.float32}
_SMALL_HEADS: dict[str, Any] = {"n": 21, "kv_heads": 3, "k": 64, "fixed": ("k",)}
_LARGE_HEADS: dict[str, Any] = {"n": 2, "k": 256, "fixed": ("k",)}

_RAGGED = AttentionCase("ragged", 439, 8, 128, keys=(5, 0, 130, 0, 1, 300))  # and 3 of padding
_CROSS = _like(
    _RAGGED, "keys of their own", 3, queries=(5, 4, 130, 0, 1, 70), keys=(9, 0, 70, 9, 257, 300)
)

_DECODE = AttentionCase("decode", 8, 8, 128, keys=(1, 0, 16, 17, 300, -3, 700, 129), page_size=16)
_EXTEND = _like(
    _DECODE, "extend", 3, queries=(5, 0, 70, 1, 3, 2, 4), keys=(5, 40, 300, 17, 2, 0, 700)
)


def packed_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    cases = [
        _RAGGED,
        *_twisted(_RAGGED, "large scores", "NaN", *BROKEN_ENDS * on_gpu),
        replace(_RAGGED, name="every sequence empty", keys=(0,) * len(_RAGGED.keys)),
    ]
    if depth >= Depth.CORE:
        cases += [
            _CROSS,
            replace(_CROSS, name="not causal", causal=False),
            replace(_CROSS, name="window, cap and sinks", **_OPTIONS),
        ]
    if depth >= Depth.THOROUGH:
        cases += [
            *_further(_RAGGED),
            *_twisted(_CROSS, "NaN"),
            replace(_CROSS, name="window on both sides", causal=False, window=40),
            _like(_RAGGED, "one token", keys=(1,)),
            _like(_RAGGED, "whole tiles", keys=(256, 128)),
        ]
        cases += [_like(_RAGGED, "more tiles than processors", keys=(530, *range(40)))] * on_gpu
    return list(cases)


def paged_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    is_scaled = signature["kv"].scale is not None
    cases = [_DECODE, *_twisted(_DECODE, "large scores", "NaN", "bad pages"), _EXTEND]
    if depth >= Depth.CORE:
        extremes: tuple[Twist, ...] = ("small keys, large values", "large keys, small values")
        cases += [
            *_twisted(_DECODE, *extremes * is_scaled),
            *_twisted(_EXTEND, "NaN", "bad pages", *extremes * is_scaled, *BROKEN_ENDS * on_gpu),
            _like(_DECODE, "one long sequence", keys=(4099,), has_one_scale=False),
            replace(_DECODE, name="window, cap and sinks", **_OPTIONS),
            replace(_EXTEND, name="extend, window, cap and sinks", **_OPTIONS),
        ]
    if depth >= Depth.THOROUGH:
        paging: dict[str, Any] = {"fixed": ("page_size",), "has_one_scale": False}
        cases += [
            *_further(_DECODE),
            replace(_DECODE, name="pages of 1", page_size=1, **paging),
            replace(_DECODE, name="pages of 5", page_size=5, **paging),
            replace(_DECODE, name="pages of 256", page_size=256, **paging),
            replace(_DECODE, name="40 heads on one", n=40, kv_heads=1),
            replace(_DECODE, name="heads before slots", is_head_major=True),
            replace(_EXTEND, name="extend, not causal", causal=False, window=40),
            replace(_EXTEND, name="extend, heads of 64 in sevens", page_size=5, **_SMALL_HEADS),
            replace(_EXTEND, name="extend, heads of 256", **_LARGE_HEADS),
        ]
        cases += [
            _like(_DECODE, "more sequences than processors", keys=tuple(range(75)) * 2),
            replace(_DECODE, name="a cache above 2^31 elements", is_huge=True),
            replace(_EXTEND, name="extend, a cache above 2^31 elements", is_huge=True),
        ] * on_gpu
    return list(cases)


def _further(case: AttentionCase) -> list[AttentionCase]:
    steps: dict[str, Any] = {"bias_dtype": torch.bfloat16, "bias_view": "step"}
    return [
        replace(case, name="heads of 64 in sevens", **_SMALL_HEADS),
        replace(case, name="heads of 256", **_LARGE_HEADS),
        replace(case, name="no lse", return_lse=False),
        replace(case, name="window of 1", window=1),
        replace(case, name="negative softmax_scale", softmax_scale=-0.125),
        replace(case, name="softmax_scale of 0", softmax_scale=0.0),
        replace(case, name="slices", views=("slice", "slice", "whole")),
        replace(case, name="odd offsets and steps", views=("odd", "step", "transposed"), **steps),
    ]
