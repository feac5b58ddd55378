"""Moves a weight's parts into and out of the prepared layout, a slice of rows at a time."""

import torch
from torch import Tensor

from scalemul._formats import fragments
from scalemul._formats.tensor_format import TensorFormat, is_microscaled
from scalemul._formats.tiles import TILE_SIDE
from scalemul._qtensor.grid import row_slices


def pack_codes_into(data: Tensor, format: TensorFormat, tiles: Tensor) -> None:
    if data.ndim > 2:  # its strides may not let it be seen as one matrix
        for g in range(len(data)):
            pack_codes_into(data[g], format, tiles[g])
        return
    for rows in row_slices(data.shape, TILE_SIDE):
        tiles[_bands(rows)] = fragments.pack_codes(data[rows], format)


def unpacked_codes(tiles: Tensor, format: TensorFormat) -> Tensor:
    *stack, bands, across = tiles.shape[:-2]
    tiles = tiles.flatten(0, -4)
    data = tiles.new_empty((tiles.shape[0] * TILE_SIDE, across * TILE_SIDE))
    for rows in row_slices(data.shape, TILE_SIDE):
        data[rows] = fragments.unpack_codes(tiles[_bands(rows)], format).view(torch.uint8)
    return data.view(*stack, bands * TILE_SIDE, across * TILE_SIDE).view(format.dtype)


def packed_scales(scale: Tensor, format: TensorFormat) -> Tensor:
    if is_microscaled(format):
        return fragments.pack_scales(scale, format)
    # Rows next to each other, so that a tile's scales are one copy.
    return scale.mT.clone(memory_format=torch.contiguous_format).mT


def unpacked_scales(held: Tensor, format: TensorFormat) -> Tensor:
    return fragments.unpack_scales(held, format) if is_microscaled(format) else held.contiguous()


def _bands(rows: slice) -> slice:
    return slice(rows.start // TILE_SIDE, rows.stop // TILE_SIDE)
