"""The definition of quantizing: PyTorch, a slice at a time, with the same bits on every device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from scalemul._formats.blocks import WHOLE, ceil_div
from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.quantize.recipe import SMALLEST_SCALE, Recipe, largest_value, peak_rule
from scalemul._qtensor import QTensor, row_slices

Block = tuple[int, int]


def launch(recipe: Recipe, t: Tensor, given: Sequence[Tensor], results: Sequence[QTensor]) -> None:
    t = t.detach()
    for index, (dim, q) in enumerate(zip(recipe.dims, results, strict=True)):
        _fill(q, t, given[index] if given else None, recipe.peak_block(dim), recipe)


def _fill(q: QTensor, t: Tensor, given: Tensor | None, block: Block, recipe: Recipe) -> None:
    if not t.numel():  # a row of no columns still has a scale
        q.scale.copy_(_scales(torch.zeros_like(q.scale), given, recipe))
        return
    slices = row_slices(t.shape, 1 if block[0] == WHOLE else block[0])
    if block[0] == WHOLE:
        peak = _peaks(_blocks(t[..., slices[0], :], block), recipe)
        for rows in slices[1:]:
            peak = peak.maximum(_peaks(_blocks(t[..., rows, :], block), recipe))
    for rows in slices:
        values, height = _blocks(t[..., rows, :], block), rows.stop - rows.start
        down = slice(rows.start // block[0], ceil_div(rows.stop, block[0]))
        if block[0] != WHOLE:
            peak = _peaks(values, recipe)
        scale = _scales(peak, None if given is None else given[..., down, None, :, None], recipe)
        codes = _encode(values, scale, q.format).flatten(-2).flatten(-3, -2)
        q.data[..., rows, :] = codes[..., :height, : t.shape[-1]]
        if recipe.isolates_rows:
            scale = scale.where(values.isfinite().all(-1, keepdim=True), torch.nan)
            q.scale[..., rows, :] = scale.squeeze(-1).flatten(-3, -2)[..., :height, :]
        else:
            q.scale[..., down, :] = scale.where(peak.isfinite(), torch.nan).squeeze((-3, -1))


def _blocks(t: Tensor, block: Block) -> Tensor:
    """FP32 values as [..., blocks down, rows, blocks across, columns], padded with zeros."""
    rows, columns = t.shape[-2:]
    height, width = min(block[0], rows), min(block[1], columns)
    values = t.float()
    if rows % height or columns % width:
        values = pad(values, (0, -columns % width, 0, -rows % height))
    return values.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def _peaks(values: Tensor, recipe: Recipe) -> Tensor:
    sizes = values.abs()
    return (sizes.nan_to_num_(0, 0) if recipe.isolates_rows else sizes).amax((-3, -1), keepdim=True)


def _scales(peak: Tensor, given: Tensor | None, recipe: Recipe) -> Tensor:
    """What each block is divided by: a normal, positive number or NaN."""
    if given is None:
        largest, doublings = peak_rule(recipe.format.element)
        # On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds twice.
        scale = (peak / torch.full_like(peak, largest)).clamp_min(SMALLEST_SCALE) * 2**doublings
    else:
        scale = given.clamp_min(SMALLEST_SCALE).where(given >= 0, torch.inf)
    if recipe.power_of_two:
        bits = scale.where(scale.isfinite(), torch.inf).view(torch.int32)
        scale = ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return scale.where(scale.isfinite(), torch.nan)


def _encode(values: Tensor, scale: Tensor, format: TensorFormat) -> Tensor:
    """Where the value or the scale is not finite, the code is 0."""
    largest = largest_value(format.element)
    quotients = values.nan_to_num(0, 0, 0).div_(scale).clamp(-largest, largest).nan_to_num_(0)
    return (quotients.round_() if format.element == "int8" else quotients).to(format.dtype)
