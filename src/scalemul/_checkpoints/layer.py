"""A quantized layer: its parts, checked against its scheme as far as headers allow."""

import math
from dataclasses import dataclass

import torch

from scalemul._checkpoints.entry import Entry
from scalemul._checkpoints.parts import Parts, part_name
from scalemul._checkpoints.tensor_file import Stored
from scalemul._formats.blocks import WHOLE
from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    TensorFormat,
    block_of,
    has_global_scale,
    is_microscaled,
    long_axis,
    scaled_format,
    transposed,
    twin_of,
)
from scalemul._qtensor import scale_shape

EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)
NIBBLE_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
MAX_EXPERTS = 65_536


@dataclass(frozen=True)
class Scheme:
    """What a config says of a layer."""

    format: TensorFormat
    act: str | None = None
    is_static: bool = False
    offset: tuple[int, int] = (0, 0)  # of the first value in its block, for a shard of a weight


@dataclass(frozen=True, slots=True)
class Layer:
    entry: Entry
    parts: Parts
    format: TensorFormat  # of the matrices as they are stored
    shape: tuple[int, ...]  # likewise
    offset: tuple[int, int]
    is_transposed: bool  # they are stored as [K, N]


def checked_layer(parts: Parts, scheme: Scheme, is_transposed: bool = False) -> Layer:
    format = _format_of(parts, scheme.format)
    stored_format = transposed(format) if is_transposed else format
    stored_shape = shape_of(parts, stored_format)
    _check_scale(parts.scale, stored_shape, stored_format, scheme.offset)
    *stack, rows, columns = stored_shape
    naming, module = parts.naming, parts.module
    for part, names, is_needed, user in (
        (parts.global_scale, naming.global_scale, has_global_scale(format), f"{format} weights"),
        (parts.input_scale, naming.input_scale, scheme.is_static, _inputs(scheme)),
    ):
        if part is None and is_needed:
            wanted = part_name(module, names[0]) if names else "one"
            raise parts.data.error("lacks a scale", f"{wanted} for the config's {user}")
        if part is not None and not is_needed:
            raise part.error("is a scale that nothing uses", f"none for the config's {user}")
        if part is not None:
            _check_one_a_matrix(part, tuple(stack))
    shape = (*stack, columns, rows) if is_transposed else stored_shape
    data, nbytes = parts.data, sum(part.nbytes for part in parts.stored)
    described = (shape, data.dtype, nbytes, format, scheme.act, scheme.is_static)
    entry = Entry(part_name(module, ".weight"), data.file.path, *described)
    return Layer(entry, parts, stored_format, stored_shape, scheme.offset, is_transposed)


def shape_of(parts: Parts, format: TensorFormat) -> tuple[int, ...]:
    """Of the values as they are stored, which `format` must describe too."""
    shape = list(parts.data.shape)
    if parts.naming.has_block_axis:
        shape[-2:] = [shape[-2] * shape[-1]]
    if len(shape) not in (2, 3):
        raise parts.data.error(f"has shape {list(parts.data.shape)}", "a matrix or a stack of them")
    if len(shape) == 3 and shape[0] > MAX_EXPERTS:  # each gets a scale, even if it is empty
        raise parts.data.error(f"has {shape[0]} matrices", f"at most {MAX_EXPERTS}")
    if parts.data.dtype == torch.int32 and parts.naming.shape:
        return _unpadded(parts, [*shape[:-1], 4 * shape[-1]])
    if format.element == "e2m1":
        shape[long_axis(format)] *= 2
    return tuple(shape)


def _unpadded(parts: Parts, padded: list[int]) -> tuple[int, ...]:
    """Rows are padded to whole words, so the true K is only in a tensor of its own."""
    if (part := parts.shape) is None:
        raise parts.data.error("has no shape", f"{parts.module}{parts.naming.shape[0]} beside it")
    if part.shape != (len(padded),) or part.dtype not in (torch.int64, torch.int32):
        raise part.error(f"is {part.dtype} {list(part.shape)}", f"{len(padded)} integers")
    shape = part.read().tolist()
    if shape[:-1] != padded[:-1] or not max(padded[-1] - 3, 0) <= shape[-1] <= padded[-1]:
        raise part.error(f"is {shape}", f"{padded}, less any padding, for 8-bit codes")
    return tuple(shape)


def _format_of(parts: Parts, format: TensorFormat) -> TensorFormat:
    """Tensors tell OCP from fnuz, and exponents from other scales, where configs do not."""
    dtype = parts.data.dtype
    if parts.naming.shape and format.element == "int8":
        allowed: tuple[torch.dtype, ...] = (torch.int32,)
    elif format.element == "e2m1":
        allowed = NIBBLE_PAIRS
    else:
        allowed = (format.dtype, twin_of(format).dtype)
    if dtype not in allowed:
        raise parts.data.error(f"has dtype {dtype}", f"{allowed[0]} for the config's {format}")
    if dtype == twin_of(format).dtype:
        format = twin_of(format)
    is_mx = format.element in ("e4m3", "e5m2") and block_of(format) == (1, 32)
    if is_mx and parts.scale.dtype in EXPONENTS:
        return scaled_format(format.element, 1, 32, "e8m0")
    return format


def _check_scale(
    scale: Stored, shape: tuple[int, ...], format: TensorFormat, offset: tuple[int, int]
) -> None:
    assert format.scale is not None
    dtypes = (format.scale.dtype, *DENSE_FORMATS, *(() if has_global_scale(format) else EXPONENTS))
    if scale.dtype not in dtypes:
        expected = format.scale.dtype if is_microscaled(format) else "a float or an exponent"
        raise scale.error(f"has dtype {scale.dtype}", f"{expected} for {format}")
    fits, block = scale_shape(shape, format, offset), block_of(format)
    *stack, rows, columns = fits
    if block == (WHOLE, WHOLE):
        is_right = _is_one_a_matrix(scale.shape, tuple(stack))
    else:
        kept = [count for count, side in zip(fits[-2:], block, strict=True) if side != WHOLE]
        is_right = scale.shape in (fits, (*stack, *kept), (*stack, rows, 1, columns, 1))
    if not is_right:
        raise scale.error(
            f"has shape {list(scale.shape)}",
            f"{list(fits)} for the config's {format} and values of shape {list(shape)}",
        )


def _check_one_a_matrix(part: Stored, stack: tuple[int, ...]) -> None:
    if part.dtype not in DENSE_FORMATS:
        raise part.error(f"has dtype {part.dtype}", "torch.float32, bfloat16 or float16")
    if not _is_one_a_matrix(part.shape, stack):
        each = f", or {list(stack)} for one a matrix" * bool(stack)
        raise part.error(f"has shape {list(part.shape)}", f"one number{each}")


def _is_one_a_matrix(shape: tuple[int, ...], stack: tuple[int, ...]) -> bool:
    return math.prod(shape) == 1 or shape in (stack, (*stack, 1), (*stack, 1, 1))


def _inputs(scheme: Scheme) -> str:
    if scheme.act is None:
        return "unquantized activations"
    return f"{'static' if scheme.is_static else 'dynamic'} {scheme.act} activations"
