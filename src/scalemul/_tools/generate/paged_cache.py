"""One sequence's keys and values in pages, and a layer's attention over them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.attention.heads import CACHE_FORMAT_NAMES, Cache
from scalemul._ops.attention import attention, paged_attention
from scalemul._ops.rope import rope
from scalemul._qtensor import QTensor
from scalemul._targets.fp8_types import fp8_dtype
from scalemul._tools.generate.families import head_size
from scalemul._tools.generate.internals import AttentionCall

PAGE_SIZE = 16
# How far past the peak that set it an fp8_tensor scale reaches. That costs little: e4m3 keeps all
# its bits down to 1/900 of the peak.
HEADROOM = 32
_LEAST_SCALE = 2.0**-40  # or values that are all zero would be divided by zero


class _Span(NamedTuple):
    """The tokens of one pass."""

    rows: Tensor  # of their cosines and sines
    slots: Tensor
    length: Tensor  # of the sequence, with them
    cu_seqlens: Tensor | None  # None for a step
    is_first: bool


class PagedCache:
    """Its pages lie in order, so a token's slot is its position."""

    def __init__(self, model: Any, length: int, format: str) -> None:
        config, device, pages = model.config, model.device, ceil_div(length, PAGE_SIZE)
        shape = pages, PAGE_SIZE, config.num_key_value_heads, head_size(config)
        self.format, self.capacity = format, pages * PAGE_SIZE
        self.tensors = [  # each layer's keys, then its values
            _empty(shape, format, model.dtype, device) for _ in range(2 * config.num_hidden_layers)
        ]
        self._table = torch.arange(pages, dtype=torch.int32, device=device)[None]

    @property
    def nbytes(self) -> int:
        """Of memory. A QTensor's own count has its one scale once for each token."""
        return sum(part.untyped_storage().nbytes() for part in tree_leaves(self.tensors))

    def attending(
        self, positions: Tensor, *, is_first: bool = False, is_step: bool = False
    ) -> Callable[[AttentionCall], Tensor]:
        """Each layer's attention for the tokens at `positions`, which follow those in the cache.

        The first of a sequence attend to one another as they are, and the rest to what is stored.
        """
        count, device = len(positions), positions.device
        ends = None if is_step else torch.tensor([0, count], dtype=torch.int32, device=device)
        rows, length = torch.arange(count, device=device), positions[-1:].int() + 1
        return functools.partial(self._attend, _Span(rows, positions, length, ends, is_first))

    def after_op(self, op: str, **operands: Any) -> None:
        """Is told of each call, as `explain` takes it."""

    def count_saturated(self) -> int:
        """The values at the end of the range of an fp8_tensor scale."""
        if self.format != "fp8_tensor":
            return 0
        stored = (cache.data for cache in self.tensors)
        return int(sum((data.half().abs() == torch.finfo(data.dtype).max).sum() for data in stored))

    def _attend(self, span: _Span, call: AttentionCall) -> Tensor:
        k_cache, v_cache = self.tensors[2 * call.layer : 2 * call.layer + 2]
        if span.is_first and self.format == "fp8_tensor":
            _make_room(k_cache, call.k)
            _make_room(v_cache, call.v)
        given: dict[str, Any] = {"cos_sin": call.cos_sin, "inplace": True, "v": call.v}
        given |= {"k_cache": k_cache, "v_cache": v_cache, "slots": span.slots}
        q, k = rope(span.rows, call.q, call.k, **given)
        self.after_op("rope", q=q, kv=k, positions=span.rows, **given)
        if span.is_first:
            given = call.options | {"v": call.v, "cu_seqlens": span.cu_seqlens}
            out = attention(q, k, **given)
            self.after_op("attention", q=q, kv=k, **given)
        else:
            given = call.options | {"v_cache": v_cache, "page_table": self._table}
            given |= {"cache_seqlens": span.length, "cu_seqlens_q": span.cu_seqlens}
            out = paged_attention(q, k_cache, **given)
            self.after_op("paged_attention", q=q, kv=k_cache, **given)
        return out


def _empty(shape: tuple[int, ...], format: str, dtype: torch.dtype, device: torch.device) -> Cache:
    if format not in CACHE_FORMAT_NAMES:
        return torch.zeros(shape, dtype=dtype, device=device)
    data = torch.zeros(shape, dtype=fp8_dtype("e4m3", device), device=device)
    scales = (*shape[:-1], 1) if format == "fp8_row" else ()
    return QTensor(data, torch.full(scales, _LEAST_SCALE, device=device), format)


def _make_room(cache: Any, values: Tensor) -> None:
    """A scale never shrinks. Keys are not rotated yet, which moves their peak but little."""
    reach = HEADROOM / torch.finfo(cache.data.dtype).max
    cache.scale[0, 0].clamp_(
        min=values.abs().amax().float() * reach
    )  # every token has the one in memory
