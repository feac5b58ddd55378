"""One tensor of a checkpoint, as its headers and config describe it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from scalemul._formats.tensor_format import TensorFormat


@dataclass(frozen=True)
class Entry:
    """A dense tensor, or a quantized weight together with its scales."""

    name: str
    file: Path
    shape: tuple[int, ...]  # of the values: [N, K] or [E, N, K] if quantized
    dtype: torch.dtype  # as stored
    nbytes: int  # as stored, scales included
    format: TensorFormat | None = None  # None if dense
    act: str | None = None  # what the producer quantizes the layer's input to; None is weight-only
    is_static: bool = False  # that input has a stored scale
