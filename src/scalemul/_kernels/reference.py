"""The definition of the product, in PyTorch, for any device. It widens a slice at a time."""

import functools
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from scalemul._formats.blocks import block_indices, block_spans
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.microscaling import decode_e2m1, scale_values
from scalemul._formats.tensor_format import block_of, is_microscaled
from scalemul._kernels import signatures
from scalemul._qtensor import QTensor
from scalemul._selection.spec import REFERENCE, KernelSpec

TILE = 2048  # rows and tokens in one piece of the output
SLICE_K = 512

# Values, and the scale of each row if that is still to be applied.
_Piece = tuple[Tensor, Tensor | None]


def _widen(codes: Tensor, element_name: str) -> Tensor:
    """Moves the bits into FP16's fields: several times as fast on a CPU as torch's own cast."""
    if element_name == "e2m1":
        return decode_e2m1(codes)
    element = FP8_ELEMENTS.get(element_name)
    if element is None or element.fills_fp16_exponent:
        return codes.float()
    bits = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(10 - element.mantissa_bits)
    bits.bitwise_and_(element.field_mask(10) - 0x10000)
    return bits.view(torch.float16).float().mul_(2.0 ** (15 - element.bias))


def _spans(a: QTensor | Tensor, b: QTensor | Tensor) -> Iterator[slice]:
    """Cuts K wherever a scale block of either operand ends."""
    k = a.shape[1]
    cuts = {k, *range(0, k, SLICE_K)}
    for q in (a, b):
        if isinstance(q, QTensor) and (side := block_of(q.format)[1]) > 1:
            cuts.update(span.start for span in block_spans(k, side, q._offset[1]))
    return (slice(*ends) for ends in pairwise(sorted(cuts)))


def _piece(t: QTensor | Tensor, rows: slice, span: slice) -> _Piece:
    if isinstance(t, Tensor):
        return t[rows, span].float(), None
    block_rows, block_k = block_of(t.format)
    codes = _widen(t._codes(rows, span), t.format.element)
    down = block_indices(rows, block_rows, t._offset[0], t.device)
    if block_k == 1:  # the scales change along the summed axis
        return codes * t.scale[down, span], None
    return codes, t.scale[down, (span.start + t._offset[1]) // block_k]


def _add_span(total: Tensor, x: _Piece, w: _Piece) -> None:
    (x_values, x_scale), (w_values, w_scale) = x, w
    part = torch.mm(x_values, w_values.T, out=torch.empty_like(total))  # `out` keeps autocast off
    scale = w_scale
    if x_scale is not None:  # the scales meet first, since one may undo the other
        scale = x_scale[:, None] if w_scale is None else x_scale[:, None] * w_scale
    if scale is None:
        total.add_(part)
    else:
        total.addcmul_(part, scale)


def _add_span_by_rows(total: Tensor, x: _Piece, w: _Piece) -> None:
    """BLAS orders its sums by the matrix's shape and address, so each row gets the same call."""
    values, scale = x
    for row in block_spans(len(total), 1):
        own = values[row].clone(memory_format=torch.contiguous_format)
        _add_span(total[row], (own, None if scale is None else scale[row]), w)


def _exact_piece(t: QTensor | Tensor, rows: slice, span: slice) -> _Piece:
    if isinstance(t, Tensor):
        return t[rows, span].double(), None
    down, across = (
        block_indices(indices, side, offset, t.device)
        for indices, side, offset in zip((rows, span), block_of(t.format), t._offset, strict=True)
    )
    held = t.scale[down] if t.scale.itemsize > 1 else t.scale.view(torch.uint8)[down]
    scale = scale_values(held[:, across].view(t.scale.dtype))
    values = _widen(t._codes(rows, span), t.format.element).double().mul_(scale)
    return values if t.global_scale is None else values.mul_(t.global_scale), None


def _picked(piece: _Piece, picks: Tensor) -> _Piece:
    values, scale = piece
    return values[picks], None if scale is None else scale[picks]


def _masked(piece: _Piece, is_summed: Tensor) -> _Piece:
    """The scale goes too where nothing is left, since it may be NaN."""
    values, scale = piece
    return values.where(is_summed, 0), None if scale is None else scale.where(is_summed.any(), 0)


def sums(
    a: QTensor | Tensor,
    b: QTensor | Tensor,
    tokens: slice,
    rows: slice,
    *,
    picks: Tensor | None = None,
    columns: slice | None = None,
    is_summed: Tensor | None = None,
    by_rows: bool = False,
) -> Tensor:
    """a[tokens][picks] @ b[rows].T, over those of `columns` that the mask `is_summed` keeps."""
    k = a.shape[1]
    # Blocks of 16 or 32 are too short to multiply singly, and only FP64 holds what they scale.
    is_micro = any(isinstance(t, QTensor) and is_microscaled(t.format) for t in (a, b))
    read, dtype = (_exact_piece, torch.float64) if is_micro else (_piece, torch.float32)
    height = tokens.stop - tokens.start if picks is None else len(picks)
    total = torch.zeros(height, rows.stop - rows.start, dtype=dtype, device=a.device)
    first, last = (0, k) if columns is None else (columns.start, columns.stop)
    for whole in block_spans(k, SLICE_K) if is_micro else _spans(a, b):
        span = slice(max(whole.start, first), min(whole.stop, last))
        if span.start >= span.stop:
            continue
        x, w = read(a, tokens, span), read(b, rows, span)
        if picks is not None:
            x = _picked(x, picks)
        if is_summed is not None:
            x, w = _masked(x, is_summed[span]), _masked(w, is_summed[span])
        (_add_span_by_rows if by_rows else _add_span)(total, x, w)
    return total


def _multiply(
    by_rows: bool, a: QTensor | Tensor, b: QTensor | Tensor, bias: Tensor | None, out: Tensor
) -> None:
    for tokens in block_spans(out.shape[0], TILE):
        for rows in block_spans(out.shape[1], TILE):
            total = sums(a, b, tokens, rows, by_rows=by_rows)
            out[tokens, rows].copy_(total if bias is None else total.add_(bias[rows]))


SPEC = KernelSpec(
    name="reference",
    op="matmul",
    signatures=signatures.EVERY,
    build=lambda problem, config, device: functools.partial(_multiply, problem.batch_invariant),
    priority=REFERENCE,
    batch_invariant=True,
    _reads_tiles=True,
)
