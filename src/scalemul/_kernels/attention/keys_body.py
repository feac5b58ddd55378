"""Finds and loads a tile of keys or values, in Triton."""

import triton
import triton.language as tl

from scalemul._kernels.triton.widening import fp8_field, widen_by_bits


@triton.jit
def located(at, is_inside, pages, origin):
    """Each key's page and slot, and whether it may be read.

    `origin` is the sequence's row of the page table or, for packed keys, its first token.
    """
    if pages.table is None:
        page, slot, exists = 0, origin + at, is_inside
    else:
        entries = pages.table + origin * pages.row_stride + at // pages.size * pages.stride
        named = tl.load(entries, is_inside, -1)
        page, slot, exists = (
            named.to(tl.int64),
            at % pages.size,
            (named >= 0) & (named < pages.count),
        )
    return page, slot, exists


@triton.jit
def _widened(codes, ELEMENT: tl.constexpr):
    """To FP16. A cache can come to hold the NaN code, so unlike a weight's it must stay NaN."""
    if codes.dtype != tl.int8:
        wide = codes.to(tl.float16)
    else:
        is_nan = codes == -128 if fp8_field(ELEMENT, "is_fnuz") else (codes & 0x7F) == 0x7F
        wide = tl.where(is_nan, float("nan"), widen_by_bits(codes, tl.float16, ELEMENT))
    return wide.to(tl.float16)


@triton.jit
def load_keys(source, page, slot, head, exists, DIM: tl.constexpr):
    """The tile, with zeros for keys that do not exist, and each key's scale."""
    rows = page * source.page_stride + slot * source.token_stride + head * source.head_stride
    addresses = source.address + rows[:, None] + tl.arange(0, DIM)[None, :] * source.stride
    tile, scales = tl.load(addresses, exists[:, None], 0.0), 1.0
    if source.scales is not None:
        at = page * source.scale_page_stride + slot * source.scale_token_stride
        scales = tl.load(source.scales + at + head * source.scale_head_stride, exists, 0.0)
        tile = _widened(tile, source.element)
    return tile, scales
