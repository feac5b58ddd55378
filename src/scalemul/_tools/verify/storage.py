"""A drawn operand as a caller would store it, from the formats' definitions."""

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import is_microscaled, long_axis
from scalemul._tools.verify.codes import scale_bytes
from scalemul._tools.verify.matrix import Matrix


def stored_data(matrix: Matrix) -> Tensor:
    """4-bit codes pair up along their blocks, with the even one in the low half of a byte."""
    if matrix.format.element != "e2m1":
        return matrix.data
    codes = matrix.data
    if long_axis(matrix.format) == -1:
        return codes[..., 0::2] + 16 * codes[..., 1::2]
    return codes[..., 0::2, :] + 16 * codes[..., 1::2, :]


def stored_scale(matrix: Matrix) -> Tensor:
    assert matrix.scale is not None
    assert matrix.format.scale is not None
    if not is_microscaled(matrix.format):
        return matrix.scale
    return scale_bytes(matrix.scale, matrix.format.scale.element).view(matrix.format.scale.dtype)


def swizzled_scale(matrix: Matrix) -> Tensor:
    """In tiles of 128x4, whose columns count along the blocks."""
    scale = stored_scale(matrix)
    linear = (scale if long_axis(matrix.format) == -1 else scale.mT).view(torch.uint8)
    *stack, rows, columns = linear.shape
    down, across = ceil_div(rows, 128), ceil_div(columns, 4)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    places = 512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    tiles = linear.new_zeros(*stack, 512 * down * across)
    tiles[..., places] = linear
    return tiles.view(*stack, 128 * down, 4 * across).view(scale.dtype)
