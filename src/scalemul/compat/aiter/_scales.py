"""From AITER's scales, whose blocks follow from their count, to one of our formats."""

from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE, block_count, ceil_div
from scalemul._formats.tensor_format import BLOCK_SIDES, GRANULARITIES, GROUP, Block


class Regrouping(NamedTuple):
    """The same scales for smaller blocks: each is repeated, or broadcast if it spans its axis."""

    block: Block
    repeats: tuple[int, int]
    shape: tuple[int, int]

    def apply(self, scale: Tensor) -> Tensor:
        """Never cached, since a caller may write new scales in ways that leave no trace."""
        if scale.dtype is not torch.float32:
            is_exponent = scale.dtype is torch.uint8
            scale = (scale.view(torch.float8_e8m0fnu) if is_exponent else scale).float()
        if self.repeats != (1, 1):
            spread = scale[:, None, :, None].expand(-1, self.repeats[0], -1, self.repeats[1])
            scale = spread.flatten(2).flatten(0, 1)[: self.shape[0], : self.shape[1]]
        return scale if scale.shape == self.shape else scale.expand(self.shape)


def _side(size: int, count: int) -> int:
    if count == 1:
        return WHOLE
    return 1 << (ceil_div(size, count) - 1).bit_length() if size and count else GROUP


def _block_within(rows: int, columns: int, is_for_groups: bool) -> Block:
    """A block that divides this one, and that the tuned kernels take if there is any such."""
    if columns < GROUP:
        down, across = (max(s for s in BLOCK_SIDES if s <= side) for side in (rows, columns))
        return down, across
    if columns == WHOLE and not is_for_groups and not GROUP <= rows < WHOLE:
        return GRANULARITIES["tensor" if rows == WHOLE else "row"]
    return GRANULARITIES["block" if rows >= GROUP else "group"]


def regrouping(n: int, k: int, counts: torch.Size, is_for_groups: bool) -> Regrouping:
    """`is_for_groups` says that the activations have 1x128 scales, and so w's should step alike."""
    sides = _side(n, counts[0]), _side(k, counts[1])
    if (fits := (block_count(n, sides[0]), block_count(k, sides[1]))) != tuple(counts):
        raise FormatError(
            f"w_scale has shape {list(counts)}; expected [ceil(N / bn), ceil(K / bk)] for N = {n}, "
            f"K = {k} and powers of two bn and bk, such as {list(fits)}"
        )
    block = _block_within(*sides, is_for_groups)
    rows, columns = (side or WHOLE for side in block)
    down, across = (
        1 if old == WHOLE else old // new for old, new in zip(sides, (rows, columns), strict=True)
    )
    return Regrouping(block, (down, across), (block_count(n, rows), block_count(k, columns)))
