"""Checks the operands and options of both attention ops, and describes them as a problem."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import FormatSignature, format_signature
from scalemul._formats.tensor_format import dense_format
from scalemul._kernels.attention.heads import heads_of
from scalemul._kernels.attention.problem import (
    HEAD_SIZES,
    PACKED,
    PAGED,
    AttentionProblem,
    Operands,
)
from scalemul._kernels.attention.reference import are_sound
from scalemul._ops.checks import check_devices, is_finite_in_fp32
from scalemul._ops.heads import check_caches, check_heads, check_indices, heads_format
from scalemul._qtensor import check_tensor
from scalemul._selection.problem import MAX_SIZE, Layout
from scalemul._targets import Target

_INT32, _STARTS = (torch.int32,), ("sequences + 1",)
_LEAST_CAP, _MOST_CAP = 1e-6, 1e30  # kernels divide by it, and multiply it by log2(e)


class Options(NamedTuple):
    """As the caller gave them."""

    causal: Any = True
    softmax_scale: Any = None
    window: Any = None
    logit_cap: Any = None
    return_lse: Any = False


def check_operands(op: str, operands: Operands, options: Options) -> None:
    check_heads(q := operands.q, "q")
    check_head_size(q.shape[2], "q has a head size of")
    (_check_paged if op == PAGED else _check_packed)(operands)
    check_head_counts(q.shape[1], operands.k.shape[-2], "k_cache" if op == PAGED else "k")
    if (sinks := operands.sinks) is not None:
        check_tensor(sinks, "sinks")
        dense_format(sinks.dtype, "sinks")
        check_devices(q, "q", {"sinks": sinks})
        if sinks.shape != (q.shape[1],):
            raise FormatError(
                f"sinks has shape {list(sinks.shape)}; expected [{q.shape[1]}], one for each head"
            )
    check_options(options)


def check_head_size(size: int, lead: str) -> None:
    if size not in HEAD_SIZES:
        raise FormatError(f"{lead} {size}; expected one of {', '.join(map(str, HEAD_SIZES))}")


def check_head_counts(heads: int, kv_heads: int, keys: str) -> None:
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        raise FormatError(
            f"q has {heads} heads and {keys} has {kv_heads}; expected 1 or more, and q's head "
            f"count to be a multiple of {keys}'s"
        )


def _check_packed(operands: Operands) -> None:
    q, k, v, starts, key_starts, *_ = operands
    for name, t in (("k", k), ("v", v)):
        check_heads(t, name, q)  # type: ignore[arg-type]
    if v.shape != k.shape:
        raise FormatError(f"v has shape {list(v.shape)}; expected {list(k.shape)}, as k has")
    _check_starts(starts, "cu_seqlens", q)
    _check_starts(key_starts, "cu_seqlens_k", q)
    assert starts is not None
    if key_starts.shape != starts.shape:
        raise FormatError(
            f"cu_seqlens_k has {len(key_starts)} entries; expected {len(starts)}, as cu_seqlens has"
        )


def check_keys_match(q: Any, k: Any) -> None:
    """For a call with no cu_seqlens_k. It leaves other faults to `check_operands`."""
    are_heads = all(isinstance(t, Tensor) and t.ndim == 3 and not t.is_nested for t in (q, k))
    if are_heads and k.shape[0] != q.shape[0]:
        raise FormatError(
            f"k has {k.shape[0]} tokens; expected {q.shape[0]}, as q has, or cu_seqlens_k"
        )


def _check_paged(operands: Operands) -> None:
    q, k, v, starts, lengths, table, _ = operands
    check_caches(k, v, q)
    check_indices(table, "page_table", ("sequences", "pages"), q, _INT32)  # type: ignore[arg-type]
    check_indices(lengths, "cache_seqlens", ("sequences",), q, _INT32)
    assert table is not None
    if lengths.shape[0] != (sequences := table.shape[0]):
        raise FormatError(
            f"cache_seqlens has {len(lengths)} entries; expected {sequences}, one for each row of "
            "page_table"
        )
    if starts is None:
        if q.shape[0] != sequences:
            raise FormatError(
                f"q has {q.shape[0]} tokens; expected {sequences}, one for each row of "
                "page_table, or cu_seqlens_q"
            )
        return
    _check_starts(starts, "cu_seqlens_q", q)
    if starts.shape[0] != sequences + 1:
        raise FormatError(
            f"cu_seqlens_q has {len(starts)} entries; expected {sequences + 1}: a 0, then an end "
            "for each row of page_table"
        )


def _check_starts(starts: Any, name: str, q: Tensor) -> None:
    check_indices(starts, name, _STARTS, q, _INT32)
    if starts.shape[0] == 0:
        raise FormatError(f"{name} is empty; expected a 0, then the end of each sequence")


def check_start_values(operands: Operands) -> None:
    """For the CPU, where reading them costs nothing."""
    q, k, _, starts, counts, table, _ = operands
    named = [("cu_seqlens" if table is None else "cu_seqlens_q", starts, len(q))]
    if table is None:
        named.append(("cu_seqlens_k", counts, k.shape[0]))
    for name, each, tokens in named:
        if each is not None and not are_sound(each, tokens):
            shown = ", ".join(map(str, each[:8].tolist())) + f", ... {each[-1]}" * (len(each) > 8)
            raise FormatError(
                f"{name} is [{shown}]; expected a 0, then ends that never fall, up to {tokens}"
            )


def _known(name: str, number: Any) -> Any:
    """None for a symbolic one, which the op checks when it runs."""
    if isinstance(number, torch.SymInt | torch.SymFloat):
        return None
    if torch.compiler.is_dynamo_compiling() and not isinstance(number, int | float | None):
        raise FormatError(f"{name} is no Python number; expected one, under torch.compile")
    return number


def check_options(options: Options) -> None:
    causal, scale, window, cap, return_lse = options
    scale, window, cap = map(_known, Options._fields[1:4], (scale, window, cap))
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise FormatError(f"{name} is {flag!r}; expected True or False")
    if scale is not None and not is_finite_in_fp32(scale):
        raise FormatError(f"softmax_scale is {scale!r}; expected a number that is finite in FP32")
    if window is not None and not (
        isinstance(window, int | Integral)
        and not isinstance(window, bool)
        and 1 <= int(window) <= MAX_SIZE
    ):
        raise FormatError(f"window is {window!r}; expected a count of 1 or more keys, or None")
    if cap is not None and not (is_finite_in_fp32(cap) and _LEAST_CAP <= float(cap) <= _MOST_CAP):
        raise FormatError(
            f"logit_cap is {cap!r}; expected a number from {_LEAST_CAP} to {_MOST_CAP}, or None"
        )


def problem_of(operands: Operands, options: Options, target: Target) -> AttentionProblem:
    """For operands that have been checked."""
    q, k, v, starts, counts, table, sinks = operands
    keys: dict[str, Any] = {"n": k.shape[0], "sequences": len(counts) - 1}
    if table is not None:
        keys = {
            "n": table.shape[1] * k.shape[1],
            "sequences": len(counts),
            "is_decode": starts is None,
            "pages": k.shape[0],
            "page_size": k.shape[1],
            "table_strides": table.stride(),
        }
    return assembled(
        format_signature(q=heads_format(q), kv=heads_format(k)),
        (q.shape[0], q.shape[1], q.shape[2]),
        options,
        target=target,
        a=heads_of(q),
        b=heads_of(k),
        values=heads_of(v),
        kv_heads=k.shape[-2],
        bias_dtype=None if sinks is None else sinks.dtype,
        **keys,
    )


def assembled(
    signature: FormatSignature, shape: tuple[int, int, int], options: Options, **fields: Any
) -> AttentionProblem:
    """For queries of `shape`."""
    (tokens, heads, dim), (causal, scale, window, cap, return_lse) = shape, options
    return AttentionProblem(
        op=PAGED if fields.get("page_size") else PACKED,
        signature=signature,
        m=tokens,
        k=dim,
        heads=heads,
        out=Layout((heads * dim, 1), stack_stride=dim),
        out_dtype=signature["q"].dtype,
        causal=causal,
        scale=dim**-0.5 if scale is None else float(scale),
        # One that spans every position hides nothing, and need not fit in 32 bits.
        window=None if window is None else min(int(window), max(tokens, fields["n"], 1)),
        logit_cap=None if cap is None else float(cap),
        returns_lse=return_lse,
        **fields,
    )
