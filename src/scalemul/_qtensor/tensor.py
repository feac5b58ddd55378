"""QTensor: low-precision elements with their scales, and its views."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE, block_count
from scalemul._formats.microscaling import decode_e2m1, scale_values, unpack_nibbles
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    block_of,
    dense_format,
    is_microscaled,
    long_axis,
    takes_either_e4m3,
    transposed,
    twin_of,
)
from scalemul._qtensor.checks import (
    check_data,
    check_part,
    check_scale_shape,
    narrowed_start,
    refuse_non_finite_codes,
)
from scalemul._qtensor.grid import row_slices, spread, with_fixed_sides
from scalemul._qtensor.origins import Origin, guarded, inheriting, remember
from scalemul._qtensor.scales import held_global_scale, held_scale, held_swizzled_scale, is_swizzled
from scalemul._qtensor.twin import twin_parts
from scalemul._qtensor.write_through import plain

# Compiled code and views such as `.T` make a new QTensor for each call, and formatting is slow.
_as_text = functools.lru_cache(maxsize=4096)(repr)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QTensor:
    """A matrix, or a stack of them, whose value is `data` times the `scale` of each block.

    `data` is wrapped without a copy; 4-bit codes come two to a byte. `scale` may be FP32, BF16,
    FP16, e8m0 or uint8 (an e8m0 exponent). It is held in the format's scale type, with a dimension
    for each of `data`'s. NVFP4 also needs a `global_scale`, which multiplies the whole. Wrapping
    reads `data` once to refuse NaN and Inf codes, so wrap a weight once and keep it.
    """

    __module__ = "scalemul._qtensor"  # the name by which stored pickles and allow lists know it

    data: Tensor
    scale: Tensor
    format: TensorFormat
    _offset: tuple[int, int]  # where element (0, 0) lies inside its block, after narrow()
    global_scale: Tensor | None = None  # here too, for tensors that were pickled without one

    _packing: ClassVar[str] = "standard"  # repacked.py has the others
    _is_transposed: ClassVar[bool] = False  # only a prepared tensor's parts do not show that
    _origins: ClassVar[tuple[Origin, ...]] = ()  # a tensor that has any holds its own

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: FormatLike,
        *,
        global_scale: Tensor | float | None = None,
        scale_layout: str = "linear",
    ) -> None:
        remember(self, data, (scale, global_scale))
        data, scale = plain(data), plain(scale)
        is_open, format = takes_either_e4m3(format), as_scaled_format(format)
        if is_open and isinstance(data, Tensor) and data.dtype == twin_of(format).dtype:
            format = twin_of(format)
        if format.element == "e2m1" and getattr(data, "dtype", None) == torch.float4_e2m1fn_x2:
            data = data.view(torch.uint8)
        check_data(data, format)
        shape = _shape_of(data, format)
        hold = held_swizzled_scale if is_swizzled(scale_layout, format) else held_scale
        scale = hold(scale, shape, data.device, format)
        global_scale = held_global_scale(global_scale, shape, data.device, format)
        _fill(self, data.detach(), scale, format, (0, 0), global_scale)
        refuse_non_finite_codes(self._standard(), "data")

    if not TYPE_CHECKING:  # type checkers take no decorated constructor

        @functools.wraps(__init__, assigned=())  # for its signature
        def __new__(cls, *args: Any, scale_layout: object = None, **kwargs: Any) -> "QTensor":
            return object.__new__(_swizzled_class() if scale_layout == "swizzled" else cls)

    @property
    def shape(self) -> torch.Size:
        """Of the values, which for 4-bit data is not `data`'s."""
        data, format = self.data, self.format
        return _shape_of(data, format) if format.element == "e2m1" else data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def scale_layout(self) -> str:
        """How `scale` lies: "linear", or "swizzled" in tiles of 128x4."""
        return "swizzled" if self._packing == "swizzled" else "linear"

    @property
    def nbytes(self) -> int:
        """The bytes of the elements and their scales."""
        return sum(part.nbytes for part in self._parts)

    @property
    def T(self) -> "QTensor":  # noqa: N802 - as in torch
        """A view with the last two dimensions swapped."""
        offset = self._offset[1], self._offset[0]
        format = transposed(with_fixed_sides(self.format))
        view = assemble(self.data.mT, self.scale.mT, format, offset, self.global_scale)
        return inheriting(view, self) if self._origins else view

    def with_scale_layout(self, scale_layout: str) -> "QTensor":
        """The same values and the same `data`, with scales that are "linear" or "swizzled"."""
        from scalemul._qtensor.repacked import swizzled  # which builds on this class

        if not is_swizzled(scale_layout, self.format):
            return inheriting(self._standard(), self)
        if self._offset != (0, 0):
            raise FormatError(
                f"this tensor starts {max(self._offset)} into a block; expected one that starts "
                "with a block, for swizzled scales"
            )
        is_as_asked = self.scale_layout == scale_layout
        return self if is_as_asked else inheriting(swizzled(self._standard()), self)

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        non_blocking: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> "QTensor":
        """The same values on a device or, given the dtype of its OCP or fnuz twin, in that."""
        if isinstance(device, torch.dtype) and dtype is None:
            device, dtype = None, device
        if not isinstance(device, torch.device | str | int | None):
            raise FormatError(f"device is {device!r}; expected a device")
        if dtype not in (None, self.format.dtype, twin := twin_of(self.format).dtype):
            is_micro = is_microscaled(self.format)
            expected = f"None, since {self.format} has no twin" if is_micro else twin
            raise FormatError(f"dtype is {dtype!r}; expected {expected}. For another, dequantize")
        q = self._standard() if self.scale_layout == "linear" else self
        if dtype not in (None, self.format.dtype):
            q = assemble(*twin_parts(q), twin_of(self.format), self._offset)
        if device is not None:
            q = q._with_parts(*(part.to(device, non_blocking=non_blocking) for part in q._parts))
        return inheriting(q, self)

    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """A view of `length` entries along `dim`. It may start and end inside a block."""
        return inheriting(self._standard()._narrowed(dim, start, length), self)

    def _narrowed(self, dim: int, start: int, length: int) -> "QTensor":
        first = narrowed_start(self.shape, dim, start, length)
        ndim, global_scale = self.data.ndim, self.global_scale
        axis = dim % ndim - (ndim - 2)
        per_byte = 2 if self.format.element == "e2m1" and axis - 2 == long_axis(self.format) else 1
        if first % per_byte or length % per_byte:
            raise FormatError(
                f"start is {start} and length is {length}; expected even numbers, since "
                f"{self.format} packs two values in a byte along dim {dim}"
            )
        data = self.data.narrow(dim, first // per_byte, length // per_byte)
        if axis < 0:
            if global_scale is not None and global_scale.ndim:
                global_scale = global_scale.narrow(dim % ndim, first, length)
            scale = self.scale.narrow(dim, first, length)
            return assemble(data, scale, self.format, self._offset, global_scale)
        side = block_of(self.format)[axis]
        if side == WHOLE:
            return assemble(data, self.scale, self.format, self._offset)
        position = self._offset[axis] + first
        first_block, inside = position // side, position % side  # torch.compile has no divmod
        scale = self.scale.narrow(dim, first_block, block_count(length, side, inside))
        offset = (self._offset[0], inside) if axis else (inside, self._offset[1])
        return assemble(data, scale, self.format, offset, global_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values as an ordinary tensor. In float64 they are exact."""
        if dtype != torch.float64:
            dense_format(dtype, "the result")
        q, wide = self._standard(), torch.promote_types(dtype, torch.float32)
        values, scale = torch.empty(q.shape, dtype=dtype, device=q.device), scale_values(q.scale)
        for rows in row_slices(q.shape):
            codes = q._codes(rows, slice(0, q.shape[-1]))
            part = (decode_e2m1(codes) if q.format.element == "e2m1" else codes).to(wide)
            part = part * spread(scale, q, rows)
            if q.global_scale is not None:
                part = part * q.global_scale[..., None, None]
            values[..., rows, :] = part
        return guarded(values, self, "a QTensor") if self._origins else values

    def _codes(self, rows: slice, columns: slice) -> Tensor:
        """One to a byte."""
        if self.format.element != "e2m1":
            return self.data[..., rows, columns]
        axis = long_axis(self.format)
        span = columns if axis == -1 else rows
        pairs = slice(span.start // 2, (span.stop + 1) // 2)
        data = self.data[..., rows, pairs] if axis == -1 else self.data[..., pairs, columns]
        return unpack_nibbles(data, axis).narrow(axis, span.start % 2, span.stop - span.start)

    @property
    def _held(self) -> tuple[Tensor, Tensor]:
        """The codes and scales as they lie in memory."""
        return self.data, self.scale

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        held, global_scale = self._held, self.global_scale
        return held if global_scale is None else (*held, global_scale)

    def _with_parts(
        self, data: Tensor, scale: Tensor, global_scale: Tensor | None = None
    ) -> "QTensor":
        """The same kind of tensor, holding these in place of its `_parts`."""
        return assemble(data, scale, self.format, self._offset, global_scale)

    def _standard(self) -> "QTensor":
        return self

    def _check_held(self) -> None:
        assert self.format.scale is not None
        check_part(self.scale, "scale", (self.format.scale.dtype,), self.device)
        check_data(self.data, self.format)
        check_scale_shape(self.scale.shape, self.shape, self.format, self._offset)

    @functools.cached_property
    def _key(self) -> str:
        """Everything here that a plan depends on. A string, because its hash is cached."""
        parts = [
            (type(t), t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in self._parts
        ]
        format = self.format.element, block_of(self.format)
        return _as_text((type(self), format, self._is_transposed, self._offset, *parts))

    def __getstate__(self) -> dict[str, Any]:
        # A copy may land on another device or address, so it works out its own key.
        state = {
            name: part for name, part in vars(self).items() if name not in ("_key", "_origins")
        }
        # Plain pickle cannot load torch's 8-bit floats, so they go as bytes.
        floats = [
            name
            for name, part in state.items()
            if isinstance(part, Tensor) and part.itemsize == 1 and part.is_floating_point()
        ]
        as_bytes = {name: state[name].view(torch.uint8) for name in floats}
        return state | as_bytes | ({"_as_bytes": floats} if floats else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        assert self.format.scale is not None
        dtypes = {"data": self.format.dtype, "scale": self.format.scale.dtype}
        for name in vars(self).pop("_as_bytes", ()):
            vars(self)[name] = state[name].view(dtypes[name])
        if vars(self).pop("scale_layout", None) == "swizzled":
            object.__setattr__(self, "__class__", _swizzled_class())

    def __repr__(self) -> str:
        packing = f", {self._packing}" * (self._packing != "standard")
        return f"QTensor({self.format}, shape={list(self.shape)}, device={self.device}{packing})"


def _swizzled_class() -> type[QTensor]:
    from scalemul._qtensor.repacked import SwizzledQTensor  # which builds on this module

    return SwizzledQTensor


def _shape_of(data: Tensor, format: TensorFormat) -> torch.Size:
    if format.element != "e2m1":
        return data.shape
    shape = list(data.shape)
    shape[long_axis(format)] *= 2
    return torch.Size(shape)


def _fill(
    q: QTensor,
    data: Tensor,
    scale: Tensor,
    format: TensorFormat,
    offset: tuple[int, int],
    global_scale: Tensor | None = None,
) -> None:
    object.__setattr__(q, "data", data)
    object.__setattr__(q, "scale", scale)
    object.__setattr__(q, "format", format)
    object.__setattr__(q, "_offset", offset)
    if global_scale is not None:
        object.__setattr__(q, "global_scale", global_scale)


def assemble(
    data: Tensor,
    scale: Tensor,
    format: TensorFormat,
    offset: tuple[int, int] = (0, 0),
    global_scale: Tensor | None = None,
) -> QTensor:
    """A QTensor of parts that are known to be sound, with no check and no read of the data."""
    q = object.__new__(QTensor)
    _fill(q, data, scale, format, offset, global_scale)
    return q
