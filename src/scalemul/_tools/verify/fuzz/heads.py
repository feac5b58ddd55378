"""Random problems of the attention ops and of `rope`."""

from typing import Literal

import torch

from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import DENSE_FORMATS
from scalemul._tools.verify.attention.cases import AttentionCase
from scalemul._tools.verify.attention.merge import MergeCase, Sums
from scalemul._tools.verify.attention.rope_cases import RopeCase
from scalemul._tools.verify.fuzz.dice import Dice
from scalemul._tools.verify.fuzz.products import HALVES, Drawn

Mode = Literal["prefill", "decode", "extend"]

_SUMS: tuple[Sums, ...] = ("close", "large", "far apart", "empty")


def attention(mode: Mode, cache: str | None, dice: Dice) -> Drawn:
    """With no `cache` format, the keys have the queries' own."""
    family, own = dice.family, dice.own
    half, dim = family.pick(HALVES), dice.in_turn((64, 128, 128, 256))
    group, page_size = family.pick((1, 2, 4, 5, 8, 12)), family.pick((1, 5, 16, 16, 64, 256))
    logit_cap, kv_heads = (
        family.pick((None, None, 3.0, 30.0)),
        own.between(1, 3 if group < 8 else 2),
    )
    sequences = own.size(1, 40 if mode == "decode" else 6)
    longest = {"decode": 3000, "extend": 1000, "prefill": 700}[mode] * 128 // max(dim, 128)
    keys = [own.size(1, longest // max(1, sequences // 2)) for _ in range(sequences)]
    keys[1:] = [length * own.chance(0.85) for length in keys[1:]]
    queries = None
    if mode == "extend" or (mode == "prefill" and own.chance(0.4)):
        queries = tuple(own.size(1, 150) * (not at or own.chance(0.85)) for at in range(sequences))
    tokens = sequences if mode == "decode" else sum(queries or keys) + own.pick((0, 0, 3))
    return format_signature(q=half, kv=cache or half), AttentionCase(
        mode,
        tokens,
        group * kv_heads,
        dim,
        kv_heads=kv_heads,
        keys=tuple(keys),
        queries=queries,
        page_size=0 if mode == "prefill" else page_size,
        has_one_scale=own.chance(0.5),
        is_head_major=mode != "prefill" and own.chance(0.25),
        views=(own.aligned_view(), own.aligned_view(), own.aligned_view()),
        causal=own.chance(0.75),
        softmax_scale=own.pick((None, own.between(1, 8) / 64)),
        window=own.pick((None, None, own.size(1, 400))),
        logit_cap=logit_cap,
        return_lse=own.chance(0.6),
        bias_dtype=own.pick((None, None, None, *DENSE_FORMATS)),
    )


def merge(dice: Dice) -> Drawn:
    family, own = dice.family, dice.own
    return format_signature(a=family.pick((*HALVES, "fp32"))), MergeCase(
        "merge",
        own.size(1, 200),
        own.size(2, 12),
        family.pick((64, 128, 256, family.size(2, 700))),
        sums=own.pick((*_SUMS, "NaN")),
        views=(family.aligned_view(), family.pick(("whole", "step")), own.any_view()),
    )


def rope(cache: str | None, dice: Dice) -> Drawn:
    family, own = dice.family, dice.own
    half, dim = family.pick(HALVES), family.pick((64, 80, 128, 256))
    kv_heads, page_size = family.between(1, 4), own.pick((2, 5, 16, 64))
    tokens = own.size(1, 300)
    is_hard = tokens >= 12  # which leaves room for every kind of bad value
    return format_signature(q=half, kv=cache or half), RopeCase(
        "rope",
        tokens,
        kv_heads * family.between(1, 7),
        dim,
        kv_heads=kv_heads,
        page_size=page_size if cache or own.chance(0.5) else 0,
        has_one_scale=own.chance(0.5),
        is_head_major=own.chance(0.25),
        width=family.pick((None, 2 * family.size(8, dim // 2))),
        style=family.pick(("neox", "interleaved")),
        inplace=family.chance(0.5),
        index_dtype=family.pick((torch.int32, torch.int64)),
        table_dtype=family.pick((torch.float32, torch.bfloat16)),
        has_wild_indices=own.chance(0.3) and is_hard,
        values="not finite" if own.chance(0.2) and is_hard else "random",
        views=(own.aligned_view(), own.aligned_view(), own.aligned_view()),
    )
