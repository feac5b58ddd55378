"""Quantizes a tensor in PyTorch, a slice at a time, with the same bits on every device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from scalemul._errors import FormatError
from scalemul._formats.blocks import ceil_div
from scalemul._formats.fp8 import FP8_ELEMENTS, Fp8, relabelled
from scalemul._formats.tensor_format import FormatLike, as_scaled_format, block_of, dense_format
from scalemul._qtensor import QTensor, assemble, check_tensor, row_slices, scale_shape
from scalemul._targets.fp8_types import format_on_device


def quantize(t: Tensor, format: FormatLike, *, dim: int = -1) -> QTensor:
    """Quantizes a matrix or a stack of them. `dim` is the axis that a product will sum over.

    Each block's scale maps its largest magnitude to the element's largest, and values round to
    nearest even. A block with a NaN or an Inf gets a scale that is not finite. A fnuz element gets
    the same values as its OCP twin, so that either moves to the other exactly.
    """
    as_scaled_format(format)
    check_tensor(t, "t")
    format = format_on_device(format, t.device)
    dense_format(t.dtype, "t")
    if t.ndim < 2:
        raise FormatError(f"t has shape {list(t.shape)}; expected [N, K] or a stack of them")
    if dim in (-2, t.ndim - 2):
        return quantize(t.mT, format).T
    if dim not in (-1, t.ndim - 1):
        raise FormatError(f"dim is {dim!r}; expected one of t's last two dimensions")

    t, block, element = t.detach(), block_of(format), FP8_ELEMENTS[format.element]
    data = t.new_empty(t.shape, dtype=format.dtype)
    scale = t.new_empty(scale_shape(t.shape, format), dtype=torch.float32)
    for rows in row_slices(t.shape, block[0]):
        blocks = slice(rows.start // block[0], ceil_div(rows.stop, block[0]))
        data[..., rows, :], scale[..., blocks, :] = _encode(t[..., rows, :], block, element)
    return assemble(data, scale, format)


def _encode(t: Tensor, block: tuple[int, int], element: Fp8) -> tuple[Tensor, Tensor]:
    if element.is_fnuz:
        twin = FP8_ELEMENTS[element.twin]
        codes, scale = _encode(t, block, twin)
        return relabelled(codes, twin), scale * 2
    rows, columns = t.shape[-2:]
    padded = pad(t.float(), (0, -columns % block[1], 0, -rows % block[0]))
    blocks = padded.unflatten(-1, (ceil_div(columns, block[1]), block[1]))
    blocks = blocks.unflatten(-3, (ceil_div(rows, block[0]), block[0]))
    largest = torch.finfo(element.dtype).max
    peak = blocks.abs().amax((-3, -1), keepdim=True)
    # On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds differently.
    scale = (peak / torch.full_like(peak, largest)).clamp_min(torch.finfo(torch.float32).tiny)
    codes = (blocks / scale).clamp_(-largest, largest).to(element.dtype).reshape(padded.shape)
    return codes[..., :rows, :columns], scale.squeeze((-3, -1))
