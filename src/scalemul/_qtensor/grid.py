"""Which scale belongs to which element, worked out a slice of rows at a time."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scalemul._formats.blocks import WHOLE, block_count, block_indices, block_spans
from scalemul._formats.tensor_format import TensorFormat, block_of, scaled_format

if TYPE_CHECKING:
    from scalemul._qtensor.tensor import QTensor

# Work on a whole weight goes in slices of about this many elements, to bound its temporaries.
SLICE_ELEMENTS = 1 << 22


def with_fixed_sides(format: TensorFormat) -> TensorFormat:
    """torch.compile can make the sides symbolic. Checking a format of such sides never ends."""
    if not torch.compiler.is_compiling():
        return format
    assert format.scale is not None
    rows, columns = (None if side is None else operator.index(side) for side in format.scale.block)
    return scaled_format(format.element, rows, columns, format.scale.element)


def scale_shape(
    shape: tuple[int, ...], format: TensorFormat, offset: tuple[int, int] = (0, 0)
) -> tuple[int, ...]:
    rows, columns = block_of(format)
    return (
        *shape[:-2],
        block_count(shape[-2], rows, offset[0]),
        block_count(shape[-1], columns, offset[1]),
    )


def row_slices(shape: torch.Size, multiple: int = 1, at_most: int = WHOLE) -> list[slice]:
    """Slices of about SLICE_ELEMENTS, or `at_most` if less, each a multiple of `multiple` rows."""
    if torch.compiler.is_compiling():  # it fuses the temporaries away, and a loop would fix M
        return [slice(0, shape[-2])]
    row_elements = max(1, shape[:-2].numel() * shape[-1])
    rows = max(1, min(SLICE_ELEMENTS, at_most) // row_elements // multiple) * multiple
    return list(block_spans(shape[-2], rows))


def _blocks_of(q: "QTensor", rows: slice) -> tuple[Tensor, Tensor]:
    """The block of each of `rows`, and of each column."""
    sides = block_of(q.format)
    down = block_indices(rows, sides[0], q._offset[0], q.device)
    return down, block_indices(slice(0, q.shape[-1]), sides[1], q._offset[1], q.device)


def spread(per_block: Tensor, q: "QTensor", rows: slice) -> Tensor:
    """For each element in `rows`, its block's entry. An axis that one block spans broadcasts."""
    for dim, side, blocks in zip((-2, -1), block_of(q.format), _blocks_of(q, rows), strict=True):
        if side != WHOLE:
            per_block = per_block.index_select(dim, blocks)
    return per_block


def blocks_with(q: "QTensor", test: Callable[[Tensor], Tensor]) -> Tensor:
    """Whether each block has a code that passes `test`."""
    counts = q.scale.new_zeros(q.scale.shape)
    for rows in row_slices(q.shape):
        down, across = _blocks_of(q, rows)
        found = test(q.data[..., rows, :]).float()
        by_row = found.new_zeros((*found.shape[:-1], counts.shape[-1]))
        counts.index_add_(-2, down, by_row.index_add_(-1, across, found))
    return counts > 0
