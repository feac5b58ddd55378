"""What the attention suite times, checked before anything is compiled or allocated."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from scalemul._errors import ScalemulError
from scalemul._kernels.attention.heads import CACHE_FORMAT_NAMES
from scalemul._ops.queries import select_kernel
from scalemul._tools.bench import timing
from scalemul._tools.bench.settings import check_fits, timed_device

ATTENTION = "attention"
HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16
BF16 = "bf16"
CACHES = (BF16, *reversed(CACHE_FORMAT_NAMES))

# Each kind's op, and the sizes that name a case of it.
KINDS = {
    "decode": ("paged_attention", ("sequences", "length")),
    "ragged": ("paged_attention", ("sequences", "length")),
    "extend": ("paged_attention", ("sequences", "queries", "length")),
    "prefill": ("attention", ("sequences", "length")),
    "rope": ("rope", ("queries",)),
    "merge": ("merge_attention", ("queries",)),
}
STANDARD_CASES = (
    *("decode:32x8192", "decode:1x65536", "prefill:4x4096", "rope:8192"),
    *("decode:1x2048", "decode:256x512", "ragged:64x4096"),
    *("extend:4x512x8192", "extend:32x4x8192", "extend:1x16x32768"),
    *("prefill:1x16384", "prefill:32x512", "prefill:4x4096:64", "prefill:4x4096:256", "merge:8192"),
)
CPU_CASES = ("decode:1x32", "prefill:1x16", "rope:16")


@dataclass(frozen=True)
class Sizing:
    kind: str
    sequences: int = 1
    queries: int = 1  # of each sequence
    length: int = 0  # its keys, or their mean if the batch is ragged
    dim: int = HEAD_DIM

    def __str__(self) -> str:
        sizes = "x".join(str(getattr(self, name)) for name in KINDS[self.kind][1])
        return f"{self.kind}:{sizes}" + f":{self.dim}" * (self.dim != HEAD_DIM)

    @property
    def op(self) -> str:
        return KINDS[self.kind][0]

    @property
    def tokens(self) -> int:
        return self.sequences * self.queries

    @property
    def lengths(self) -> list[int]:
        """Ragged ones are spread exponentially, in no order."""
        if self.kind != "ragged":
            return [self.length] * self.sequences
        shares = torch.empty(self.sequences, dtype=torch.float64)
        shares = shares.exponential_(generator=torch.Generator().manual_seed(0)).cumsum(0)
        ends = (shares / shares[-1] * (self.sequences * (self.length - 1))).round().long()
        return [1 + end - start for start, end in itertools.pairwise([0, *ends.tolist()])]

    @property
    def flop(self) -> int:
        """Of the scores that the causal mask keeps, and their values."""
        pairs = self.queries * self.length - self.queries * (self.queries - 1) // 2
        return 4 * HEADS * self.dim * self.sequences * pairs if self.length else 0

    @property
    def head_bytes(self) -> int:
        return self.dim * torch.bfloat16.itemsize

    def cached_bytes(self, format: str) -> int:
        """Of one token's k and v."""
        head = self.head_bytes if format == BF16 else self.dim + 4 * (format == "fp8_row")
        return 2 * KV_HEADS * head

    def moved_bytes(self, format: str) -> int:
        """Each operand and result once. Indices are left out."""
        q = HEADS * self.head_bytes
        if self.kind == "merge":
            return 3 * self.tokens * (q + 4 * HEADS)
        if self.kind == "rope":  # k is read and returned, v is read, and so is a row of FP32 angles
            rest = 3 * KV_HEADS * self.head_bytes + 4 * self.dim
            return self.tokens * (2 * q + rest + self.cached_bytes(format))
        return 2 * self.tokens * q + self.sequences * self.length * self.cached_bytes(format)

    def formats(self, caches: Sequence[str]) -> Sequence[str]:
        return caches if self.op in ("paged_attention", "rope") else [BF16]

    def described(self, format: str) -> dict[str, Any]:
        """As `select_kernel` takes it."""
        sizes = {"m": self.tokens, "heads": HEADS, "head_dim": self.dim}
        if self.kind == "merge":
            return sizes | {"a": BF16}
        keys = {"sequences": self.sequences, "length": max(self.lengths)} if self.length else {}
        pages = {} if self.kind == "prefill" else {"page_size": PAGE_SIZE}
        return sizes | keys | pages | {"q": BF16, "kv": format, "kv_heads": KV_HEADS}


@dataclass(frozen=True)
class AttentionSettings:
    cases: list[Sizing]
    caches: Sequence[str]
    device: torch.device


def checked_attention_settings(
    cases: Sequence[str] = (), format: str | None = None, device: str | None = None
) -> AttentionSettings:
    if format not in (None, *CACHES):
        raise ScalemulError(f"format is {format!r}; expected a cache's: {', '.join(CACHES)}")
    where, caches = timed_device(device), CACHES if format is None else [format]
    names = cases or (STANDARD_CASES if where.type == "cuda" else CPU_CASES)
    sizings = list(dict.fromkeys(map(_parsed, names)))
    for case in sizings:
        moved = case.moved_bytes(BF16)
        # Our three caches and the rivals' layouts, some with a head of k and v for each of q's.
        check_fits(str(case), 8 * moved * copy_count(moved, where), where)
        select_kernel(case.op, target=where, **case.described(BF16))
    return AttentionSettings(sizings, caches, where)


def copy_count(read_bytes: int, device: torch.device) -> int:
    """Two do for operands that are larger than L2 several times over."""
    count = timing.copy_count(read_bytes, device)
    return min(count, 2) if read_bytes >= timing.COLD_BYTES else count


def _parsed(text: str) -> Sizing:
    found = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*)*)(?::([1-9]\d*))?", text.lower())
    if not found or found[1] not in KINDS or found[2].count("x") + 1 != len(KINDS[found[1]][1]):
        forms = ", ".join(
            f"{k}:{'x'.join(map(str.upper, names))}" for k, (_, names) in KINDS.items()
        )
        raise ScalemulError(f"case is {text!r}; expected one of {forms}, and perhaps :HEAD_SIZE")
    kind = found[1]
    sizes = dict(zip(KINDS[kind][1], map(int, found[2].split("x")), strict=True))
    if kind == "prefill":
        sizes["queries"] = sizes["length"]
    if kind == "extend" and not 1 < sizes["queries"] <= sizes["length"]:
        raise ScalemulError(f"case is {text!r}; expected from 2 to {sizes['length']} queries")
    return Sizing(kind, **sizes, dim=int(found[3] or HEAD_DIM))
