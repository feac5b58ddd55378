"""QTensors whose parts are held in a layout that some kernel reads faster.

Each has a `_packing` and gives itself back in the standard layout through `_standard()`.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats import fragments
from scalemul._formats.swizzle import swizzle, unswizzle
from scalemul._formats.tensor_format import (
    TensorFormat,
    block_of,
    is_microscaled,
    long_axis,
    transposed,
    values_per_byte,
)
from scalemul._formats.tiles import TILE_SIDE
from scalemul._qtensor.checks import (
    check_contiguous,
    check_data,
    check_part,
    check_scale_shape,
    narrowed_start,
)
from scalemul._qtensor.grid import scale_shape, with_fixed_sides
from scalemul._qtensor.origins import inheriting
from scalemul._qtensor.scales import swizzled_scale_shape
from scalemul._qtensor.tensor import QTensor, assemble
from scalemul._qtensor.tile_packing import (
    pack_codes_into,
    packed_scales,
    unpacked_codes,
    unpacked_scales,
)
from scalemul._qtensor.write_through import WriteThrough, plain, writing_through

STANDARD, SWIZZLED, PREPARED = "standard", "swizzled", "prepared"


class _RepackedQTensor(QTensor):
    """Copies keep the packing. A pickle names only QTensor, and holds a documented layout."""

    def __copy__(self) -> QTensor:
        return self._with_parts(*self._parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> QTensor:
        return self._with_parts(*copy.deepcopy(self._parts, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._packing == SWIZZLED:
            state = self.__getstate__() | {"scale_layout": SWIZZLED}
        else:
            state = self._standard().__getstate__()
        # Only its own class may be made without a call, so the state replaces an empty tensor's.
        data, scale = (
            torch.zeros(0, 1, dtype=t, device="cpu") for t in (torch.int8, torch.float32)
        )
        return QTensor, (data, scale, "int8_row"), state


class SwizzledQTensor(_RepackedQTensor):
    """`scale` is in the 128x4 layout, the same bytes whichever way round the matrix is."""

    _packing = SWIZZLED

    @property
    def T(self) -> "QTensor":  # noqa: N802 - as in torch
        format = transposed(with_fixed_sides(self.format))
        view = from_held(SWIZZLED, self.data.mT, self.scale, format, self.global_scale)
        return inheriting(view, self) if self._origins else view

    def _standard(self) -> QTensor:
        rows, columns = scale_shape(self.shape, self.format)[-2:]
        if long_axis(self.format) == -1:
            scale = unswizzle(self.scale, rows, columns)
        else:
            scale = unswizzle(self.scale, columns, rows).mT
        return assemble(self.data, scale, self.format, (0, 0), self.global_scale)

    def _with_parts(
        self, data: Tensor, scale: Tensor, global_scale: Tensor | None = None
    ) -> QTensor:
        return from_held(SWIZZLED, data, scale, self.format, global_scale)

    def _check_held(self) -> None:
        assert self.format.scale is not None
        check_data(self.data, self.format)
        check_part(self.scale, "scale", (self.format.scale.dtype,), self.device)
        check_contiguous(self.scale, "scale", swizzled_scale_shape(self.shape, self.format))


class PreparedQTensor(_RepackedQTensor):
    """A weight or a stack, laid out by `_formats.fragments`. `data` and `scale` are copies."""

    _packing = PREPARED
    _tiles: Tensor
    _scale_tiles: Tensor  # FP32 scales keep their shape
    _is_transposed: bool  # type: ignore[misc]  # it is the `.T` of the matrix in the tiles

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self._data_on(self.device)

    @property
    def scale(self) -> Tensor:  # type: ignore[override]
        return self._scale_on(self.device)

    def _data_on(self, device: torch.device) -> Tensor:
        tiles, format = self._tiles.detach(), self.format
        data = writing_through(
            lambda: unpacked_codes(tiles.to(device), format),
            lambda data: pack_codes_into(data, format, tiles),
        )
        return data.mT if self._is_transposed else data

    def _scale_on(self, device: torch.device) -> Tensor:
        held, format = self._scale_tiles.detach(), self._format_of_tiles
        scale = writing_through(
            lambda: unpacked_scales(held.to(device), format),
            lambda scale: held.copy_(packed_scales(scale, format)),
        )
        return scale.mT if self._is_transposed else scale

    def narrow(self, dim: int, start: int, length: int) -> QTensor:
        first = narrowed_start(self.shape, dim, start, length)
        if len(self.shape) > 2 and dim % len(self.shape) == 0:
            parts = (t.narrow(0, first, length) if t.ndim else t for t in self._parts)
            return inheriting(self._with_parts(*parts), self)
        whole = assemble(self.data, self.scale, self.format, (0, 0), self.global_scale)
        return inheriting(_as_shard(whole.narrow(dim, start, length)), self)

    @property
    def device(self) -> torch.device:
        return self._tiles.device

    @property
    def _format_of_tiles(self) -> TensorFormat:
        return transposed(with_fixed_sides(self.format)) if self._is_transposed else self.format

    @property
    def shape(self) -> torch.Size:
        *stack, bands, across = self._tiles.shape[:-2]
        n, k = bands * TILE_SIDE, across * TILE_SIDE * values_per_byte(self.format)
        return torch.Size((*stack, k, n) if self._is_transposed else (*stack, n, k))

    @property
    def T(self) -> "QTensor":  # noqa: N802 - as in torch
        data, scale = self._held
        format, is_transposed = transposed(with_fixed_sides(self.format)), not self._is_transposed
        view = from_held(PREPARED, data, scale, format, self.global_scale, is_transposed)
        return inheriting(view, self) if self._origins else view

    @property
    def _held(self) -> tuple[Tensor, Tensor]:
        return self._tiles, self._scale_tiles

    def _standard(self) -> QTensor:
        format = self._format_of_tiles
        parts = unpacked_codes(self._tiles, format), unpacked_scales(self._scale_tiles, format)
        q = assemble(*parts, format, (0, 0), self.global_scale)
        return q.T if self._is_transposed else q

    def _with_parts(
        self, data: Tensor, scale: Tensor, global_scale: Tensor | None = None
    ) -> QTensor:
        return from_held(PREPARED, data, scale, self.format, global_scale, self._is_transposed)

    def _check_held(self) -> None:
        q, (tiles, scale) = self.T if self._is_transposed else self, self._held
        check_part(tiles, "data", (torch.uint8,), tiles.device)
        check_contiguous(
            tiles, "data", (*tiles.shape[: max(2, tiles.ndim - 2)], TILE_SIDE, TILE_SIDE)
        )
        if tiles.data_ptr() % 16 or (is_microscaled(q.format) and scale.data_ptr() % 16):
            raise FormatError("data or its scale has been moved off a 16-byte boundary")
        is_micro, width = is_microscaled(q.format), fragments.SCALE_TILE_K
        check_part(scale, "scale", (torch.uint8 if is_micro else torch.float32,), tiles.device)
        if is_micro:
            in_tile = TILE_SIDE * width // block_of(q.format)[1]
            check_contiguous(scale, "scale", (*tiles.shape[:-3], q.shape[-1] // width, in_tile))
        else:
            check_scale_shape(scale.shape, q.shape, q.format)


class ShardQTensor(_RepackedQTensor):
    """A standard copy of part of a prepared weight, whose `data` and `scale` write through to it.

    It holds the same memory as plain tensors too, since compilers cannot trace the others.
    """

    _tied: QTensor
    _plain: QTensor

    @property
    def _shown(self) -> QTensor:
        return self._plain if torch.compiler.is_compiling() else self._tied

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self._shown.data

    @property
    def scale(self) -> Tensor:  # type: ignore[override]
        return self._shown.scale

    @property
    def T(self) -> QTensor:  # noqa: N802 - as in torch
        return _as_shard(self._shown.T)

    def narrow(self, dim: int, start: int, length: int) -> QTensor:
        return _as_shard(self._shown.narrow(dim, start, length))

    @property
    def _held(self) -> tuple[Tensor, Tensor]:
        return self._plain._held

    def _standard(self) -> QTensor:
        return self._plain


def _as_shard(q: QTensor) -> QTensor:
    if not isinstance(q.data, WriteThrough):
        return q
    shard = object.__new__(ShardQTensor)
    vars(shard).update(format=q.format, _offset=q._offset, global_scale=q.global_scale)
    vars(shard).update(_tied=q, _plain=q._with_parts(*map(plain, q._parts)))
    return shard


def from_held(
    packing: str,
    data: Tensor,
    scale: Tensor,
    format: TensorFormat,
    global_scale: Tensor | None = None,
    is_transposed: bool = False,
) -> QTensor:
    """A swizzled or prepared tensor of the parts that one holds, with no check."""
    fields: dict[str, Any] = {"format": format, "_offset": (0, 0), "global_scale": global_scale}
    q: QTensor
    if packing == SWIZZLED:
        q = object.__new__(SwizzledQTensor)
        fields |= {"data": data, "scale": scale}
    else:
        q = object.__new__(PreparedQTensor)
        fields |= {"_tiles": data, "_scale_tiles": scale, "_is_transposed": is_transposed}
    for name, value in fields.items():
        object.__setattr__(q, name, value)
    return q


def swizzled(q: QTensor) -> QTensor:
    """For a standard MX or NVFP4 tensor that starts where a block does."""
    scale = swizzle(q.scale if long_axis(q.format) == -1 else q.scale.mT)
    return from_held(SWIZZLED, q.data, scale, q.format, q.global_scale)


def fits_tiles(format: TensorFormat, n: int, k: int) -> bool:
    """Whether the prepared layout holds such a weight with no padding."""
    if is_microscaled(format) and (long_axis(format) == -2 or k % fragments.SCALE_TILE_K):
        return False
    return n > 0 and k > 0 and n % TILE_SIDE == k % TILE_SIDE == 0


def can_be_prepared(q: QTensor) -> bool:
    is_weight = len(q.shape) <= 3 and 0 not in q.shape
    return is_weight and q._offset == (0, 0) and fits_tiles(q.format, *q.shape[-2:])


def prepared(q: QTensor) -> QTensor:
    """For a standard tensor that `can_be_prepared`, on any device. It keeps none of `q` alive."""
    *stack, n, width = q.data.shape
    shape = *stack, n // TILE_SIDE, width // TILE_SIDE, TILE_SIDE, TILE_SIDE
    tiles = q.data.new_empty(shape, dtype=torch.uint8)
    pack_codes_into(q.data, q.format, tiles)
    scale = packed_scales(q.scale, q.format)
    global_scale = None if q.global_scale is None else q.global_scale.clone()
    return from_held(PREPARED, tiles, scale, q.format, global_scale)
