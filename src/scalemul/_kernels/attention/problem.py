"""The problems of `attention` and `paged_attention`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from scalemul._formats.signature import FormatSignature, format_signature
from scalemul._formats.tensor_format import FormatLike, TensorFormat
from scalemul._kernels.attention.heads import FP8_CACHES, Cache, Heads
from scalemul._selection.problem import OP_ROLES, Problem

PACKED, PAGED = "attention", "paged_attention"
OP_ROLES[PACKED] = OP_ROLES[PAGED] = ("q", "kv")

HEAD_SIZES = (64, 128, 256)
HALVES = ("bf16", "fp16")
MAX_POSITION = 2**30  # GPU kernels count rows and keys in 32 bits, and add two such counts


class Operands(NamedTuple):
    """What a launch takes, before the `out` and the `lse` that it fills."""

    q: Tensor
    k: Cache
    v: Cache
    cu_seqlens_q: Tensor | None  # None in decode
    key_counts: Tensor  # cu_seqlens_k or, with a page table, cache_seqlens
    page_table: Tensor | None
    sinks: Tensor | None


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    """m query tokens with heads of size k. No sequence has more than n keys.

    A launch takes `Operands`, whose vectors are contiguous, then `out` and `lse`. Those two are
    contiguous, and `lse` is None unless `returns_lse`. `bias_dtype` is the sinks'.
    """

    OPERANDS: ClassVar[tuple[str, ...]] = ("q", "keys", "values")

    a: Heads
    b: Heads
    values: Heads
    heads: int
    kv_heads: int
    sequences: int
    is_decode: bool = False  # token i is the one query of sequence i
    pages: int = 0
    page_size: int = 0  # 0 where the keys are packed
    table_strides: tuple[int, int] = (0, 0)
    causal: bool
    scale: float
    window: int | None
    logit_cap: float | None
    returns_lse: bool

    @property
    def q(self) -> Heads:
        return self.a

    @property
    def keys(self) -> Heads:
        return self.b

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def has_scales(self) -> bool:
        return self.signature["kv"].scale is not None

    @property
    def most_keys(self) -> int:
        """That one query sees."""
        if self.window is None:
            return self.n
        return min(self.n, self.window if self.causal else 2 * self.window - 1)

    @property
    def score_factors(self) -> tuple[float, float | None]:
        """Kernels have scores in units of log 2: q . k times the first or, with a cap, the second
        times the tanh of that."""
        if self.logit_cap is None:
            return self.scale / math.log(2), None
        return self.scale / self.logit_cap, self.logit_cap / math.log(2)

    def format_of(self, operand: str) -> TensorFormat:
        return self.signature["q" if operand == "q" else "kv"]

    def __str__(self) -> str:
        parts = [
            f"M={self.m} in {self.sequences} sequence{'s' * (self.sequences != 1)}",
            f"{self.heads} heads over {self.kv_heads} of size {self.k}",
        ]
        if self.page_size:
            parts.append(f"up to {self.n} keys in pages of {self.page_size}")
        if self.window is not None:
            parts.append(f"a window of {self.window}")
        return f"{self.op}({self.signature}), {', '.join(parts)}, on {self.target}"


def signatures_for(op: str, queries: Iterable[FormatLike] = HALVES) -> frozenset[FormatSignature]:
    """Keys and values have the queries' type or, in a paged cache, FP8."""
    caches = FP8_CACHES if op == PAGED else ()
    return frozenset(format_signature(q=q, kv=kv) for q in queries for kv in (q, *caches))


def why_too_long(problem: AttentionProblem) -> str | None:
    if max((problem.m + problem.sequences) * problem.heads, problem.n) > MAX_POSITION:
        return f"the query heads of all tokens, and the keys, must each be at most {MAX_POSITION}"
    return None


def new_results(q: Tensor, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if with_lse else None
    return q.new_empty(q.shape), lse
