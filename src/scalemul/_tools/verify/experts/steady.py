"""Inputs from which every sound kernel gets the same h, and so the same codes of it.

On random data some h lie at a tie of their rounding. If a block's peak then rounds the other way,
a tenth of its codes change, and the result moves by a good part of the quantization's own noise.

Here a token has one value in each run of 128 columns, under scales that are powers of two. So no
product is rounded, not even by FP8 tensor cores. The weights under those values are drawn again
until each h rounds the same way for every error that is allowed.
"""

import math

import torch
from torch import Generator, Tensor

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import TensorFormat, has_global_scale
from scalemul._ops.quantize import quantize
from scalemul._tools.verify.codes import code_values, largest_value
from scalemul._tools.verify.experts.activations import activated
from scalemul._tools.verify.experts.layer_cases import LayerCase
from scalemul._tools.verify.matrix import Matrix, after_act, matrix_of
from scalemul._tools.verify.oracle import scales_of, values_of

RUN = 128
# Every 16th column holds its block's peak, over weights of zero. So quantizing rounds the others.
PEAK_STEP = 16
SUM_ERROR = 2.0**-13  # in a gate or an up, as a share of its terms' magnitudes, and in h
GATE_ERROR = 2.0**-20  # in the sigmoid or the normal distribution, besides
MAX_DRAWS = 1000


def sparse_tokens(
    case: LayerCase, format: TensorFormat, gain: float, generator: Generator
) -> Tensor:
    """Tokens that use the same columns are equal."""
    assert format.scale is not None
    own, columns = _own_columns(case.k), torch.arange(case.k)
    turns = torch.arange(len(own))[:, None] * (format.scale.block[0] == 1)
    largest = largest_value(format.element)
    largest *= largest_value("e4m3") if has_global_scale(format) else 1
    peaks = gain * math.frexp(largest)[0] * 2.0 ** (3 - (turns + columns // RUN) % 3)
    shares = torch.empty(len(own), case.k).uniform_(0.3, 0.9, generator=generator)
    shares *= 1 - 2 * torch.randint(2, shares.shape, generator=generator)
    shares = shares.where(columns % RUN == own[:, None], 0).where(columns % PEAK_STEP > 0, 1)
    return (peaks * shares)[torch.arange(case.m) % len(own)]


def settle(
    gate_up: Matrix,
    bias: Tensor | None,
    x: Tensor,
    format: TensorFormat,
    case: LayerCase,
    generator: Generator,
) -> None:
    """Changes `gate_up` to suit the `sparse_tokens` x, as `act=` or else `format` rounds them."""
    scale = gate_up.scale if gate_up.global_scale is None else gate_up.global_scale
    if scale is not None:
        scale.copy_(scale.double().log2().floor().exp2())
    pool = gate_up.data[0].flatten().clone()
    gate_up.data[..., ::PEAK_STEP] = 0
    q = matrix_of(quantize(x, format)) if case.act is None else after_act(x, case.act)
    tokens, own = values_of(q), _own_columns(case.k)[: case.m]
    # One entry for each h, of [gate and up, run]. A run that K cuts short counts for nothing.
    expert, row, token = torch.ones(case.experts, case.n, len(own)).nonzero().T[..., None, None]
    rows = (2 * expert + torch.arange(2)[:, None]) * case.n + row
    columns = own[token] + torch.arange(0, case.k, RUN)
    is_inside = (columns < case.k).expand(-1, 2, -1)
    columns = columns.clamp(max=case.k - 1)
    places = rows * case.k + columns
    scales = torch.stack([scales_of(matrix) for matrix in gate_up.matrices])
    factors = tokens[token, columns] * scales.take(places) * is_inside
    added = torch.zeros(rows.shape) if bias is None else bias.take(rows)
    for _ in range(MAX_DRAWS):
        codes = gate_up.data.take(places)
        values = codes if scale is None else code_values(gate_up.format.element).take(codes.long())
        is_left = ~_is_steady(torch.cat([factors * values, added], -1), case, x.dtype)
        if not is_left.any():
            return
        places, factors, added, is_inside = (
            t[is_left] for t in (places, factors, added, is_inside)
        )
        picks = torch.randint(len(pool), (int(is_inside.sum()),), generator=generator)
        gate_up.data.view(-1)[places[is_inside]] = pool[picks]
    raise ScalemulError(f"verify found no steady inputs for the case {case.name!r}")


def _is_steady(terms: Tensor, case: LayerCase, dtype: torch.dtype) -> Tensor:
    """For terms[h, gate and up, term]."""
    (gate, up), (gate_error, up_error) = terms.sum(-1).T, SUM_ERROR * terms.abs().sum(-1).T
    signs = torch.tensor([[-1.0], [1.0]])
    gates, ups = (gate + signs * gate_error)[:, None], up + signs * up_error
    size, share = activated(gates, ups, case.activation)
    h, error = size * share, size.abs() * (GATE_ERROR + SUM_ERROR * share)
    return (h - error).amin((0, 1)).to(dtype) == (h + error).amax((0, 1)).to(dtype)


def _own_columns(k: int) -> Tensor:
    """The first column of each token that differs from those before it, in a mixed order."""
    columns = 41 * torch.arange(RUN) % RUN
    return columns[(columns < k) & (columns % PEAK_STEP > 0)]
