"""A state dict of scalemul's own modules, as safetensors or transformers stores one.

It has no quantization_config: each layer describes itself in small tensors of text.
"""

from dataclasses import replace

import torch

from scalemul._checkpoints.dialects.dialect import Dialect
from scalemul._checkpoints.layer import Layer, Scheme, checked_layer, shape_of
from scalemul._checkpoints.parts import Naming, Parts
from scalemul._checkpoints.settings import parse_settings
from scalemul._checkpoints.tensor_file import Stored
from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.tensor_format import ScaleFormat, TensorFormat
from scalemul._ops.act import act_name
from scalemul.nn import _input_scale
from scalemul.nn import _stored_weight as stored
from scalemul.nn._state_entries import MAX_TEXT_BYTES
from scalemul.nn._weight_header import VERSION, read_header

OWN_NAMING = Naming(
    f".{stored.DATA}",
    (f".{stored.SCALE}",),
    global_scale=(f".{stored.GLOBAL_SCALE}",),
    input_scale=(f".{_input_scale.INPUT_SCALE}",),
    texts=(f".{stored.HEADER}", f".{_input_scale.INPUT_FORMAT}"),
)


class Own(Dialect):
    name = "scalemul"
    namings = (OWN_NAMING,)

    def scheme(self, parts: Parts) -> Scheme:
        header, input_format = (_text(parts, suffix) for suffix in OWN_NAMING.texts)
        if header is None:
            raise parts.data.error(
                "has no format", f"{parts.module}{OWN_NAMING.texts[0]} beside it"
            )
        format = _format(header)
        like = stored.zeros(shape_of(parts, format), format, torch.device("meta"))
        try:
            _, offset = read_header({header.name: header.read()}, header.name, like, False)
        except CheckpointError as error:
            raise CheckpointError(f"{header.file.path}: {error}") from None
        act = None if input_format is None else _act(input_format)
        return Scheme(format, act, act is not None, offset)

    def layer(self, parts: Parts, is_transposed: bool) -> Layer:
        scheme = self.scheme(parts)
        assert scheme.format.scale is not None
        typed = replace(
            parts,
            data=_viewed(parts.data, scheme.format.dtype),
            scale=_viewed(parts.scale, scheme.format.scale.dtype),
            global_scale=parts.global_scale and _viewed(parts.global_scale, torch.float32),
            input_scale=parts.input_scale and _viewed(parts.input_scale, torch.float32),
        )
        return checked_layer(typed, scheme)


def _viewed(part: Stored, dtype: torch.dtype) -> Stored:
    """Modules hold every part as integers."""
    if part.dtype != (integers := stored.INTEGERS[dtype.itemsize]):
        raise part.error(f"has dtype {part.dtype}", str(integers))
    return replace(part, dtype=dtype)


def _text(parts: Parts, suffix: str) -> Stored | None:
    found = next((part for part in parts.texts if f".{part.name}".endswith(suffix)), None)
    if found and found.nbytes > MAX_TEXT_BYTES:
        raise found.error(f"has {found.nbytes} bytes", f"at most {MAX_TEXT_BYTES}")
    return found and _viewed(found, torch.uint8)


def _format(header: Stored) -> TensorFormat:
    fields = parse_settings(header.read().numpy().tobytes(), header.file.path, header.name)
    fields.check_version(VERSION)
    try:
        scale = ScaleFormat(tuple(fields.get("block", list, [])), fields.get("scale", str, ""))
        return TensorFormat(fields.get("element", str, ""), scale)
    except FormatError as error:
        raise CheckpointError(f"{header.file.path}: {header.name}: {error}") from None


def _act(part: Stored) -> str:
    act = part.read().numpy().tobytes().decode(errors="replace")
    try:
        _input_scale.checked(1.0, act_name(act), ())
    except FormatError as error:
        raise CheckpointError(f"{part.file.path}: {part.name}: {error}") from None
    return act
