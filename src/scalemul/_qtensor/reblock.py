"""The same codes and values under another grid of FP32 scales."""

import torch

from scalemul._formats.blocks import WHOLE, block_count
from scalemul._formats.tensor_format import TensorFormat, block_of, scaled_format
from scalemul._qtensor.tensor import QTensor, assemble


def reblocked(q: QTensor, format: TensorFormat) -> QTensor:
    """Each new block starts at element (0, 0) of `q`, and takes the scale of its first element.

    That is exact if no new block meets two different scales. `format` has `q`'s element.
    """
    if format == q.format and q._offset == (0, 0):
        return q
    q = q._standard()
    scale = q.scale
    sides = zip((-2, -1), block_of(q.format), block_of(format), q._offset, strict=True)
    for dim, old, new, offset in sides:
        firsts = torch.arange(block_count(q.shape[dim], new), device=q.device)
        scale = scale.index_select(dim, (firsts * (0 if new == WHOLE else new) + offset) // old)
    return assemble(q.data, scale, format)


def by_rows(format: TensorFormat) -> TensorFormat:
    """Blocks of one row, under which rows can be cut apart, joined and reordered."""
    assert format.scale is not None
    return scaled_format(format.element, 1, format.scale.block[1], format.scale.element)
