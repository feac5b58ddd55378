"""The public rotary embedding."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels
import scalemul._ops.rope_views  # noqa: F401 - registers its rule
from scalemul._ops import rope_eager, rope_library
from scalemul._ops.dispatch import (
    are_plain,
    needs_gradient,
    ops_are_intercepted,
    refuse_tangents,
    without_gradient,
)
from scalemul._ops.rope_problem import Operands, check_operands
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import check_kernel_type, requested_kernel


def rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    cos_sin: Tensor,
    *,
    style: str = "neox",
    inplace: bool = False,
    v: Tensor | None = None,
    k_cache: Tensor | QTensor | None = None,
    v_cache: Tensor | QTensor | None = None,
    slots: Tensor | None = None,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`q` and `k`, each [tokens, heads, dim], turned by the rows of `cos_sin` at `positions`.

    A row of `cos_sin[max_positions, width]` holds cosines, then sines. The first `width` values of
    a head turn in pairs: i with i + width / 2 for "neox", and neighbours for "interleaved". A
    position out of range makes them NaN. The results are new or, if `inplace`, `q` and `k`.

    With `v`, `slots` and the caches [pages, page_size, kv_heads, dim], it also stores the turned
    `k`, and `v`, at slot = page * page_size + offset, in the caches' format. A slot out of range is
    skipped. One that several tokens name may get any mix of their values and scales.
    """
    given = positions, q, k, cos_sin, v, k_cache, v_cache, slots
    if not torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            refuse_tangents(dict(zip(Operands._fields, given, strict=True)))
        caches = () if k_cache is None and v_cache is None else (k_cache, v_cache)
        if are_plain(q, caches, (positions, k, cos_sin, v, slots)) and not ops_are_intercepted():
            return rope_eager.run(given, style, inplace, requested_kernel(kernel))
    operands = Operands(*given)
    check_operands(operands, style, inplace)
    check_kernel_type(kernel)
    if not needs_gradient(*given):
        return rope_library.run(operands, style, inplace, kernel)

    detached = Operands(*[t.detach() if needs_gradient(t) else t for t in operands])
    # Autograd cannot follow k and v through a cache, so q's result answers for them too.
    named = dict(zip(Operands._fields, given, strict=True))
    turned = [
        without_gradient(t, "rope", named) for t in rope_library.run(detached, style, False, kernel)
    ]
    return (q.copy_(turned[0]), k.copy_(turned[1])) if inplace else (turned[0], turned[1])
