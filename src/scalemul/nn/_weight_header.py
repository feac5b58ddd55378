"""The entry that describes a stored weight. Every later release must read what this writes.

It is a tensor of JSON bytes, because safetensors keeps neither a state dict's metadata nor any
value that is not a tensor.
"""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from scalemul._errors import CheckpointError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.json_text import parse_json
from scalemul._formats.tensor_format import TensorFormat, block_of, has_global_scale, twin_of
from scalemul._qtensor import QTensor
from scalemul.nn._state_entries import read_text, text_as_tensor

VERSION = 1

Offset = tuple[int, int]


def header_of(weight: QTensor) -> Tensor:
    fields = {"version": VERSION, **_layout_of(weight), "offset": list(weight._offset)}
    return text_as_tensor(json.dumps(fields))


def read_header(
    state: Mapping[str, Any], key: str, like: QTensor, or_twin: bool
) -> tuple[TensorFormat, Offset]:
    try:
        fields = dict(parse_json(read_text(state, key)))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{key} cannot be read ({error}); expected a JSON object") from None

    version = fields.pop("version", None)
    if version != VERSION:
        hint = ". Upgrade scalemul to load it" * (isinstance(version, int) and version > VERSION)
        raise CheckpointError(f"{key} has version {version!r:.80}; expected {VERSION}{hint}")
    is_twin = or_twin and fields.get("element") == twin_of(like.format).element
    format = twin_of(like.format) if is_twin else like.format
    for name, expected in (_layout_of(like) | {"element": format.element}).items():
        if (found := fields.pop(name, None)) != expected:
            raise CheckpointError(
                f"{key} has {name} {found!r:.80}; expected {expected!r} for this "
                f"{like.format} layer"
            )
    offset = fields.pop("offset", None)
    # A block that spans an axis starts where the weight does.
    rows, columns = (1 if side == WHOLE else side for side in block_of(like.format))
    if fields:  # a field that is not understood may change what the bytes mean
        raise CheckpointError(f"{key} has {sorted(map(str, fields))!r:.80}; expected no such field")
    match offset:
        case [int(row), int(column)] if 0 <= row < rows and 0 <= column < columns:
            if format.element == "e2m1" and (row + column) % 2:
                raise CheckpointError(f"{key} has offset {offset!r}; expected a byte's start")
            return format, (row, column)
    raise CheckpointError(f"{key} has offset {offset!r:.80}; expected one within {rows}x{columns}")


def _layout_of(weight: QTensor) -> dict[str, Any]:
    """Spelled out, so that a format needs no name and a new one needs no new version."""
    assert weight.format.scale is not None
    return {
        "element": weight.format.element,
        "block": [None if side == WHOLE else side for side in block_of(weight.format)],
        "scale": weight.format.scale.element,
        **({"global_scale": "fp32"} if has_global_scale(weight.format) else {}),
        "shape": list(weight.shape),
    }
