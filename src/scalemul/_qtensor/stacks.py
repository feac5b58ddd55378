"""A stack of quantized matrices as what a product takes: one of them, or all as one."""

import torch

from scalemul._formats.blocks import WHOLE, block_indices
from scalemul._formats.microscaling import decode_e2m1, scale_values
from scalemul._formats.swizzle import TILE_ROWS
from scalemul._formats.tensor_format import block_of, is_microscaled, long_axis, scaled_format
from scalemul._qtensor.grid import with_fixed_sides
from scalemul._qtensor.repacked import PREPARED, SWIZZLED
from scalemul._qtensor.tensor import QTensor, assemble


def matrix_at(q: QTensor, g: int) -> QTensor:
    """A view of matrix g of a stack [E, N, K], in the stack's own layout."""
    return q._with_parts(*(part[g] if part.ndim else part for part in q._parts))


def flattened(q: QTensor) -> QTensor:
    """A stack's matrices, one under the other. Blocks that would not line up are cut into rows."""
    if len(q.shape) == 2:
        return q
    rows, whole = q.shape[-2], q.global_scale
    if whole is not None and whole.numel() == 1:
        whole = whole.reshape(())
    has_several_globals = whole is not None and whole.ndim > 0
    tiles_line_up = q._packing == SWIZZLED and long_axis(q.format) == -1 and rows % TILE_ROWS == 0
    if tiles_line_up and not has_several_globals:
        return q._with_parts(q.data.flatten(0, -2), q.scale.flatten(0, -2), whole)
    format = with_fixed_sides(q.format)
    side = block_of(format)[0]
    lines_up = side == 1 or (side != WHOLE and q._offset[0] == 0 and rows % side == 0)
    if q._packing == PREPARED and lines_up and not (q._is_transposed or has_several_globals):
        tiles, scale = (part.flatten(0, len(q.shape) - 2) for part in q._held)
        return q._with_parts(tiles, scale, whole)
    q = assemble(*q._standard()._held, format, q._offset, whole)
    if is_microscaled(q.format) and (has_several_globals or not lines_up):
        q = _with_fp32_scales(q)
    if not lines_up:
        return _cut_into_rows(q)
    parts = q.data.flatten(0, -2), q.scale.flatten(0, -2)
    return assemble(*parts, q.format, q._offset, q.global_scale)


def with_separate_rows(q: QTensor) -> QTensor:
    """As one standard matrix, in which each row has bytes and block scales of its own."""
    q = flattened(q)._standard()
    if block_of(q.format)[0] == 1:
        return q
    return _cut_into_rows(_with_fp32_scales(q) if is_microscaled(q.format) else q)


def _cut_into_rows(q: QTensor) -> QTensor:
    """For FP32 scales, of which each row gets a copy."""
    assert q.format.scale is not None
    rows, side = q.shape[-2], block_of(q.format)[0]
    if side == WHOLE:
        scale = q.scale.expand(*q.shape[:-1], -1)
    else:
        scale = q.scale.index_select(
            -2, block_indices(slice(0, rows), side, q._offset[0], q.device)
        )
    format = scaled_format(q.format.element, 1, q.format.scale.block[1])
    return assemble(q.data.flatten(0, -2), scale.flatten(0, -2), format, (0, q._offset[1]))


def _with_fp32_scales(q: QTensor) -> QTensor:
    """A microscaled tensor as FP8 codes and FP32 scales, which a global scale is folded into."""
    assert q.format.scale is not None
    scale, data, element = scale_values(q.scale), q.data, q.format.element
    if q.global_scale is not None:
        scale = scale * q.global_scale[..., None, None]
    if element == "e2m1":
        element, whole = "e4m3", (slice(0, size) for size in q.shape[-2:])
        data = decode_e2m1(q._codes(*whole)).to(torch.float8_e4m3fn)
    return assemble(data, scale, scaled_format(element, *q.format.scale.block), q._offset)
