"""The arguments of queries about `attention` and `paged_attention`."""

from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import FormatLike
from scalemul._kernels.attention.heads import Cache, whole_heads
from scalemul._kernels.attention.problem import PACKED, PAGED, AttentionProblem, Operands
from scalemul._ops import attention_problem
from scalemul._ops.attention_problem import Options
from scalemul._ops.query import Query
from scalemul._selection.problem import checked_size
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, LENGTH = 32, 8, 128, 16, 4096  # where the caller gives none


def _described(
    target: Target,
    formats: tuple[FormatLike, FormatLike],
    shape: tuple[Any, Any, Any],
    kv_heads: int,
    sinks: bool,
    options: Options,
    **keys: Any,
) -> AttentionProblem:
    tokens, heads, dim = map(checked_size, ("m", "heads", "head_dim"), shape)
    attention_problem.check_head_size(dim, "head_dim is")
    attention_problem.check_head_counts(heads, checked_size("kv_heads", kv_heads), "kv")
    attention_problem.check_options(options)
    if not isinstance(sinks, bool):
        raise FormatError(f"sinks is {sinks!r}; expected True or False beside formats")
    q, kv = (format_on(each, target, role) for each, role in zip(formats, ("q", "kv"), strict=True))
    layout = whole_heads(kv, kv_heads, dim, keys.get("page_size", 0))
    return attention_problem.assembled(
        format_signature(q=q, kv=kv),
        (tokens, heads, dim),
        options,
        target=target,
        a=whole_heads(q, heads, dim),
        b=layout,
        values=layout,
        kv_heads=kv_heads,
        bias_dtype=torch.float32 if sinks else None,
        **keys,
    )


def _described_packed(
    target: Target,
    *,
    q: FormatLike,
    kv: FormatLike,
    m: int | None = None,
    heads: int = HEADS,
    kv_heads: int = KV_HEADS,
    head_dim: int = HEAD_DIM,
    sequences: int = 1,
    length: int | None = None,
    causal: bool = True,
    softmax_scale: float | None = None,
    window: int | None = None,
    logit_cap: float | None = None,
    sinks: bool = False,
    return_lse: bool = False,
) -> AttentionProblem:
    count = checked_size("sequences", sequences)
    n = checked_size("m", m) if length is None else count * checked_size("length", length)
    options = Options(causal, softmax_scale, window, logit_cap, return_lse)
    shape = m, heads, head_dim
    return _described(target, (q, kv), shape, kv_heads, sinks, options, n=n, sequences=count)


def _described_paged(
    target: Target,
    *,
    q: FormatLike,
    kv: FormatLike,
    m: int | None = None,
    heads: int = HEADS,
    kv_heads: int = KV_HEADS,
    head_dim: int = HEAD_DIM,
    sequences: int | None = None,
    length: int = LENGTH,
    page_size: int = PAGE_SIZE,
    causal: bool = True,
    softmax_scale: float | None = None,
    window: int | None = None,
    logit_cap: float | None = None,
    sinks: bool = False,
    return_lse: bool = False,
) -> AttentionProblem:
    """It is decode unless `sequences` differs from `m`."""
    count = checked_size("m", m) if sequences is None else checked_size("sequences", sequences)
    width = ceil_div(checked_size("length", length), checked_size("page_size", page_size))
    return _described(
        target,
        (q, kv),
        (m, heads, head_dim),
        kv_heads,
        sinks,
        Options(causal, softmax_scale, window, logit_cap, return_lse),
        n=width * page_size,
        sequences=count,
        is_decode=count == m,
        pages=count * width,
        page_size=page_size,
        table_strides=(width, 1),
    )


def _of_operands(op: str, operands: Operands, options: Options, target: Target) -> AttentionProblem:
    attention_problem.check_operands(op, operands, options)
    checked_size("m", len(operands.q))
    return attention_problem.problem_of(operands, options, target)


def _packed_of_operands(
    target: Target,
    *,
    q: Tensor,
    kv: Tensor,
    v: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    softmax_scale: float | None = None,
    window: int | None = None,
    logit_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> AttentionProblem:
    """`kv` is k. What is left out is like k, or one sequence."""
    if cu_seqlens is None:
        cu_seqlens = torch.empty(2, dtype=torch.int32, device=q.device)
    if cu_seqlens_k is None:
        attention_problem.check_keys_match(q, kv)
        cu_seqlens_k = cu_seqlens
    operands = Operands(q, kv, kv if v is None else v, cu_seqlens, cu_seqlens_k, None, sinks)
    options = Options(causal, softmax_scale, window, logit_cap, return_lse)
    return _of_operands(PACKED, operands, options, target)


def _paged_of_operands(
    target: Target,
    *,
    q: Tensor,
    kv: Cache,
    v_cache: Cache | None = None,
    page_table: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    softmax_scale: float | None = None,
    window: int | None = None,
    logit_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> AttentionProblem:
    """`kv` is k_cache, and stands for a `v_cache` that is left out."""
    if page_table is None:
        raise FormatError("page_table is missing; expected it beside the operands q and kv")
    if cache_seqlens is None:
        rows = getattr(page_table, "shape", ())[:1]
        cache_seqlens = torch.empty(rows, dtype=torch.int32, device=q.device)
    v_cache = kv if v_cache is None else v_cache
    operands = Operands(q, kv, v_cache, cu_seqlens_q, cache_seqlens, page_table, sinks)
    options = Options(causal, softmax_scale, window, logit_cap, return_lse)
    return _of_operands(PAGED, operands, options, target)


def _details(problem: AttentionProblem) -> dict[str, Any]:
    pages = {"page_size": problem.page_size} if problem.page_size else {}
    sizes = {"heads": problem.heads, "kv_heads": problem.kv_heads, "head_dim": problem.k}
    return sizes | {"sequences": problem.sequences, **pages, "window": problem.window}


QUERIES = {
    PACKED: Query(_described_packed, _packed_of_operands, takes_act=False, details=_details),
    PAGED: Query(_described_paged, _paged_of_operands, takes_act=False, details=_details),
}
