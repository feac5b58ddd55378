"""`rope` and `merge_attention`, which only move bytes, and the copy that they are held against."""

from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._ops.merge import merge_attention
from scalemul._ops.rope import rope
from scalemul._tools.bench.accuracy import sampled_rows
from scalemul._tools.bench.attention.attending import as_cache, stored
from scalemul._tools.bench.attention.cases import (
    BF16,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    Sizing,
    copy_count,
)
from scalemul._tools.bench.attention.way import Way, check_tokens, normal, seeded

FP8_TOLERANCE = 4e-2  # rounding to e4m3 costs 2.7e-2
PEAK = 8.0  # above every rotated value, for a cache whose one scale is given


def rope_way(case: Sizing, format: str, device: torch.device) -> Way:
    generator, tokens, dim = seeded(device), case.tokens, case.dim
    positions, pages = torch.arange(tokens, device=device), ceil_div(tokens, PAGE_SIZE)
    page = torch.randperm(pages, generator=generator, device=device)[positions // PAGE_SIZE]
    slots = page * PAGE_SIZE + positions % PAGE_SIZE
    angles = positions[:, None] * 1e4 ** -(torch.arange(0, dim, 2, device=device) / dim)

    def operands() -> dict[str, Any]:
        heads = {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}
        blank = torch.full(
            (pages, PAGE_SIZE, KV_HEADS, dim), PEAK, dtype=torch.bfloat16, device=device
        )
        return (
            {name: normal(generator, tokens, count, dim) for name, count in heads.items()}
            | {name: as_cache(blank.clone(), format) for name in ("k_cache", "v_cache")}
            | {"cos_sin": torch.cat((angles.cos(), angles.sin()), 1)}
        )

    copies = [operands() for _ in range(_copies(case, format, device))]
    last, rows = copies[-1], sampled_rows(tokens, device)

    def turned(t: Tensor) -> Tensor:
        (x, y), (cos, sin) = (
            each[rows].double().chunk(2, -1) for each in (t, last["cos_sin"][:, None])
        )
        return torch.cat((x * cos - y * sin, y * cos + x * sin), -1)

    def check(results: tuple[Tensor, Tensor], tolerance: float) -> float:
        q, k = turned(last["q"]), turned(last["k"])
        for cache, exact in ((last["k_cache"], k), (last["v_cache"], last["v"][rows].double())):
            found = stored(cache, page, positions % PAGE_SIZE)
            cache.data.view(torch.uint8).zero_()  # or the next call could pass without writing
            check_tokens(found, rows, exact, tolerance if format == BF16 else FP8_TOLERANCE)
        pairs = zip(results, (q, k), strict=True)
        return max(check_tokens(found, rows, exact, tolerance) for found, exact in pairs)

    return Way(
        lambda given, **options: rope(positions, slots=slots, **given, **options), copies, check
    )


def merge_way(case: Sizing, format: str, device: torch.device) -> Way:
    generator, shape = seeded(device), (case.tokens, HEADS)
    copies = [
        [
            t
            for _ in "ab"
            for t in (normal(generator, *shape, case.dim), normal(generator, *shape).float())
        ]
        for _ in range(_copies(case, format, device))
    ]
    rows = sampled_rows(case.tokens, device)

    def check(results: tuple[Tensor, Tensor], tolerance: float) -> float:
        out_a, lse_a, out_b, lse_b = (t[rows].double() for t in copies[-1])
        lse = torch.logaddexp(lse_a, lse_b)
        out = out_a * (lse_a - lse).exp()[..., None] + out_b * (lse_b - lse).exp()[..., None]
        pairs = zip(results, (out, lse), strict=True)
        return max(check_tokens(found, rows, exact, tolerance) for found, exact in pairs)

    return Way(lambda operands, **options: merge_attention(*operands, **options), copies, check)


def copy_way(case: Sizing, format: str, device: torch.device) -> Way:
    """It reads half of the bytes that the op moves, and writes as many."""
    size = case.moved_bytes(format) // 2
    copies = [
        torch.ones(size, dtype=torch.uint8, device=device)
        for _ in range(_copies(case, format, device))
    ]
    return Way(torch.empty_like(copies[0]).copy_, copies, lambda results, tolerance: 0.0)


def _copies(case: Sizing, format: str, device: torch.device) -> int:
    return copy_count(case.moved_bytes(format) // 2, device)
