"""Reads a layer's parts into a QTensor, and refuses values that would make it silently wrong."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from scalemul._checkpoints.exact_scales import multiplier_for
from scalemul._checkpoints.layer import Layer
from scalemul._checkpoints.tensor_file import Stored
from scalemul._errors import CheckpointError, FormatError
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import stored_shape
from scalemul._qtensor import QTensor, assemble, refuse_non_finite_codes, scale_shape
from scalemul._qtensor.scales import in_scale_type


def read_weight(
    layer: Layer, device: torch.device, index: int | None, multipliers: Mapping[str, float]
) -> QTensor:
    """`index` picks one matrix of a stack."""
    parts, format = layer.parts, layer.entry.format
    assert format is not None
    for zero_point in parts.zero_points:
        _check_zero(zero_point)
    shape = layer.shape if index is None else layer.shape[1:]
    scale, global_scale = _read_scale(layer, shape, index), None
    if parts.global_scale is not None:
        global_scale = read_factors(layer, parts.global_scale, multipliers)
        if global_scale.ndim and index is not None:
            global_scale = global_scale[index].clone()
    data = _read_codes(layer, shape, index)
    if layer.is_transposed:
        data, scale = data.mT.contiguous(), scale.mT.contiguous()
    weight = assemble(data.view(format.dtype), scale, format, layer.offset, global_scale)
    try:
        if _has_non_finite_code(data, format.element):
            refuse_non_finite_codes(weight, parts.data.name)
    except FormatError as error:
        raise CheckpointError(f"{parts.data.file.path}: {error}") from None
    return weight.to(device)


def read_factors(layer: Layer, part: Stored, multipliers: Mapping[str, float]) -> Tensor:
    """A global or input scale as FP32 multipliers: one number, or one for each matrix."""
    stored = part.read().flatten().tolist()
    divides = f".{part.name}".endswith(layer.parts.naming.divisors)
    for value in stored:
        if not 0 < value < math.inf:
            raise part.error(f"holds {value}", "a positive, finite scale")
    # Rounding a double's quotient again to FP32 gives the correctly rounded one.
    values = [multiplier_for(v, multipliers.get(part.name)) for v in stored] if divides else stored
    factors = torch.tensor(values, dtype=torch.float32, device="cpu")
    if not factors.isfinite().all():
        raise part.error(f"holds {min(stored)}", "a divisor whose reciprocal FP32 can hold")
    return factors.reshape(()) if len(stored) == 1 else factors


def _read_codes(layer: Layer, shape: tuple[int, ...], index: int | None) -> Tensor:
    """As bytes."""
    part = layer.parts.data
    data = part.read(index).view(torch.uint8)
    if part.dtype == torch.int32:  # four to a word from the low byte up, each plus 128
        return data.bitwise_xor_(0x80)[..., : shape[-1]].contiguous()
    return data.view(stored_shape(shape, layer.format))


def _read_scale(layer: Layer, shape: tuple[int, ...], index: int | None) -> Tensor:
    part, fits = layer.parts.scale, scale_shape(shape, layer.format, layer.offset)
    if math.prod(part.shape) == 1:
        scale = part.read().reshape(()).expand(fits).contiguous()
    else:
        scale = part.read(index).view(fits)
    try:
        scale = in_scale_type(scale, scale.device, layer.format)
    except FormatError as error:
        fault = str(error).removeprefix("scale")
        raise CheckpointError(f"{part.file.path}: {part.name}{fault}") from None
    if count := _count_not_finite(scale):
        raise part.error(f"holds NaN or Inf in {count} of its entries", "finite scales")
    return scale


def _has_non_finite_code(data: Tensor, element: str) -> bool:
    """Such codes end the range of signed or of unsigned bytes, which is far faster to find."""
    if element not in FP8_ELEMENTS or not data.numel():
        return False
    signed, kind = data.view(torch.int8), FP8_ELEMENTS[element]
    ends = torch.stack([end.view(torch.uint8) for end in (data.max(), signed.min(), signed.max())])
    return bool(kind.is_not_finite(ends.view(kind.dtype)).any())


def _count_not_finite(scale: Tensor) -> int:
    if scale.itemsize > 1:
        return int((~scale.isfinite()).count_nonzero())
    # Each NaN has all its bits set but for a sign, and bytes need no wide copy.
    codes = scale.view(torch.uint8)
    signed = codes | 0x80 if scale.dtype == torch.float8_e4m3fn else codes
    return int((signed == 0xFF).count_nonzero())


def _check_zero(part: Stored) -> None:
    """Some producers store the zero points of a symmetric scheme."""
    values = part.read()
    if values.dtype == torch.float4_e2m1fn_x2:
        values = values.view(torch.uint8) & 0x77
    if (values.float() != 0).any():
        raise part.error(
            "is not all zero", "symmetric codes, since scalemul does not implement zero points"
        )
