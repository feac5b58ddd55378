"""A matrix of bytes as contiguous 16x16 tiles."""

from torch import Tensor

TILE_SIDE = 16


def as_tiles(matrix: Tensor) -> Tensor:
    """A view of [..., N, K] as [..., N / 16, K / 16, 16, 16]. A contiguous copy is preshuffled."""
    *stack, n, k = matrix.shape
    bands = matrix.view(*stack, n // TILE_SIDE, TILE_SIDE, k // TILE_SIDE, TILE_SIDE)
    return bands.transpose(-3, -2)


def as_matrix(tiles: Tensor) -> Tensor:
    """The inverse, for one matrix."""
    return tiles.transpose(1, 2).flatten(2).flatten(0, 1)
