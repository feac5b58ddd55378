"""A quantized weight as entries of a state dict. Every later release must read what this writes.

The header is a tensor of JSON bytes, because safetensors keeps neither a state dict's metadata
nor any value that is not a tensor.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.tensor_format import TensorFormat, block_of, spelled_out, twin_of
from scalemul._qtensor import QTensor, assemble, refuse_non_finite_codes, scale_shape

VERSION = 1
DATA, SCALE, HEADER = "weight_data", "weight_scale", "weight_format"
PART_DTYPES = {DATA: torch.uint8, SCALE: torch.int32}

Offset = tuple[int, int]


def to_parts(weight: QTensor) -> dict[str, Tensor]:
    """Integer views of the weight, which no cast of a module's floating-point tensors touches."""
    return {DATA: weight.data.view(PART_DTYPES[DATA]), SCALE: weight.scale.view(PART_DTYPES[SCALE])}


def from_parts(data: Tensor, scale: Tensor, format: TensorFormat, offset: Offset) -> QTensor:
    return assemble(data.view(format.dtype), scale.view(torch.float32), format, offset)


def header_of(weight: QTensor) -> Tensor:
    fields = {"version": VERSION, **_layout_of(weight), "offset": list(weight._offset)}
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8, device="cpu")


def read_weight(state: Mapping[str, Any], prefix: str, like: QTensor, or_twin: bool) -> QTensor:
    """The weight stored under `prefix`, which must have the format and shape of `like`.

    With `or_twin` its element may be the OCP or fnuz twin of `like`'s, and stays as it was stored.
    """
    format, offset = _read_header(state, prefix + HEADER, like, or_twin)
    known = {prefix + name for name in (DATA, SCALE, HEADER)}
    for key in state:
        if key.startswith(prefix + "weight") and key not in known:
            raise CheckpointError(f"{key} has no use in {like.format}; expected {sorted(known)}")
    data = read_tensor(state, prefix + DATA, like.shape, PART_DTYPES[DATA])
    fits = scale_shape(like.shape, like.format, offset)
    scale = read_tensor(state, prefix + SCALE, fits, PART_DTYPES[SCALE])
    if scale.device != data.device:
        raise CheckpointError(f"{prefix}{SCALE} is on {scale.device}; expected {data.device}")
    weight = from_parts(data, scale, format, offset)
    try:
        refuse_non_finite_codes(weight, prefix + DATA)
    except FormatError as error:
        raise CheckpointError(str(error)) from None
    return weight


def as_twin(weight: QTensor, prefix: str) -> QTensor:
    try:
        return weight.to(twin_of(weight.format).dtype)
    except FormatError as error:
        raise CheckpointError(
            f"{prefix}{DATA}: {error}: load it with assign=True, or into a layer whose format is "
            f"{spelled_out(weight.format)!r}"
        ) from None


def read_tensor(
    state: Mapping[str, Any], key: str, shape: tuple[int, ...] | None, dtype: torch.dtype | None
) -> Tensor:
    """The tensor at `key`. None stands for any shape or dtype."""
    if key not in state:
        raise CheckpointError(f"{key} is missing; expected it with the rest of its layer")
    value = state[key]
    if not isinstance(value, Tensor):
        raise CheckpointError(f"{key} is a {type(value).__name__}; expected a torch.Tensor")
    if dtype not in (None, value.dtype):
        raise CheckpointError(f"{key} has dtype {value.dtype}; expected {dtype}")
    if shape is not None and value.shape != shape:
        raise CheckpointError(f"{key} has shape {list(value.shape)}; expected {list(shape)}")
    return value


def _layout_of(weight: QTensor) -> dict[str, Any]:
    """Spelled out, so that a format needs no name and a new one needs no new version."""
    return {
        "element": weight.format.element,
        "block": [None if side == WHOLE else side for side in block_of(weight.format)],
        "scale": "fp32",
        "shape": list(weight.shape),
    }


def _read_header(
    state: Mapping[str, Any], key: str, like: QTensor, or_twin: bool
) -> tuple[TensorFormat, Offset]:
    header = read_tensor(state, key, None, torch.uint8)
    try:
        fields = dict(json.loads(bytes(header.flatten().tolist())))
    except (ValueError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{key} cannot be read ({error}); expected a JSON object") from None

    version = fields.pop("version", None)
    if version != VERSION:
        hint = ". Upgrade scalemul to load it" * (isinstance(version, int) and version > VERSION)
        raise CheckpointError(f"{key} has version {version!r}; expected {VERSION}{hint}")
    is_twin = or_twin and fields.get("element") == twin_of(like.format).element
    format = twin_of(like.format) if is_twin else like.format
    for name, expected in (_layout_of(like) | {"element": format.element}).items():
        if (found := fields.pop(name, None)) != expected:
            raise CheckpointError(
                f"{key} has {name} {found!r}; expected {expected!r} for this {like.format} layer"
            )
    offset = fields.pop("offset", None)
    # A block that spans an axis starts where the weight does.
    rows, columns = (1 if side == WHOLE else side for side in block_of(like.format))
    if fields:  # a field that is not understood may change what the bytes mean
        raise CheckpointError(f"{key} has {sorted(fields)}; expected no such field")
    match offset:
        case [int(row), int(column)] if 0 <= row < rows and 0 <= column < columns:
            return format, (row, column)
    raise CheckpointError(f"{key} has offset {offset!r}; expected one within {rows}x{columns}")
