"""The arguments of queries about `rope`."""

from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import FormatLike, as_format
from scalemul._kernels.attention.heads import Cache, whole_heads
from scalemul._kernels.attention.rope_problem import ROPE, CacheWrite, RopeProblem
from scalemul._ops.heads import check_heads
from scalemul._ops.query import Query
from scalemul._ops.rope_problem import Operands, check_operands, check_options, problem_of
from scalemul._selection.problem import Layout, checked_size
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on

PAGE_SIZE = 16  # of an FP8 cache, if the caller gives none


def _described(
    target: Target,
    *,
    q: FormatLike,
    kv: FormatLike,
    m: int | None = None,
    heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    width: int | None = None,
    style: str = "neox",
    inplace: bool = False,
    page_size: int | None = None,
) -> RopeProblem:
    """With int64 indices and an FP32 table. It writes caches that are FP8 or have a `page_size`."""
    sizes = {"m": m, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    tokens, heads, kv_heads, dim = (checked_size(name, size) for name, size in sizes.items())
    width = dim if width is None else width
    if type(width) is not int or width % 2 or not 0 <= width <= dim:
        raise FormatError(f"width is {width!r}; expected an even int of at most head_dim, {dim}")
    check_options(style, inplace)
    dense, cached, write = as_format(q, "q"), format_on(kv, target, "kv"), None
    queries, keys = whole_heads(dense, heads, dim), whole_heads(dense, kv_heads, dim)
    if page_size is not None or cached.scale is not None:
        page_size = checked_size("page_size", PAGE_SIZE if page_size is None else page_size)
        cache = whole_heads(cached, kv_heads, dim, page_size)
        write = CacheWrite(keys, cache, cache, page_size, torch.int64)
    return RopeProblem(
        op=ROPE,
        signature=format_signature(q=dense, kv=cached),
        target=target,
        m=tokens,
        n=heads,
        k=dim,
        a=queries,
        b=keys,
        out=queries,
        out_dtype=dense.dtype,
        kv_heads=kv_heads,
        width=width,
        style=style,
        inplace=inplace,
        positions_dtype=torch.int64,
        table=Layout((width, 1)),
        table_dtype=torch.float32,
        write=write,
    )


def _of_operands(
    target: Target,
    *,
    q: Tensor,
    kv: Tensor,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    style: str = "neox",
    inplace: bool = False,
    v: Tensor | None = None,
    k_cache: Cache | None = None,
    v_cache: Cache | None = None,
    slots: Tensor | None = None,
) -> RopeProblem:
    """`kv` is the keys, since `k` is a size to the queries."""
    check_heads(q, "q")
    check_heads(kv, "kv", q)
    if positions is None or cos_sin is None:
        name = "positions" if positions is None else "cos_sin"
        raise FormatError(f"{name} is missing; expected it beside the operands q and kv")
    operands = Operands(positions, q, kv, cos_sin, v, k_cache, v_cache, slots)
    check_operands(operands, style, inplace)
    checked_size("m", len(q))
    checked_size("head_dim", q.shape[2])
    return problem_of(operands, style, inplace, target)


def _details(problem: RopeProblem) -> dict[str, Any]:
    return {
        "heads": problem.n,
        "kv_heads": problem.kv_heads,
        "head_dim": problem.k,
        "width": problem.width,
        "style": problem.style,
        "inplace": problem.inplace,
        "page_size": problem.write and problem.write.page_size,
    }


QUERIES = {ROPE: Query(_described, _of_operands, takes_act=False, details=_details)}
