"""Index arithmetic for scale blocks, along one axis that may start inside its first block."""

from collections.abc import Iterator

import torch

WHOLE = 1 << 62  # the side of a block that spans its axis, however long that is


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def block_count(size: int, side: int, offset: int = 0) -> int:
    return 1 if side == WHOLE else ceil_div(size + offset, side)


def block_spans(size: int, side: int, offset: int = 0) -> Iterator[slice]:
    """The elements of each block, in order."""
    for start in range(-offset, size, side):
        yield slice(max(start, 0), min(start + side, size))


def block_indices(span: slice, side: int, offset: int, device: torch.device) -> torch.Tensor:
    """The block of each element in `span`."""
    return torch.arange(span.start + offset, span.stop + offset, device=device) // side
