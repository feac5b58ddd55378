"""The 128x4 layout in which Blackwell's tensor cores, and so cuBLAS, read MX and NVFP4 scales.

Scales [R, C] are padded with zeros to whole tiles of 128x4, which follow in row-major order:

    offset(r, c) = 512 * (r // 128 * ceil(C / 4) + c // 4) + r % 32 * 16 + r % 128 // 32 * 4 + c % 4

C counts along the summed axis.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE_ROWS, TILE_COLUMNS = 128, 4
SCALE_LAYOUTS = ("linear", "swizzled")


def swizzled_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    rows, columns = shape[-2:]
    return (*shape[:-2], rows + -rows % TILE_ROWS, columns + -columns % TILE_COLUMNS)


def swizzle(scale: Tensor) -> Tensor:
    """A contiguous tensor of the padded shape."""
    *stack, rows, columns = shape = swizzled_shape(scale.shape)
    padding = 0, columns - scale.shape[-1], 0, rows - scale.shape[-2]
    tiles = pad(scale.view(torch.uint8), padding).reshape(
        *stack, rows // TILE_ROWS, 4, 32, columns // TILE_COLUMNS, TILE_COLUMNS
    )
    return tiles.transpose(-4, -2).contiguous().view(shape).view(scale.dtype)


def unswizzle(swizzled: Tensor, rows: int, columns: int) -> Tensor:
    *stack, padded_rows, padded_columns = swizzled.shape
    tiles = swizzled.view(torch.uint8).reshape(
        *stack, padded_rows // TILE_ROWS, padded_columns // TILE_COLUMNS, 32, 4, TILE_COLUMNS
    )
    padded = tiles.transpose(-4, -2).reshape(swizzled.shape)
    return padded[..., :rows, :columns].view(swizzled.dtype)
