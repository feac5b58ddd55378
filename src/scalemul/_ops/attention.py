"""The public attention ops."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels  # noqa: F401 - registers the built-in kernels
from scalemul._kernels.attention.problem import PACKED, PAGED, Operands
from scalemul._ops import attention_eager, attention_library
from scalemul._ops.attention_problem import Options, check_keys_match, check_operands
from scalemul._ops.dispatch import (
    are_plain,
    is_plain,
    ops_are_intercepted,
    refuse_tangents,
    without_gradient,
)
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import check_kernel_type, requested_kernel

_FLOATS = {PACKED: ("q", "k", "v", "sinks"), PAGED: ("q", "k_cache", "v_cache", "sinks")}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    *,
    causal: bool = True,
    cu_seqlens_k: Tensor | None = None,
    softmax_scale: float | None = None,
    window: int | None = None,
    logit_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Any:
    """Attention within each of the sequences that are packed in `q[tokens, heads, dim]`.

    `k` and `v` are [tokens, kv_heads, dim]. `cu_seqlens` is int32: a 0, then each sequence's end.
    With `cu_seqlens_k` the keys have lengths of their own, and the queries are the last positions.

    A score is `softmax_scale` (by default dim ** -0.5) times q . k, squeezed by tanh to within
    `logit_cap`. A query sees the keys less than `window` positions from it. `sinks[heads]` is one
    more logit for each head, which has no value. A query that sees no key gets zeros.

    Returns a tensor like `q` or, with `return_lse`, that and each softmax's log-sum-exp, as FP32
    [tokens, heads]. There is no gradient.
    """
    if cu_seqlens_k is None:
        check_keys_match(q, k)
        cu_seqlens_k = cu_seqlens
    options = Options(causal, softmax_scale, window, logit_cap, return_lse)
    return _attend(
        PACKED, Operands(q, k, v, cu_seqlens, cu_seqlens_k, None, sinks), options, kernel
    )


def paged_attention(
    q: Tensor,
    k_cache: Tensor | QTensor,
    v_cache: Tensor | QTensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = True,
    softmax_scale: float | None = None,
    window: int | None = None,
    logit_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Any:
    """Attention of `q[tokens, heads, dim]` over caches [pages, page_size, kv_heads, dim].

    The caches have q's dtype, or are QTensors in fp8_tensor or fp8_row. Sequence i has
    `cache_seqlens[i]` keys, its new ones included, in the pages `page_table[i]`; both are int32.
    It has one query, or those that `cu_seqlens_q` gives it, which are its last positions.

    Unused slots and table entries may hold anything. A page that is needed but out of range makes
    its sequence's outputs NaN. The other options and the result are as for `attention`.
    """
    operands = Operands(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, page_table, sinks)
    options = Options(causal, softmax_scale, window, logit_cap, return_lse)
    return _attend(PAGED, operands, options, kernel)


def _attend(op: str, operands: Operands, options: Options, kernel: str | None) -> Any:
    q, k, v, starts, counts, table, sinks = operands
    if not torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            refuse_tangents(dict(zip(_FLOATS[op], (q, k, v, sinks), strict=True)))
        others = starts, counts, table, sinks
        if (
            is_plain(q)
            and are_plain(k, (), ())
            and are_plain(v, (), others)
            and not ops_are_intercepted()
        ):
            results = attention_eager.run(op, operands, options, requested_kernel(kernel))
            return results if options.return_lse else results[0]
    check_operands(op, operands, options)
    check_kernel_type(kernel)
    out, lse = attention_library.run(operands, options, kernel)
    named = dict(zip(_FLOATS[op], (q, k, v, sinks), strict=True))
    out = without_gradient(out, op, named)
    return (out, without_gradient(lse, op, named)) if options.return_lse else out
