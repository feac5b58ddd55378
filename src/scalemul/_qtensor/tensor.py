"""QTensor: low-precision elements with their scales, and its views."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE, block_count, block_indices
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    block_of,
    dense_format,
    scaled_format,
    takes_either_e4m3,
    transposed,
    twin_of,
)
from scalemul._qtensor.checks import check_data, held_scale, refuse_non_finite_codes
from scalemul._qtensor.grid import row_slices, spread
from scalemul._qtensor.twin import twin_parts

# Compiled code and views such as `.T` make a new QTensor for each call, and formatting is slow.
_as_text = functools.lru_cache(maxsize=4096)(repr)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QTensor:
    """A matrix, or a stack of them, whose value is `data` times the `scale` of each block.

    `data` is wrapped without a copy. `scale` may be FP32, BF16, FP16, e8m0 or uint8 (an e8m0
    exponent) and is held as FP32, with a dimension for each of `data`'s. Wrapping reads `data` once
    to refuse NaN and Inf codes, so wrap a weight once and keep it.
    """

    __module__ = "scalemul._qtensor"  # the name by which stored pickles and allow lists know it

    data: Tensor
    scale: Tensor
    format: TensorFormat
    _offset: tuple[int, int]  # where element (0, 0) lies inside its block, after narrow()

    def __init__(self, data: Tensor, scale: Tensor, format: FormatLike) -> None:
        is_open, format = takes_either_e4m3(format), as_scaled_format(format)
        if is_open and isinstance(data, Tensor) and data.dtype == twin_of(format).dtype:
            format = twin_of(format)
        check_data(data, format)
        _fill(self, data.detach(), held_scale(scale, data, format), format, (0, 0))
        refuse_non_finite_codes(self, "data")

    @property
    def global_scale(self) -> Tensor | None:
        """A second scale for the whole tensor. No 8-bit format has one."""
        return None

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes of the elements and their scales."""
        return self.data.nbytes + self.scale.nbytes

    @property
    def T(self) -> "QTensor":  # noqa: N802 - as in torch
        """A view with the last two dimensions swapped."""
        offset = self._offset[1], self._offset[0]
        return assemble(self.data.mT, self.scale.mT, transposed(self.format), offset)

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
            raise FormatError(f"dtype is {dtype!r}; expected {twin}. For another, dequantize")
        q = self
        if dtype not in (None, self.format.dtype):
            q = assemble(*twin_parts(self), twin_of(self.format), self._offset)
        if device is None:
            return q
        data, scale = (t.to(device, non_blocking=non_blocking) for t in (q.data, q.scale))
        return assemble(data, scale, q.format, q._offset)

    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """A view of `length` entries along `dim`. It may start and end inside a block."""
        for name, index in (("dim", dim), ("start", start), ("length", length)):
            if not isinstance(index, int | torch.SymInt):
                raise FormatError(f"{name} is {index!r}; expected an int")
        ndim = self.data.ndim
        if not -ndim <= dim < ndim:
            raise FormatError(f"dim is {dim}; expected {-ndim} to {ndim - 1}")
        size = self.shape[dim]
        first = start + size if start < 0 else start
        if not 0 <= first <= first + length <= size:
            raise FormatError(
                f"start is {start} and length is {length}; expected a range within {size}"
            )
        data, axis = self.data.narrow(dim, first, length), dim % ndim - (ndim - 2)
        if axis < 0:
            return assemble(data, self.scale.narrow(dim, first, length), self.format, self._offset)
        side = block_of(self.format)[axis]
        if side == WHOLE:
            return assemble(data, self.scale, self.format, self._offset)
        position = self._offset[axis] + first
        first_block, inside = position // side, position % side  # torch.compile has no divmod
        scale = self.scale.narrow(dim, first_block, block_count(length, side, inside))
        offset = (self._offset[0], inside) if axis else (inside, self._offset[1])
        return assemble(data, scale, self.format, offset)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values as an ordinary tensor. In float64 they are exact."""
        if dtype != torch.float64:
            dense_format(dtype, "the result")
        wide = torch.promote_types(dtype, torch.float32)
        values = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows in row_slices(self.shape):
            scale = spread(self.scale, self, rows)
            values[..., rows, :] = self.data[..., rows, :].to(wide) * scale
        return values

    def _codes(self, rows: slice, columns: slice) -> Tensor:
        return self.data[..., rows, columns]

    @functools.cached_property
    def _key(self) -> str:
        """Everything here that a plan depends on. A string, because its hash is cached."""
        parts = [
            (type(t), t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in (self.data, self.scale)
        ]
        format = self.format.element, block_of(self.format)
        return _as_text((type(self), format, self._offset, *parts))

    def __getstate__(self) -> dict[str, Any]:
        # A copy may land on another device or address, so it works out its own key.
        return {name: value for name, value in vars(self).items() if name != "_key"}

    def __repr__(self) -> str:
        return f"QTensor({self.format}, shape={list(self.shape)}, device={self.device})"


def _fill(
    q: QTensor, data: Tensor, scale: Tensor, format: TensorFormat, offset: tuple[int, int]
) -> None:
    object.__setattr__(q, "data", data)
    object.__setattr__(q, "scale", scale)
    object.__setattr__(q, "format", format)
    object.__setattr__(q, "_offset", offset)


def assemble(
    data: Tensor, scale: Tensor, format: TensorFormat, offset: tuple[int, int] = (0, 0)
) -> QTensor:
    """A QTensor of parts that are known to be sound, with no check and no read of the data."""
    q = object.__new__(QTensor)
    _fill(q, data, scale, format, offset)
    return q


def flattened(q: QTensor) -> QTensor:
    """A stack's matrices, one under the other. Blocks that would not line up are cut into rows."""
    if q.data.ndim == 2:
        return q
    assert q.format.scale is not None
    data, side, rows = q.data.flatten(0, -2), block_of(q.format)[0], q.shape[-2]
    if side == 1 or (side != WHOLE and q._offset[0] == 0 and rows % side == 0):
        return assemble(data, q.scale.flatten(0, -2), q.format, q._offset)
    if side == WHOLE:
        scale = q.scale.expand(*q.shape[:-1], -1)
    else:
        scale = q.scale.index_select(
            -2, block_indices(slice(0, rows), side, q._offset[0], q.device)
        )
    format = scaled_format(q.format.element, 1, q.format.scale.block[1])
    return assemble(data, scale.flatten(0, -2), format, (0, q._offset[1]))


_pytree.register_pytree_node(
    QTensor,
    lambda q: ([q.data, q.scale], (q.format, q._offset)),
    lambda parts, context: assemble(*parts, *context),  # type: ignore[call-arg]
    serialized_type_name="scalemul.QTensor",
    flatten_with_keys_fn=lambda q: (
        [(_pytree.GetAttrKey("data"), q.data), (_pytree.GetAttrKey("scale"), q.scale)],
        (q.format, q._offset),
    ),
)
