"""A matrix or a stack as the tensors, numbers and text that a torch.library op can take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.microscaling import SCALE_DTYPES
from scalemul._formats.tensor_format import (
    ELEMENTS,
    FP32_SCALED_FORMATS,
    MICROSCALED_FORMATS,
    block_of,
    is_microscaled,
)
from scalemul._formats.tiles import TILE_SIDE, as_matrix
from scalemul._ops.dispatch import ops_are_intercepted
from scalemul._ops.operands import Operand
from scalemul._qtensor import PREPARED, STANDARD, SWIZZLED, QTensor, assemble
from scalemul._qtensor.repacked import from_held
from scalemul._selection.problem import MAX_ALIGNMENT
from scalemul._tiled_qtensor import TiledQTensor

# Exported programs hold this name and buffers in the layout of `_formats.fragments`, so every later
# release must read both. A new layout takes a new number, which earlier releases refuse.
_PREPARED = f"{PREPARED}-1"
_TRANSPOSED = f"{_PREPARED}.T"
_PACKINGS = (STANDARD, SWIZZLED, _PREPARED, _TRANSPOSED)

_FORMATS = {
    (format.dtype, format.scale.element, *block_of(format)): format
    for format in (*FP32_SCALED_FORMATS, *MICROSCALED_FORMATS)
    if format.scale is not None
}


class Arguments(NamedTuple):
    data: Tensor
    scale: Tensor | None = None  # one-byte scales are uint8, as Inductor lacks e8m0
    blocks: list[int] | None = None  # a block's rows and columns, then the offset into the first
    # As in "e2m1 e8m0 swizzled". None is the standard layout with FP32 scales or, if `data` has
    # more dimensions than `scale`, the tiled one.
    kind: str | None = None
    global_scale: Tensor | None = None

    @property
    def is_learnt(self) -> bool:
        return self.scale is None and self.data.requires_grad


SPREAD = len(Arguments._fields)


def schema_of(*names: str) -> str:
    """Of the named operands, each spread out as `Arguments`."""
    return "".join(
        f"Tensor {name}, Tensor? {name}_scale, SymInt[] {name}_blocks, str? {name}_kind, "
        f"Tensor? {name}_global_scale, "
        for name in names
    )


def arguments_of(t: Operand) -> Arguments:
    if not isinstance(t, QTensor):
        return Arguments(t, None, [])
    (data, scale), format, packing = t._held, t.format, t._packing
    blocks = [*block_of(format), *t._offset]
    if packing == STANDARD and not is_microscaled(format):
        return Arguments(data, scale, blocks)
    if packing == PREPARED:
        packing = _TRANSPOSED if t._is_transposed else _PREPARED
    elif is_microscaled(format):
        scale = scale.view(torch.uint8)
    assert format.scale is not None
    kind = f"{format.element} {format.scale.element} {packing}"
    return Arguments(data, scale, blocks, kind, t.global_scale)


def operand_of(
    data: Tensor,
    scale: Tensor | None,
    blocks: list[int] | None,
    kind: str | None,
    global_scale: Tensor | None,
) -> Operand:
    """The inverse. A compiler may have changed the strides, or the alignment."""
    if scale is None or blocks is None:
        return data
    rows, columns, row_offset, k_offset = blocks
    if kind is None:
        format, offset = _FORMATS[data.dtype, "fp32", rows, columns], (row_offset, k_offset)
        if data.ndim == scale.ndim:
            return assemble(data, scale, format, offset)
        is_as_stored = data.stride()[1:] == (TILE_SIDE**2, TILE_SIDE, 1)
        return TiledQTensor(data if is_as_stored else data.contiguous(), scale, format, offset)
    element, scale_element, packing = kind.split()
    if packing not in _PACKINGS:
        raise FormatError(
            f"a weight has the layout {packing!r} of another release; expected one of "
            f"{', '.join(_PACKINGS)}. Export the program again"
        )
    format = _FORMATS[ELEMENTS[element], scale_element, rows, columns]
    if packing in (_PREPARED, _TRANSPOSED):
        scale = scale if scale_element == "fp32" else _whole(scale)
        return from_held(PREPARED, _whole(data), scale, format, global_scale, packing != _PREPARED)
    scale = scale.view(SCALE_DTYPES[scale_element])
    if packing == SWIZZLED:
        return from_held(SWIZZLED, data, scale.contiguous(), format, global_scale)
    return assemble(data, scale, format, (row_offset, k_offset), global_scale)


def _whole(t: Tensor) -> Tensor:
    if ops_are_intercepted() or (t.is_contiguous() and not t.data_ptr() % MAX_ALIGNMENT):
        return t
    return t.clone(memory_format=torch.contiguous_format)


def rows_of(data: Tensor, blocks: list[int] | None, kind: str | None) -> int:
    """Of the values of a matrix, or of each in a stack [E, N, K]."""
    is_transposed = kind is not None and kind.endswith(_TRANSPOSED)
    rows = data.shape[-2] if data.ndim < 4 else data.shape[-3 if is_transposed else -4] * TILE_SIDE
    is_paired = kind is not None and kind.startswith("e2m1") and blocks and blocks[0] != 1
    return 2 * rows if is_paired else rows


def transposed_arguments(matrix: Arguments) -> Arguments:
    """Of the `.T` of a matrix or a stack."""
    data, scale, blocks, kind, global_scale = matrix
    if scale is None:
        return Arguments(data.mT, None, blocks)
    assert blocks is not None
    swapped = [blocks[i] for i in (1, 0, 3, 2)]
    if kind is not None and PREPARED in kind:
        kind = kind.removesuffix(".T") if kind.endswith(".T") else f"{kind}.T"
        return Arguments(data, scale, swapped, kind, global_scale)
    data = as_matrix(data) if data.ndim > scale.ndim else data
    is_swizzled = kind is not None and kind.endswith(SWIZZLED)
    return Arguments(data.mT, scale if is_swizzled else scale.mT, swapped, kind, global_scale)


def save_operands(ctx: Any, operands: Sequence[Arguments | None], others: Sequence[Any]) -> None:
    """For a backward pass: x, then the weights, with any `others` that are tensors or None."""
    ctx.described = [None if one is None else (one.blocks, one.kind) for one in operands]
    kept = [(one.data, one.scale, one.global_scale) if one else () for one in operands]
    weights = [t for parts in kept[1:] for t in parts]
    tensors = [*map(_savable, kept[0]), *weights, *map(_savable, others)]
    # A weight that was loaded in inference mode is too large to copy, so it is held as it is.
    ctx.unsaved = {i: t for i, t in enumerate(tensors) if t is not None and t.is_inference()}
    ctx.save_for_backward(*[None if i in ctx.unsaved else t for i, t in enumerate(tensors)])


def _savable(t: Tensor | None) -> Tensor | None:
    """Autograd refuses a tensor that was made in inference mode, as it would miss a later write."""
    if t is None or not t.is_inference():
        return t
    return t.detach().clone().requires_grad_(t.requires_grad)


def saved_operands(ctx: Any) -> tuple[list[Any], list[Any]]:
    tensors = [ctx.unsaved.get(i, t) for i, t in enumerate(ctx.saved_tensors)]
    operands: list[Any] = []
    for described in ctx.described:
        if described is None:
            operands.append(None)
        else:
            (blocks, kind), (data, scale, global_scale, *tensors) = described, tensors
            operands.append(Arguments(data, scale, blocks, kind, global_scale))
    return operands, tensors
