"""A quantized weight as a state dict's entries. Every later release must read what this writes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.tensor_format import (
    TensorFormat,
    has_global_scale,
    is_microscaled,
    spelled_out,
    stored_shape,
    twin_of,
)
from scalemul._qtensor import PREPARED, QTensor, assemble, refuse_non_finite_codes, scale_shape
from scalemul._qtensor.repacked import PreparedQTensor, from_held
from scalemul._qtensor.scales import refuse_signed_scales
from scalemul._qtensor.tile_packing import unpacked_codes, unpacked_scales
from scalemul._qtensor.write_through import WriteThrough, writing_through
from scalemul.nn._state_entries import read_tensor
from scalemul.nn._weight_header import Offset, read_header

DATA, SCALE, HEADER = "weight_data", "weight_scale", "weight_format"
GLOBAL_SCALE = "weight_global_scale"
PARTS = (DATA, SCALE, GLOBAL_SCALE)
INTEGERS = {1: torch.uint8, 4: torch.int32}
_SOURCE = "_prepared_source"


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


def as_twin(weight: QTensor, prefix: str) -> QTensor:
    try:
        return weight.to(twin_of(weight.format).dtype)
    except FormatError as error:
        raise CheckpointError(
            f"{prefix}{DATA}: {error}: load it with assign=True, or into a layer whose format is "
            f"{spelled_out(weight.format)!r}"
        ) from None
