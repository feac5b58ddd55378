"""Single entries of a state dict. Each is checked, since it may come from any file."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import CheckpointError
from scalemul._qtensor.write_through import plain

MAX_TEXT_BYTES = 4096


def read_tensor(
    state: Mapping[str, Any], key: str, shape: tuple[int, ...] | None, dtype: torch.dtype | None
) -> Tensor:
    """The tensor at `key`. None stands for any shape or dtype."""
    if key not in state:
        raise CheckpointError(f"{key} is missing; expected it with the rest of its layer")
    value = plain(state[key])
    if not isinstance(value, Tensor):
        raise CheckpointError(f"{key} is a {type(value).__name__}; expected a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise CheckpointError(f"{key} is sparse or nested; expected an ordinary tensor")
    if dtype not in (None, value.dtype):
        raise CheckpointError(f"{key} has dtype {value.dtype}; expected {dtype}")
    if shape is not None and value.shape != shape:
        raise CheckpointError(f"{key} has shape {list(value.shape)}; expected {list(shape)}")
    return value


def read_text(state: Mapping[str, Any], key: str) -> str:
    codes = read_tensor(state, key, None, torch.uint8)
    if codes.numel() > MAX_TEXT_BYTES:
        raise CheckpointError(f"{key} has {codes.numel()} bytes; expected at most {MAX_TEXT_BYTES}")
    if codes.is_meta:
        raise CheckpointError(f"{key} cannot be read on the meta device; expected its text")
    return bytes(codes.flatten().tolist()).decode(errors="replace")


def text_as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def check_bias(state: Mapping[str, Any], key: str, bias: Tensor | None) -> None:
    if bias is not None:
        if not (found := read_tensor(state, key, bias.shape, None)).is_floating_point():
            raise CheckpointError(f"{key} has dtype {found.dtype}; expected floats")
    elif key in state:
        raise CheckpointError(f"{key} is given; expected none, as the layer has none")


def refuse_meta(state: Mapping[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if getattr(state.get(key), "is_meta", False):
            raise CheckpointError(f"{key} is on the meta device; expected a tensor with values")
