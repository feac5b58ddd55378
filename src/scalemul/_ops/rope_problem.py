"""Checks `rope`'s operands and options, and describes them as a RopeProblem."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import dense_format
from scalemul._kernels.attention.heads import Cache, heads_of, whole_heads
from scalemul._kernels.attention.rope_problem import ROPE, STYLES, CacheWrite, RopeProblem
from scalemul._ops.checks import check_devices
from scalemul._ops.heads import check_caches, check_heads, check_indices, heads_format
from scalemul._ops.operands import layout_of
from scalemul._qtensor import check_tensor
from scalemul._targets import Target

_INDEX_DTYPES = (torch.int32, torch.int64)


class Operands(NamedTuple):
    """In a launch's order. An eager call passes a bare tuple, which is quicker to make."""

    positions: Tensor
    q: Tensor
    k: Tensor
    cos_sin: Tensor
    v: Any = None  # these four are all None, or none is
    k_cache: Any = None
    v_cache: Any = None
    slots: Any = None


def check_options(style: object, inplace: object) -> None:
    if not isinstance(style, str) or style not in STYLES:
        raise FormatError(f"style is {style!r}; expected one of {', '.join(STYLES)}")
    if not isinstance(inplace, bool):
        raise FormatError(f"inplace is {inplace!r}; expected True or False")


def check_operands(operands: Operands, style: str, inplace: bool) -> None:
    positions, q, k, cos_sin, v, k_cache, v_cache, slots = operands
    check_options(style, inplace)
    check_heads(q, "q")
    check_heads(k, "k", q)
    _check_tokens(k, "k", q)
    if inplace and q is k:
        raise FormatError("q overlaps k; expected memory of its own, since it is written")
    check_indices(positions, "positions", ("tokens",), q, _INDEX_DTYPES)
    _check_tokens(positions, "positions", q)
    _check_table(cos_sin, q)
    written = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    missing = [name for name, t in written.items() if t is None]
    if not missing:
        _check_write(q, k, v, k_cache, v_cache, slots)
    elif len(missing) < len(written):
        raise FormatError(f"{missing[0]} is None; expected all of {', '.join(written)}, or none")


def _check_table(cos_sin: Tensor, q: Tensor) -> None:
    check_tensor(cos_sin, "cos_sin")
    dense_format(cos_sin.dtype, "cos_sin")
    check_devices(q, "q", {"cos_sin": cos_sin})
    shape, dim = cos_sin.shape, q.shape[2]
    if len(shape) != 2 or shape[0] == 0 or shape[1] % 2 or shape[1] > dim:
        raise FormatError(
            f"cos_sin has shape {list(shape)}; expected [max_positions, width], with 1 or more "
            f"positions and an even width of at most the head size, {dim}"
        )


def _check_write(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Cache, v_cache: Cache, slots: Tensor
) -> None:
    check_heads(v, "v", q)
    if v.shape != k.shape:
        raise FormatError(f"v has shape {list(v.shape)}; expected {list(k.shape)}, as k has")
    check_caches(k_cache, v_cache, q)
    if k_cache.shape[2] != k.shape[1]:
        raise FormatError(f"k_cache has {k_cache.shape[2]} heads; expected {k.shape[1]}, as k has")
    check_indices(slots, "slots", ("tokens",), q, _INDEX_DTYPES)
    _check_tokens(slots, "slots", q)


def _check_tokens(t: Tensor, name: str, q: Tensor) -> None:
    if t.shape[0] != q.shape[0]:
        raise FormatError(f"{name} has {t.shape[0]} tokens; expected {q.shape[0]}, as q has")


def problem_of(operands: Operands, style: str, inplace: bool, target: Target) -> RopeProblem:
    """For operands that have been checked."""
    positions, q, k, cos_sin, v, k_cache, v_cache, slots = operands
    (tokens, heads, dim), write = q.shape, None
    if v is not None:
        caches = heads_of(k_cache), heads_of(v_cache)
        write = CacheWrite(heads_of(v), *caches, k_cache.shape[1], slots.dtype)
    return RopeProblem(
        op=ROPE,
        signature=format_signature(q=heads_format(q), kv=heads_format(k_cache if write else k)),
        target=target,
        m=tokens,
        n=heads,
        k=dim,
        a=heads_of(q),
        b=heads_of(k),
        out=heads_of(q) if inplace else whole_heads(heads_format(q), heads, dim),
        out_dtype=q.dtype,
        kv_heads=k.shape[1],
        width=cos_sin.shape[1],
        style=style,
        inplace=inplace,
        positions_dtype=positions.dtype,
        table=layout_of(cos_sin),
        table_dtype=cos_sin.dtype,
        write=write,
    )
