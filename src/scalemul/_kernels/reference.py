"""The definition of the product, in PyTorch, for any device. It widens a slice at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from scalemul._formats.blocks import block_indices, block_spans
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import block_of
from scalemul._kernels import signatures
from scalemul._qtensor import QTensor
from scalemul._selection.spec import REFERENCE, KernelSpec

TILE = 2048  # rows and tokens in one piece of the output
SLICE_K = 512


def _widen(codes: Tensor, element_name: str) -> Tensor:
    """Moves the bits into FP16's fields: several times as fast on a CPU as torch's own cast."""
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


def _piece(t: QTensor | Tensor, rows: slice, span: slice) -> tuple[Tensor, Tensor | None]:
    """FP32 values, and the scale of each row if that is still to be applied."""
    if isinstance(t, Tensor):
        return t[rows, span].float(), None
    block_rows, block_k = block_of(t.format)
    codes = _widen(t._codes(rows, span), t.format.element)
    down = block_indices(rows, block_rows, t._offset[0], t.device)
    if block_k == 1:  # the scales change along the summed axis
        return codes * t.scale[down, span], None
    return codes, t.scale[down, (span.start + t._offset[1]) // block_k]


def _add_span(
    total: Tensor, x: tuple[Tensor, Tensor | None], w: tuple[Tensor, Tensor | None]
) -> None:
    (x_values, x_scale), (w_values, w_scale) = x, w
    part = torch.mm(x_values, w_values.T, out=torch.empty_like(total))  # `out` keeps autocast off
    scale = w_scale
    if x_scale is not None:  # the scales meet first, since one may undo the other
        scale = x_scale[:, None] if w_scale is None else x_scale[:, None] * w_scale
    if scale is None:
        total.add_(part)
    else:
        total.addcmul_(part, scale)


def _multiply(a: QTensor | Tensor, b: QTensor | Tensor, bias: Tensor | None, out: Tensor) -> None:
    for tokens in block_spans(out.shape[0], TILE):
        for rows in block_spans(out.shape[1], TILE):
            piece = out[tokens, rows]
            total = piece.new_zeros(piece.shape, dtype=torch.float32)
            for span in _spans(a, b):
                _add_span(total, _piece(a, tokens, span), _piece(b, rows, span))
            piece.copy_(total if bias is None else total.add_(bias[rows]))


SPEC = KernelSpec(
    name="reference",
    op="matmul",
    signatures=signatures.EVERY,
    build=lambda problem, config, device: _multiply,
    priority=REFERENCE,
    _reads_tiles=True,
)
