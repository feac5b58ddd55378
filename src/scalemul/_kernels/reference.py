"""The definition of the product, in PyTorch, for any device. It widens a slice at a time."""

import torch
from torch import Tensor

from scalemul._formats.blocks import block_indices, block_spans
from scalemul._formats.fp8 import FP8_ELEMENTS, Fp8
from scalemul._formats.tensor_format import block_of
from scalemul._kernels import signatures
from scalemul._qtensor import QTensor
from scalemul._selection.spec import REFERENCE, KernelSpec

TILE = 2048  # rows and tokens in one piece of the output
DENSE_SLICE_K = 512


def _widen(codes: Tensor, element: Fp8) -> Tensor:
    """Moves the bits into FP16's fields: several times as fast on a CPU as torch's own cast."""
    if element.fills_fp16_exponent:
        return codes.float()
    bits = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(10 - element.mantissa_bits)
    bits.bitwise_and_(element.field_mask(10) - 0x10000)
    return bits.view(torch.float16).float().mul_(2.0 ** (15 - element.bias))


def _add_scaled(total: Tensor, a: Tensor, b: QTensor, rows: slice) -> None:
    block_rows, block_k = block_of(b.format)
    scales = b.scale[block_indices(rows, block_rows, b._offset[0], b.device)]
    part, element = torch.empty_like(total), FP8_ELEMENTS[b.format.element]
    for block, span in enumerate(block_spans(a.shape[1], block_k, b._offset[1])):
        torch.mm(a[:, span].float(), _widen(b.data[rows, span], element).T, out=part)
        total.addcmul_(part, scales[:, block])


def _add_dense(total: Tensor, a: Tensor, b: Tensor, rows: slice) -> None:
    for span in block_spans(a.shape[1], DENSE_SLICE_K):
        total.addmm_(a[:, span].float(), b[rows, span].float().T)


def _multiply(a: Tensor, b: QTensor | Tensor, bias: Tensor | None, out: Tensor) -> None:
    for tokens in block_spans(out.shape[0], TILE):
        for rows in block_spans(out.shape[1], TILE):
            piece = out[tokens, rows]
            total = piece.new_zeros(piece.shape, dtype=torch.float32)
            if isinstance(b, QTensor):
                _add_scaled(total, a[tokens], b, rows)
            else:
                _add_dense(total, a[tokens], b, rows)
            piece.copy_(total if bias is None else total.add_(bias[rows]))


SPEC = KernelSpec(
    name="reference",
    op="matmul",
    signatures=signatures.WEIGHT_ONLY | signatures.DENSE,
    build=lambda problem, config, device: _multiply,
    priority=REFERENCE,
)
