"""QTensor: low-precision elements with their scales, and the invariants that kernels rely on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE, block_count, block_indices, block_spans
from scalemul._formats.fp8 import FP8_ELEMENTS, relabelled
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_scaled_format,
    block_of,
    dense_format,
    scaled_format,
    spelled_out,
    takes_either_e4m3,
    transposed,
    twin_of,
)

# Work on a whole weight goes in slices of about this many elements, to bound its temporaries.
SLICE_ELEMENTS = 1 << 22

_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8)

# Compiled code and views such as `.T` make a new QTensor for each call, and formatting is slow.
_as_text = functools.lru_cache(maxsize=4096)(repr)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QTensor:
    """A matrix, or a stack of them, whose value is `data` times the `scale` of each block.

    `data` is wrapped without a copy. `scale` may be FP32, BF16, FP16, e8m0 or uint8 (an e8m0
    exponent) and is held as FP32, with a dimension for each of `data`'s. Wrapping reads `data` once
    to refuse NaN and Inf codes, so wrap a weight once and keep it.
    """

    data: Tensor
    scale: Tensor
    format: TensorFormat
    _offset: tuple[int, int]  # where element (0, 0) lies inside its block, after narrow()

    def __init__(self, data: Tensor, scale: Tensor, format: FormatLike) -> None:
        is_open, format = takes_either_e4m3(format), as_scaled_format(format)
        if is_open and isinstance(data, Tensor) and data.dtype == twin_of(format).dtype:
            format = twin_of(format)
        _check_data(data, format)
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
        q = self if dtype in (None, self.format.dtype) else _as_twin(self)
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
            values[..., rows, :] = self.data[..., rows, :].to(wide) * _spread(
                self.scale, self, rows
            )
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


def scale_shape(
    shape: tuple[int, ...], format: TensorFormat, offset: tuple[int, int] = (0, 0)
) -> tuple[int, ...]:
    rows, columns = block_of(format)
    return (
        *shape[:-2],
        block_count(shape[-2], rows, offset[0]),
        block_count(shape[-1], columns, offset[1]),
    )


def row_slices(shape: torch.Size, multiple: int = 1) -> list[slice]:
    """Cuts the rows into slices of about SLICE_ELEMENTS, each a multiple of `multiple` rows."""
    row_elements = max(1, shape[:-2].numel() * shape[-1])
    rows = max(1, SLICE_ELEMENTS // row_elements // multiple) * multiple
    return list(block_spans(shape[-2], rows))


def _blocks_of(q: QTensor, rows: slice) -> tuple[Tensor, Tensor]:
    """The block of each of `rows`, and of each column."""
    sides = block_of(q.format)
    down = block_indices(rows, sides[0], q._offset[0], q.device)
    return down, block_indices(slice(0, q.shape[-1]), sides[1], q._offset[1], q.device)


def _spread(per_block: Tensor, q: QTensor, rows: slice) -> Tensor:
    """For each element in `rows`, its block's entry."""
    down, across = _blocks_of(q, rows)
    return per_block.index_select(-2, down).index_select(-1, across)


def _blocks_with(q: QTensor, test: Callable[[Tensor], Tensor]) -> Tensor:
    """Whether each block has a code that passes `test`."""
    counts = q.scale.new_zeros(q.scale.shape)
    for rows in row_slices(q.shape):
        down, across = _blocks_of(q, rows)
        found = test(q.data[..., rows, :]).float()
        by_row = found.new_zeros((*found.shape[:-1], counts.shape[-1]))
        counts.index_add_(-2, down, by_row.index_add_(-1, across, found))
    return counts > 0


def _as_twin(q: QTensor) -> QTensor:
    """A block keeps its bytes and has its scale doubled or halved, or else the other way round.

    The first fails only for fnuz codes above the OCP element's largest, and at the ends of FP32.
    The second fails for codes that the twin is too coarse or too short for.
    """
    element, format = FP8_ELEMENTS[q.format.element], twin_of(q.format)
    twin, factor = FP8_ELEMENTS[format.element], 0.5 if element.is_fnuz else 2.0
    moved = q.scale * factor
    recast = q.scale.isfinite() & (
        (moved / factor != q.scale)
        | _blocks_with(q, lambda codes: twin.is_not_finite(relabelled(codes, element)))
    )
    inexact = _blocks_with(q, lambda codes: codes.float().to(twin.dtype).float() != codes.float())
    _refuse_any(
        (recast & inexact).sum(),
        f"{format.element} cannot hold every value of this {q.format.element} tensor",
        "blocks; expected no block with both the largest codes and the finest. It works as a "
        "weight on every card as it is",
    )
    data = torch.empty_like(q.data, dtype=torch.uint8)
    for rows in row_slices(q.shape):
        codes = q.data[..., rows, :]
        same_values = codes.float().to(twin.dtype).view(torch.uint8)
        same_bytes = relabelled(codes, element).view(torch.uint8)
        data[..., rows, :] = torch.where(_spread(recast, q, rows), same_values, same_bytes)
    return assemble(data.view(twin.dtype), torch.where(recast, q.scale, moved), format, q._offset)


