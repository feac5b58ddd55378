"""The definition of quantizing: PyTorch, a slice at a time, with the same bits on every device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from scalemul._formats.blocks import WHOLE, ceil_div
from scalemul._formats.microscaling import (
    E2M1_LARGEST,
    E4M3_NAN,
    E8M0_NAN,
    encode_e2m1,
    pack_nibbles,
    scale_values,
)
from scalemul._formats.swizzle import swizzle
from scalemul._formats.tensor_format import TensorFormat, is_microscaled, long_axis
from scalemul._kernels.quantize.recipe import (
    LARGEST_E4M3,
    SMALLEST_E4M3,
    SMALLEST_SCALE,
    UNCONTROLLED,
    Controls,
    Recipe,
    exponent_rule,
    largest_value,
    peak_rule,
)
from scalemul._qtensor import QTensor, row_slices, scale_shape

Block = tuple[int, int]
# A slice has about ten FP32 temporaries. These fit a CPU's cache, and add little to a load's peak.
_CPU_SLICE_ELEMENTS = 1 << 17


def launch(
    recipe: Recipe,
    t: Tensor,
    given: Sequence[Tensor],
    results: Sequence[QTensor],
    controls: Controls = UNCONTROLLED,
) -> None:
    t, fill = t.detach(), _fill_microscaled if is_microscaled(recipe.format) else _fill
    if controls.end is not None:
        t = t.where(torch.arange(t.shape[-2], device=t.device)[:, None] < controls.end, 0)
    for index, (dim, result) in enumerate(zip(recipe.dims, results, strict=True)):
        q = result.T if recipe.turns(dim) else result
        below, beside = (q.shape[axis] - t.shape[axis] for axis in (-2, -1))
        padded = pad(t, (0, beside, 0, below)) if below or beside else t
        if recipe.isolates_rows and dim == -2:  # its rows are the tensor's columns
            fill(q.T, padded.mT, None, recipe.peak_block(-1), recipe)
        else:
            fill(q, padded, given[index] if given else None, recipe.peak_block(dim), recipe)


def _slices(t: Tensor, multiple: int = 1) -> list[slice]:
    return row_slices(t.shape, multiple, _CPU_SLICE_ELEMENTS if t.is_cpu else WHOLE)


def _fill(q: QTensor, t: Tensor, given: Tensor | None, block: Block, recipe: Recipe) -> None:
    if not t.numel():  # a row of no columns still has a scale
        q.scale.copy_(_scales(torch.zeros_like(q.scale), given, recipe))
        return
    slices = _slices(t, 1 if block[0] == WHOLE else block[0])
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


def _fill_microscaled(
    q: QTensor, t: Tensor, given: Tensor | None, block: Block, recipe: Recipe
) -> None:
    axis, whole = long_axis(q.format), None
    if q.global_scale is not None:
        whole = _global_scales(t, given)
        q.global_scale.copy_(whole[..., 0, 0])
    if not t.numel():
        return
    scales = q.scale
    if recipe.is_swizzled:
        scales = scales.new_empty(scale_shape(t.shape, q.format))
    for rows in _slices(t, block[0]):
        values = _blocks(t[..., rows, :], block)
        if whole is None:
            scale, divisor = _mx_scales(_peaks(values, recipe), recipe)
        else:
            values, scale, divisor = _nvfp4_scales(values, whole[..., None, None], recipe)
        codes = _encode(values, divisor, q.format).flatten(-2).flatten(-3, -2)
        codes, stored = codes[..., : rows.stop - rows.start, : t.shape[-1]], rows
        if q.format.element == "e2m1":
            codes = pack_nibbles(codes, axis)
            stored = rows if axis == -1 else slice(rows.start // 2, rows.stop // 2)
        q.data[..., stored, :] = codes
        down = slice(rows.start // block[0], ceil_div(rows.stop, block[0]))
        scales.view(torch.uint8)[..., down, :] = scale.squeeze((-3, -1))
    if recipe.is_swizzled:
        q.scale.view(torch.uint8).copy_(
            swizzle(scales if axis == -1 else scales.mT).view(torch.uint8)
        )


def _mx_scales(peak: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Each block's scale as a byte, and as the number that it is divided by."""
    bits = peak.view(torch.int32) + exponent_rule(recipe.format.element, recipe.scale_rule)
    scale = (bits >> 23).clamp_min(0).where(peak.isfinite(), E8M0_NAN).to(torch.uint8)
    return scale, scale_values(scale.view(torch.float8_e8m0fnu))


def _global_scales(t: Tensor, given: Tensor | None) -> Tensor:
    """Of shape [..., 1, 1]. A NaN or an Inf spoils its own block, so the peak leaves them out."""
    if given is not None:
        return given.clamp_min(SMALLEST_SCALE).where((given >= 0) & given.isfinite(), torch.nan)
    peak = t.new_zeros((*t.shape[:-2], 1, 1), dtype=torch.float32)
    for rows in _slices(t) if t.numel() else ():
        peak = peak.maximum(t[..., rows, :].abs().nan_to_num_(0, 0).amax((-2, -1), keepdim=True))
    return (peak / torch.full_like(peak, E2M1_LARGEST * LARGEST_E4M3)).clamp_min(SMALLEST_SCALE)


def _nvfp4_scales(values: Tensor, whole: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor, Tensor]:
    """The values, each block's scale as a byte, and what the block is divided by.

    Values and divisors leave out the global scale's power of two, so its products stay normal.
    """
    mantissa = (whole.view(torch.int32) & 0x7FFFFF | 0x40000000).view(torch.float32)  # in [2, 4)
    power, peak = mantissa / whole, _peaks(values, recipe)
    is_sound = peak.isfinite() & whole.isfinite()
    ideal = (peak * power / (mantissa * E2M1_LARGEST)).clamp(SMALLEST_E4M3, LARGEST_E4M3)
    scale = ideal.to(torch.float8_e4m3fn)
    divisor = (scale.float() * mantissa).where(is_sound, torch.nan)
    values = (values * power).clamp(-(2.0**20), 2.0**20)  # which still saturates
    return values, scale.view(torch.uint8).where(is_sound, E4M3_NAN), divisor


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
    if format.element == "e2m1":
        return encode_e2m1(quotients)
    return (quotients.round_() if format.element == "int8" else quotients).to(format.dtype)
