"""The layout of a prepared weight, and its inverse.

Exported programs store it as "prepared-1", which every later release must read. Another layout
needs another name in `_ops/op_arguments.py`, beside this one.

Codes lie in tiles of 16 rows by 16 bytes. Within a row's 16 bytes, word t holds the pairs of codes
that lane t of a quad gives a matrix instruction, so that one `ldmatrix` deals them out:

    8 bits   pair j = codes 8j + 2t and 8j + 2t + 1, in bytes 2j and 2j + 1, for j < 2
    4 bits   the same for j < 4, with their bits where a rotation and a mask make two BF16 of them

Byte scales lie as [N / 16][K / 32][8 quads][scales in 32 of K][the quad's two rows, 8 apart].
A stack holds its matrices one after another, each in this layout.
"""

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat, block_of, values_per_byte
from scalemul._formats.tiles import TILE_SIDE, as_matrix, as_tiles

SCALE_TILE_K = 32

# For each 4-bit pair, how far right the word turns to bring each bit of its two codes to its place
# in BF16. No four turns of one mask cover a word, so the last pair takes two. See codes.cuh.
_PLACES = (6, 7, 8, 15)
_TURNS = ((0, 0, 0, 0), (4, 4, 4, 4), (26, 26, 26, 26), (30, 6, 6, 6))


def bit_moves() -> dict[int, int]:
    """For each turn to the left, the bits of a standard word that it takes to their place."""
    masks: dict[int, int] = {}
    for bit in range(32):
        pair, half, nth = bit // 8, bit // 4 % 2, bit % 4
        turn = (_PLACES[nth] + 16 * half + _TURNS[pair][nth] - bit) % 32
        masks[turn] = masks.get(turn, 0) | 1 << bit
    return {turn: mask - (mask >> 31 << 32) for turn, mask in masks.items()}  # as int32


_BIT_MOVES = bit_moves()  # torch.compile warns of a cached function


def _turned(words: Tensor, turn: int) -> Tensor:
    return words << turn | (words >> 32 - turn) & (1 << turn) - 1 if turn else words


def _with_bits_moved(rows: Tensor, is_inverse: bool) -> Tensor:
    words = rows.view(torch.int32)
    moved = torch.zeros_like(words)
    for turn, mask in _BIT_MOVES.items():
        moved |= _turned(words, -turn % 32) & mask if is_inverse else _turned(words & mask, turn)
    return moved.view(torch.uint8)


def _pairs_in_word(format: TensorFormat) -> int:
    return 2 * values_per_byte(format)


def pack_codes(data: Tensor, format: TensorFormat) -> Tensor:
    """[N, bytes] as uint8 [N / 16, bytes / 16, 16, 16]."""
    tiles = as_tiles(data.view(torch.uint8))
    by_lane = tiles.unflatten(-1, (_pairs_in_word(format), 4, -1)).transpose(-3, -2)
    words = by_lane.contiguous().view(tiles.shape)
    return _with_bits_moved(words, False) if format.element == "e2m1" else words


def unpack_codes(tiles: Tensor, format: TensorFormat) -> Tensor:
    words = _with_bits_moved(tiles, True) if format.element == "e2m1" else tiles
    in_order = words.unflatten(-1, (4, _pairs_in_word(format), -1)).transpose(-3, -2).flatten(-3)
    return as_matrix(in_order).view(format.dtype)


def pack_scales(scale: Tensor, format: TensorFormat) -> Tensor:
    """Byte scales [..., N, blocks] as uint8 [..., N / 16, K / 32, 16 or 32]."""
    count = SCALE_TILE_K // block_of(format)[1]
    cut = scale.view(torch.uint8).unflatten(-1, (-1, count))
    cut = cut.unflatten(-3, (-1, 2, TILE_SIDE // 2))
    return cut.movedim((-4, -2), (-1, -4)).contiguous().flatten(-3)


def unpack_scales(tiles: Tensor, format: TensorFormat) -> Tensor:
    assert format.scale is not None
    cut = tiles.unflatten(-1, (TILE_SIDE // 2, -1, 2)).movedim((-1, -4), (-4, -2))
    return cut.contiguous().flatten(-2).flatten(-4, -2).view(format.scale.dtype)
