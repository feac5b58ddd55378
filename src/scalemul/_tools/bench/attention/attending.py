"""Our calls of `attention` and `paged_attention`, and the float64 result for any contender."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.attention.heads import Cache
from scalemul._ops.attention import attention, paged_attention
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._tools.bench.accuracy import sampled_rows
from scalemul._tools.bench.attention.cases import (
    BF16,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    Sizing,
    copy_count,
)
from scalemul._tools.bench.attention.way import Way, check_tokens, normal, seeded


def checker(
    case: Sizing, q: Tensor, keys_of: Callable[[int], list[Tensor]]
) -> Callable[[Tensor, float], float]:
    """`keys_of` gives a sequence's k and v. The oracle is worked out once, when first needed."""
    tokens = sampled_rows(case.tokens, torch.device("cpu"))

    @functools.cache
    def exact() -> Tensor:
        parts = []
        for sequence in (tokens // case.queries).unique().tolist():
            own = tokens[tokens // case.queries == sequence].to(q.device)
            k, v = (t.double() for t in keys_of(sequence))
            groups = q[own].double().unflatten(1, (KV_HEADS, -1))
            scores = torch.einsum("qhgd,khd->hgqk", groups, k) * case.dim**-0.5
            positions = len(k) - case.queries + own % case.queries
            scores.masked_fill_(
                torch.arange(len(k), device=q.device) > positions[:, None], -torch.inf
            )
            parts.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v))
        return torch.cat(parts)

    return lambda out, tolerance: check_tokens(out, tokens, exact(), tolerance)


def packed_way(case: Sizing, format: str, device: torch.device) -> Way:
    generator, ends = seeded(device), _query_ends(case, device)
    copies = [
        [normal(generator, case.tokens, heads, case.dim) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        for _ in range(copy_count(case.moved_bytes(format), device))
    ]
    q, *keys = copies[-1]
    check = checker(case, q, lambda sequence: [t.split(case.length)[sequence] for t in keys])

    def call(operands: list[Tensor], **options: Any) -> Any:
        q, k, v = operands
        return attention(q, k, v, ends, **options)

    return Way(call, copies, check)


def paged_way(case: Sizing, format: str, device: torch.device) -> Way:
    generator, lengths = seeded(device), case.lengths
    counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    pages = torch.randperm(sum(counts), generator=generator, device=device).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).int().contiguous()
    indices = table, torch.tensor(lengths, dtype=torch.int32, device=device)
    ends = _query_ends(case, device) if case.kind == "extend" else None

    def operands() -> list[Any]:
        shape = sum(counts), PAGE_SIZE, KV_HEADS, case.dim
        caches = [as_cache(normal(generator, *shape), format) for _ in "kv"]
        return [normal(generator, case.tokens, HEADS, case.dim), *caches]

    def call(operands: list[Any], **options: Any) -> Any:
        q, k, v = operands
        return paged_attention(q, k, v, *indices, cu_seqlens_q=ends, **options)

    copies = [operands() for _ in range(copy_count(case.moved_bytes(format), device))]
    q, *caches = copies[-1]

    def keys_of(sequence: int) -> list[Tensor]:
        return [stored(t, pages[sequence]).flatten(0, 1)[: lengths[sequence]] for t in caches]

    return Way(call, copies, checker(case, q, keys_of))


def as_cache(values: Tensor, format: str) -> Cache:
    """fp8_tensor gets one scale for the whole."""
    if format == BF16:
        return values
    rows = quantize(values.flatten(0, -2), format)
    scale = rows.scale.reshape(*values.shape[:-1], 1) if format == "fp8_row" else rows.scale
    return QTensor(rows.data.view(values.shape), scale, rows.format)


def stored(cache: Cache, *index: Tensor) -> Tensor:
    """Those pages or slots, in float64."""
    if isinstance(cache, Tensor):
        return cache[index].double()
    return cache.data.view(torch.uint8)[index].view(cache.data.dtype).double() * cache.scale[index]


def _query_ends(case: Sizing, device: torch.device) -> Tensor:
    return torch.arange(case.sequences + 1, dtype=torch.int32, device=device) * case.queries