def check_tensor(t: object, operand: str, expected: str = "a torch.Tensor") -> None:
    if not isinstance(t, Tensor):
        raise FormatError(f"{operand} is a {type(t).__name__}; expected {expected}")
    if t.is_nested or t.layout != torch.strided:
        kind = "nested" if t.is_nested else t.layout
        raise FormatError(f"{operand} is a {kind} tensor; expected a strided one")


def check_intact(q: QTensor, operand: str) -> None:
    """A pytree map can swap the parts for anything, and a kernel would read them by address."""
    for name, part in (("data", q.data), ("scale", q.scale)):
        if type(part).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise FormatError(
                f"{operand}.{name} is a {type(part).__name__}; expected a plain torch.Tensor"
            )
    if q.scale.dtype != torch.float32:
        raise FormatError(f"{operand}.scale has dtype {q.scale.dtype}; expected torch.float32")
    try:
        _check_data(q.data, q.format)
        _check_scale(q.scale, q.device)
        _check_scale_shape(q.scale.shape, q.shape, q.format, q._offset)
    except FormatError as error:
        raise FormatError(f"{operand}.{error}") from None


def held_scale(scale: Tensor, data: Tensor, format: TensorFormat) -> Tensor:
    """A caller's scale for `data`, checked, as FP32 and with a dimension for each of `data`'s."""
    _check_scale(scale, data.device)
    fits, block = scale_shape(data.shape, format), block_of(format)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.detach().float().resolve_neg()
    if block == (WHOLE, WHOLE) and scale.numel() == 1 and scale.ndim <= data.ndim:
        return scale.reshape(()).expand(fits)
    # An axis that one block spans may be left out, as in a checkpoint's [N] for a scale a row.
    kept = [count for count, side in zip(fits[-2:], block, strict=True) if side != WHOLE]
    if scale.shape == (*fits[:-2], *kept):
        return scale.reshape(fits)
    _check_scale_shape(scale.shape, data.shape, format)
    return scale


def _check_data(data: Tensor, format: TensorFormat) -> None:
    check_tensor(data, "data")
    if data.dtype != format.dtype:
        name = spelled_out(format) if data.dtype == twin_of(format).dtype else format
        raise FormatError(f"data has dtype {data.dtype}; expected {format.dtype} for {name}")
    if data.ndim < 2:
        raise FormatError(f"data has shape {list(data.shape)}; expected [N, K] or a stack of them")


def _check_scale(scale: Tensor, device: torch.device) -> None:
    check_tensor(scale, "scale")
    if scale.dtype not in _SCALE_DTYPES:
        expected = ", ".join(map(str, _SCALE_DTYPES))
        raise FormatError(f"scale has dtype {scale.dtype}; expected one of {expected}")
    if scale.device != device:
        raise FormatError(f"scale is on {scale.device}; expected {device}, where data is")


def _check_scale_shape(
    found: torch.Size, shape: torch.Size, format: TensorFormat, offset: tuple[int, int] = (0, 0)
) -> None:
    if found != (fits := scale_shape(shape, format, offset)):
        raise FormatError(
            f"scale has shape {list(found)}; expected {list(fits)} for {format} data of "
            f"shape {list(shape)}"
        )


def refuse_non_finite_codes(q: QTensor, operand: str) -> None:
    """Kernels widen codes by moving bits, which would make a NaN finite without a sign of it.

    One under a scale that is not finite is let through, since its results are not finite anyway.
    """
    if (element := FP8_ELEMENTS.get(q.format.element)) is None:  # every INT8 code is a number
        return
    count = torch.zeros((), dtype=torch.int64, device=q.device)
    for rows in row_slices(q.shape):
        is_bad = element.is_not_finite(q._codes(rows, slice(0, q.shape[-1])))
        count += (is_bad & _spread(q.scale, q, rows).isfinite()).sum()
    _refuse_any(
        count,
        f"{operand} holds NaN{' or Inf' * (q.format.element == 'e5m2')}",
        f"elements; expected finite {q.format.element} codes (not {element.non_finite_codes})",
    )


def _refuse_any(count: Tensor, fault: str, places: str) -> None:
    if (
        torch.compiler.is_compiling()
        or count.is_meta
        or is_fake(count)
        or (count.is_cuda and torch.cuda.is_current_stream_capturing())
    ):  # the host cannot read the count here
        torch._assert_async(count == 0, f"{fault} in some of its {places}")
    elif count:
        raise FormatError(f"{fault} in {int(count)} of its {places}")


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
