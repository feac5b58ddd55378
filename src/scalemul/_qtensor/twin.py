"""The same values in an FP8 element's OCP or fnuz twin."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from scalemul._formats.fp8 import FP8_ELEMENTS, relabelled
from scalemul._formats.tensor_format import twin_of
from scalemul._qtensor.checks import refuse_any
from scalemul._qtensor.grid import blocks_with, row_slices, spread

if TYPE_CHECKING:
    from scalemul._qtensor.tensor import QTensor


def twin_parts(q: "QTensor") -> tuple[Tensor, Tensor]:
    """A block keeps its bytes and has its scale doubled or halved, or else the other way round.

    The first fails only for fnuz codes above the OCP element's largest, and at the ends of FP32.
    The second fails for codes that the twin is too coarse or too short for.
    """
    element, format = FP8_ELEMENTS[q.format.element], twin_of(q.format)
    twin, factor = FP8_ELEMENTS[format.element], 0.5 if element.is_fnuz else 2.0
    moved = q.scale * factor
    recast = q.scale.isfinite() & (
        (moved / factor != q.scale)
        | blocks_with(q, lambda codes: twin.is_not_finite(relabelled(codes, element)))
    )
    inexact = blocks_with(q, lambda codes: codes.float().to(twin.dtype).float() != codes.float())
    refuse_any(
        (recast & inexact).sum(),
        f"{format.element} cannot hold every value of this {q.format.element} tensor",
        "blocks; expected no block with both the largest codes and the finest. It works as a "
        "weight on every card as it is",
    )
    data = torch.empty_like(q.data, dtype=torch.uint8)
    for rows in row_slices(q.shape):
        codes = q.data[..., rows, :]
        same_values = codes.float().to(twin.dtype).view(torch.uint8)
        same_bytes = relabelled(codes, element).view(torch.uint8)
        data[..., rows, :] = torch.where(spread(recast, q, rows), same_values, same_bytes)
    return data.view(twin.dtype), torch.where(recast, q.scale, moved)
