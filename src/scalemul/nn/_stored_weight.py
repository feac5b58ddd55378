"""A quantized weight as entries of a state dict. Every later release must read what this writes.

The header is a tensor of JSON bytes, because safetensors keeps neither a state dict's metadata
nor any value that is not a tensor.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.json_text import parse_json
from scalemul._formats.tensor_format import (
    TensorFormat,
    block_of,
    has_global_scale,
    is_microscaled,
    spelled_out,
    stored_shape,
    twin_of,
)
from scalemul._qtensor import PREPARED, QTensor, assemble, refuse_non_finite_codes, scale_shape
from scalemul._qtensor.repacked import PreparedQTensor, from_held, unpacked_codes, unpacked_scales
from scalemul._qtensor.scales import refuse_signed_scales
from scalemul._qtensor.write_through import WriteThrough, plain, writing_through

VERSION = 1
DATA, SCALE, HEADER = "weight_data", "weight_scale", "weight_format"
GLOBAL_SCALE = "weight_global_scale"
PARTS = (DATA, SCALE, GLOBAL_SCALE)
INTEGERS = {1: torch.uint8, 4: torch.int32}
MAX_TEXT_BYTES = 4096
_SOURCE = "_prepared_source"

Offset = tuple[int, int]


def to_parts(weight: QTensor) -> dict[str, Tensor]:
    """Integer views of the weight, which no cast of a module's floating-point tensors touches."""
    return {name: as_integers(part) for name, part in zip(PARTS, weight._parts, strict=False)}


def as_integers(part: Tensor) -> Tensor:
    return part.view(INTEGERS[part.itemsize])


def zeros(shape: tuple[int, ...], format: TensorFormat, device: torch.device) -> QTensor:
    """Its codes take no memory, so a holder's copy of them is the only one."""
    assert format.scale is not None
    code = torch.zeros((), dtype=torch.uint8, device=device)
    scale = code.new_zeros(scale_shape(shape, format), dtype=INTEGERS[format.scale.dtype.itemsize])
    whole = code.new_zeros(shape[:-2], dtype=torch.int32) if has_global_scale(format) else None
    codes = code.expand(stored_shape(shape, format))
    return from_parts(codes, scale, whole, format, (0, 0), len(shape))


def from_parts(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    format: TensorFormat,
    offset: Offset,
    ndim: int = 2,
) -> QTensor:
    """Each part's shape says whether it is prepared, since anyone may swap a module's buffers."""
    assert format.scale is not None
    global_scale = None if global_scale is None else global_scale.view(torch.float32)
    is_micro = is_microscaled(format)
    scale = scale if is_micro else scale.view(torch.float32)
    if data.ndim == ndim + 2:
        if scale.ndim == ndim + is_micro and offset == (0, 0):
            return from_held(PREPARED, data, scale, format, global_scale)
        data = unpacked_codes(data, format)
    if is_micro:
        is_packed = scale.ndim == ndim + 1
        scale = unpacked_scales(scale, format) if is_packed else scale.view(format.scale.dtype)
    return assemble(data.view(format.dtype), scale, format, offset, global_scale)


def standard_parts(held: Mapping[str, Tensor], weight: QTensor) -> dict[str, Tensor]:
    """Standard copies of the buffers that are prepared. Writes to them reach the buffers."""
    if held[DATA].ndim == (scale := held[SCALE]).ndim == len(weight.shape):
        if scale.is_contiguous():
            return {}
        # FP32 scales keep their order if only the codes are swapped.
        return {SCALE: writing_through(scale.contiguous, scale.copy_)}
    try:
        data, scale = weight.data, weight.scale
    except torch.OutOfMemoryError:  # a model that fills its GPU can still be saved
        assert isinstance(weight, PreparedQTensor)
        data, scale = weight._data_on(torch.device("cpu")), weight._scale_on(torch.device("cpu"))
    parts = {DATA: as_integers(data), SCALE: as_integers(scale)}
    if isinstance(parts[DATA], WriteThrough):
        vars(parts[DATA])[_SOURCE] = weight
    return parts


def prepared_source(state: Mapping[str, Any], prefix: str, weight: QTensor) -> QTensor | None:
    """The buffers that `standard_parts` copied these entries from, if they still hold `weight`."""
    source = getattr(state[prefix + DATA], _SOURCE, None)
    if source is None or (source.format, source.device) != (weight.format, weight.device):
        return None
    pairs = zip(to_parts(source._standard()).values(), to_parts(weight).values(), strict=True)
    return source if weight._offset == (0, 0) and all(torch.equal(*p) for p in pairs) else None


def header_of(weight: QTensor) -> Tensor:
    fields = {"version": VERSION, **_layout_of(weight), "offset": list(weight._offset)}
    return text_as_tensor(json.dumps(fields))


def text_as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def read_text(state: Mapping[str, Any], key: str) -> str:
    codes = read_tensor(state, key, None, torch.uint8)
    if codes.numel() > MAX_TEXT_BYTES:
        raise CheckpointError(f"{key} has {codes.numel()} bytes; expected at most {MAX_TEXT_BYTES}")
    if codes.is_meta:
        raise CheckpointError(f"{key} cannot be read on the meta device; expected its text")
    return bytes(codes.flatten().tolist()).decode(errors="replace")


def read_weight(state: Mapping[str, Any], prefix: str, like: QTensor, or_twin: bool) -> QTensor:
    """The weight stored under `prefix`, which must have the format and shape of `like`.

    With `or_twin` its element may be the OCP or fnuz twin of `like`'s, and stays as it was stored.
    """
    format, offset = read_header(state, prefix + HEADER, like, or_twin)
    assert format.scale is not None
    wanted = {
        DATA: (stored_shape(like.shape, format), torch.uint8),
        SCALE: (scale_shape(like.shape, format, offset), INTEGERS[format.scale.dtype.itemsize]),
    } | ({GLOBAL_SCALE: (like.shape[:-2], torch.int32)} if has_global_scale(format) else {})
    known = {prefix + name for name in (*wanted, HEADER)}
    for key in state:
        if key.startswith(prefix + "weight") and key not in known:
            raise CheckpointError(f"{key} has no use in {like.format}; expected {sorted(known)}")
    parts = {name: read_tensor(state, prefix + name, *each) for name, each in wanted.items()}
    for name, part in parts.items():
        if part.device != (device := parts[DATA].device):
            raise CheckpointError(f"{prefix}{name} is on {part.device}; expected {device}")
    held = parts[DATA], parts[SCALE], parts.get(GLOBAL_SCALE)
    weight = from_parts(*held, format, offset, len(like.shape))
    try:
        refuse_non_finite_codes(weight, prefix + DATA)
        if has_global_scale(format):
            refuse_signed_scales(weight.scale, prefix + SCALE)
    except FormatError as error:
        raise CheckpointError(str(error)) from None
    return weight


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
