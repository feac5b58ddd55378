"""A case's numbers. They are drawn on the CPU from a seed, so every device sees the same."""

from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat, block_of
from scalemul._tools.verify.cases import Case
from scalemul._tools.verify.codes import code_values, finite_codes

SHARD_MARGIN = 16  # rows or columns of the whole weight that follow a shard


@dataclass(frozen=True)
class Inputs:
    """`b` is the whole weight, before any shard is cut. With a `scale`, it holds codes as bytes."""

    a: Tensor
    b: Tensor
    scale: Tensor | None
    bias: Tensor | None


def blank_inputs(signature: FormatSignature, case: Case) -> Inputs:
    """The shapes and dtypes, with no values yet."""
    format, a = signature["b"], torch.empty(case.m, case.k, dtype=signature["a"].dtype)
    bias = None if case.bias_dtype is None else torch.empty(case.n, dtype=case.bias_dtype)
    shape = [
        size + (start and start + SHARD_MARGIN)
        for size, start in zip((case.n, case.k), case.shard_start, strict=True)
    ]
    if format.scale is None:
        return Inputs(a, torch.empty(shape, dtype=format.dtype), None, bias)
    scale = torch.empty(*map(ceil_div, shape, block_of(format)), dtype=torch.float32)
    return Inputs(a, torch.empty(shape, dtype=torch.uint8), scale, bias)


def inputs_for(signature: FormatSignature, case: Case) -> Inputs:
    inputs, generator = blank_inputs(signature, case), Generator().manual_seed(0)
    inputs.a.normal_(generator=generator)
    if inputs.bias is not None:
        inputs.bias.normal_(std=4, generator=generator)  # about the size of the sums
    if inputs.scale is None:
        inputs.b.normal_(generator=generator)
    else:
        _draw_weight(inputs.b, inputs.scale, signature["b"], generator)
    _HARD_VALUES[case.values](inputs, signature["b"])
    if case.views[0] == "expanded":
        return replace(inputs, a=inputs.a[:1].expand_as(inputs.a))
    return inputs


def _draw_weight(codes: Tensor, scale: Tensor, format: TensorFormat, generator: Generator) -> None:
    """Codes of both signs up to the largest, under scales that keep every result within FP16.

    Neighbouring scales differ by about 4 or 8 times, and none is a power of two. The last block of
    the first row has the largest, so that a fault in K's tail cannot hide behind the other blocks.
    """
    sizes = code_values(format.element).abs().nan_to_num(0)
    large = (sizes > sizes.max() / 16).nonzero().flatten().to(torch.uint8)
    codes.copy_(large.take(torch.randint(len(large), codes.shape, generator=generator)))
    down, across = _block_indices(scale)
    scale.uniform_(1.05, 1.45, generator=generator)
    scale /= sizes.max() * 2 ** ((2 * down + 3 * across.flip(0)) % 5)


def _block_indices(scale: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(scale.shape[0])[:, None], torch.arange(scale.shape[1])


def _every_code(inputs: Inputs, format: TensorFormat) -> None:
    """Each column holds them all and each token picks one column, so a result is one code."""
    assert inputs.scale is not None
    codes, (n, k) = finite_codes(format.element), inputs.b.shape
    inputs.b.copy_(codes[(torch.arange(n)[:, None] + 3 * torch.arange(k)) % len(codes)])
    inputs.scale.fill_(1)
    tokens = torch.arange(len(inputs.a))
    inputs.a.zero_()[tokens, 41 * tokens % k] = 1


def _extreme_scales(inputs: Inputs, format: TensorFormat) -> None:
    """Rows of blocks near 2^-30, rows near 2^20, and rows in which the two take turns."""
    assert inputs.scale is not None
    down, across = _block_indices(inputs.scale)
    is_large = torch.where(down % 3 == 2, across % 2, down % 3) == 1
    inputs.scale.copy_(inputs.scale.frexp().mantissa * torch.where(is_large, 2.0**20, 2.0**-30))


def _zeros(inputs: Inputs, format: TensorFormat) -> None:
    inputs.a[1::5] = 0
    inputs.b[3::50] = 0
    if inputs.scale is not None:
        rows, columns = block_of(format)
        inputs.b[:rows, :columns] = 0
        inputs.scale[-1, 1::2] = 0


def _not_finite(inputs: Inputs, format: TensorFormat) -> None:
    """At the ends of their rows, where a read past a neighbouring row would meet them."""
    inputs.a[0::5, -1] = torch.nan
    inputs.a[2::5, 0] = torch.inf


_HARD_VALUES = {
    "random": lambda inputs, format: None,
    "every code": _every_code,
    "extreme scales": _extreme_scales,
    "zeros": _zeros,
    "not finite": _not_finite,
}
