"""Tensors of heads and KV caches as verify draws and places them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.attention.heads import Cache, has_row_scales
from scalemul._qtensor import assemble
from scalemul._tools.verify.cases import Case, View
from scalemul._tools.verify.codes import code_values, largest_value, worst_code
from scalemul._tools.verify.matrix import Matrix
from scalemul._tools.verify.placed import Part

HUGE = 2**31  # elements


@dataclass(frozen=True, kw_only=True)
class CachedCase(Case):
    """Of n heads of size k, which may have a cache."""

    kv_heads: int = 2
    page_size: int = 0  # 0 with no cache
    has_one_scale: bool = True  # in fp8_tensor; if not, each slot has one
    is_head_major: bool = False  # in memory the cache is [pages, kv_heads, page_size, dim]
    is_huge: bool = False  # its pages lie so far apart that the last are past HUGE
    fixed: tuple[str, ...] = ()  # those of `others` that are its point

    def others(self) -> dict[str, tuple[Any, ...]]:
        """What to offer a kernel that declines it, by field."""
        return {"k": (64, 256), "page_size": (64, 256) if self.page_size else ()}


def variants(case: CachedCase, signature: FormatSignature) -> Iterator[CachedCase]:
    """The case itself, then the same in forms that a choosier kernel may take."""
    others = {name: each for name, each in case.others().items() if name not in case.fixed}
    choices = (dict.fromkeys([getattr(case, name), *each]) for name, each in others.items())
    for values in itertools.product(*choices):
        yield replace(case, **dict(zip(others, values, strict=True)))


def scale_shape(format: TensorFormat, shape: Sequence[int], case: CachedCase) -> tuple[int, ...]:
    """Of a cache [pages, page_size, kv_heads, dim], without the last dimension."""
    if has_row_scales(format):
        return tuple(shape[:3])
    return (1, 1, 1) if case.has_one_scale else (*shape[:2], 1)


def drawn(
    format: TensorFormat, shape: Sequence[int], case: CachedCase, octaves: int, generator: Generator
) -> Matrix:
    """Values of about 1, under scales that differ by up to `octaves` if there are several."""
    values = torch.randn(*shape, generator=generator)
    if format.scale is None:
        return Matrix(format, values.to(format.dtype), None)
    gains = torch.rand(scale_shape(format, shape, case), generator=generator)
    largest = largest_value(format.element)
    codes = (values * largest / 4).clamp(-largest, largest).to(format.dtype).view(torch.uint8)
    return Matrix(format, codes, (octaves * (gains - 0.5)).exp2() * 4 / largest)


def values_of_heads(heads: Matrix) -> Tensor:
    if heads.scale is None:
        return heads.data.double()
    return code_values(heads.format.element).take(heads.data.long()) * heads.scale[..., None]


def nan_of(format: TensorFormat) -> float:
    """As a Matrix holds it."""
    return torch.nan if format.scale is None else worst_code(format.element)


def folded(t: Tensor, case: CachedCase) -> Tensor:
    """A cache in the three dimensions that guarded memory has."""
    return (t.transpose(1, 2) if case.is_head_major else t).flatten(1, 2)


def unfolded(t: Tensor, case: CachedCase) -> Tensor:
    if case.is_head_major:
        return t.unflatten(1, (case.kv_heads, -1)).transpose(1, 2)
    return t.unflatten(1, (-1, case.kv_heads))


def cache_parts(name: str, cache: Matrix, view: View, case: CachedCase) -> dict[str, Part]:
    """FP8 codes stay bytes until `cache_of`."""
    data = folded(cache.data, case)
    if cache.scale is None:
        return {name: Part(data, view)}
    return {
        name: Part(data, view, worst_code(cache.format.element)),
        f"{name}.scale": Part(cache.scale, "transposed" if case.is_head_major else view),
    }


def cache_of(data: Tensor, scale: Tensor | None, format: TensorFormat) -> Cache:
    if scale is None:
        return data
    return assemble(data.view(format.dtype), scale.expand(*data.shape[:2], -1)[..., None], format)


def spread_out(k: Tensor, v: Tensor) -> list[Tensor]:
    """Copies in one allocation, with an eighth of their pages past HUGE and untouched gaps."""
    pages, size = len(k), k[0].numel()
    step = ceil_div(HUGE, max(pages * 7 // 8, 1) * size) * size
    memory = torch.empty((pages - 1) * step + 2 * size, dtype=k.dtype, device=k.device)
    strides = step, *torch.empty(k.shape[1:], device="meta").stride()
    k_far, v_far = (memory.as_strided(k.shape, strides, start) for start in (0, size))
    return [k_far.copy_(k), v_far.copy_(v)]
