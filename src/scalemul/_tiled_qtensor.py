"""A weight that is stored as contiguous 16x16 tiles, as AITER preshuffles it.

Only a product's `b` can be one, and users never hold it.
"""

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import TensorFormat
from scalemul._formats.tiles import TILE_SIDE, as_matrix
from scalemul._qtensor import QTensor, _fill, assemble


class TiledQTensor(QTensor):
    """`data` is [N / 16, K / 16, 16, 16], and only its first stride is free."""

    def __init__(
        self, data: Tensor, scale: Tensor, format: TensorFormat, offset: tuple[int, int] = (0, 0)
    ) -> None:
        _fill(self, data, scale, format, offset)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.data.shape[0] * TILE_SIDE, self.data.shape[1] * TILE_SIDE))

    def narrow(self, dim: int, start: int, length: int) -> "TiledQTensor":
        """A view of whole tiles."""
        assert start % TILE_SIDE == length % TILE_SIDE == 0
        stand_in = self.data.as_strided(self.shape, (0, 0))  # to have the scales narrowed
        q = assemble(stand_in, self.scale, self.format, self._offset).narrow(dim, start, length)
        data = self.data.narrow(dim % 2, start // TILE_SIDE, length // TILE_SIDE)
        return TiledQTensor(data, q.scale, self.format, q._offset)

    def _codes(self, rows: slice, columns: slice) -> Tensor:
        (down, kept_rows), (across, kept_columns) = _tiles_over(rows), _tiles_over(columns)
        return as_matrix(self.data[down, across])[kept_rows, kept_columns]


def _tiles_over(span: slice) -> tuple[slice, slice]:
    """The tiles that hold `span`, and where it lies within them."""
    first = span.start // TILE_SIDE
    within = slice(span.start - first * TILE_SIDE, span.stop - first * TILE_SIDE)
    return slice(first, ceil_div(span.stop, TILE_SIDE)), within
