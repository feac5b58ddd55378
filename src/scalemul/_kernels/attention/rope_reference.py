"""The definition of `rope`, in PyTorch. It reads no device value on the host."""

import functools

import torch
from torch import Tensor

from scalemul._formats.fp8 import FP8_ELEMENTS, MAGNITUDE, SIGN
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import DENSE_FORMATS, TensorFormat
from scalemul._kernels.attention.heads import FP8_CACHES, Cache, has_row_scales
from scalemul._kernels.attention.rope_problem import ROPE, RopeProblem
from scalemul._kernels.quantize import reference as quantizer
from scalemul._kernels.quantize.bound import allocate, storages_of
from scalemul._kernels.quantize.recipe import SMALLEST_SCALE, Recipe
from scalemul._qtensor import QTensor
from scalemul._selection.spec import REFERENCE, KernelSpec


def nan_code(format: TensorFormat) -> int:
    return SIGN if FP8_ELEMENTS[format.element].is_fnuz else MAGNITUDE


def _rotate(problem: RopeProblem, x: Tensor, angles: Tensor, out: Tensor) -> None:
    width, half = problem.width, problem.width // 2
    if problem.style == "neox":
        firsts, seconds = slice(0, half), slice(half, width)
    else:
        firsts, seconds = slice(0, width, 2), slice(1, width, 2)
    a, b = x[..., firsts].float(), x[..., seconds].float()
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    out[..., firsts], out[..., seconds] = a * cos - b * sin, b * cos + a * sin
    if not problem.inplace:
        out[..., width:] = x[..., width:]


def _quantized(x: Tensor, format: TensorFormat, *given: Tensor) -> QTensor:
    recipe = Recipe(format)
    results = allocate(x, storages_of(x.shape, recipe))
    quantizer.launch(recipe, x, given, results)
    return results[0]


def _write(x: Tensor, cache: Cache, slots: Tensor) -> None:
    """Leaving tokens out would need their count on the host, so a skipped one repeats another.

    If all are skipped, they put back what the first slot holds.
    """
    pages, page_size = cache.shape[:2]
    is_kept = (slots >= 0) & (slots < pages * page_size)
    tokens = torch.arange(len(slots), device=slots.device).where(is_kept, is_kept.int().argmax())
    x, slots, is_kept = x[tokens], slots.where(is_kept, 0)[tokens], is_kept[tokens, None, None]
    at = slots // page_size, slots % page_size
    if not isinstance(cache, QTensor):
        parts = [(cache, x)]
    elif has_row_scales(cache.format):
        q = _quantized(x, cache.format)
        parts = [(cache.data.view(torch.uint8), q.data.view(torch.uint8)), (cache.scale, q.scale)]
    else:  # each value is a matrix of its own, so that its scale shows whether it is sound
        given = cache.scale[at].expand(x.shape)[..., None, None]
        q = _quantized(x[..., None, None], cache.format, given)
        codes = q.data.view(torch.uint8).masked_fill(
            ~(q.scale > SMALLEST_SCALE), nan_code(cache.format)
        )
        parts = [(cache.data.view(torch.uint8), codes.view(x.shape))]
    for whole, new in parts:
        whole.data[at] = new.where(is_kept, whole[at])


def _rope(
    problem: RopeProblem,
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    cos_sin: Tensor,
    v: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    slots: Tensor,
    q_out: Tensor,
    k_out: Tensor,
) -> None:
    rows = positions.long().clamp(0, len(cos_sin) - 1)
    angles = cos_sin[rows].float().masked_fill((rows != positions)[:, None], torch.nan)
    _rotate(problem, q, angles, q_out)
    _rotate(problem, k, angles, k_out)
    if problem.write and k_cache.shape.numel():
        _write(k_out, k_cache, slots.long())
        _write(v, v_cache, slots.long())


SPEC = KernelSpec(
    name="reference",
    op=ROPE,
    signatures=[
        format_signature(q=q, kv=kv) for q in DENSE_FORMATS.values() for kv in (q, *FP8_CACHES)
    ],
    build=lambda problem, config, device: functools.partial(_rope, problem),
    priority=REFERENCE,
)
