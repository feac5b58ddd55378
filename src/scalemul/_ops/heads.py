"""Checks the operands that the attention ops share: tensors of heads, indices and KV caches."""

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import TensorFormat, dense_format
from scalemul._kernels.attention.heads import CACHE_FORMAT_NAMES, FP8_CACHES, Cache
from scalemul._ops.checks import check_devices
from scalemul._qtensor import STANDARD, QTensor, check_tensor
from scalemul._qtensor.grid import with_fixed_sides

TOKENS = ("tokens", "heads", "dim")
PAGES = ("pages", "page_size", "kv_heads", "dim")


def check_heads(t: Tensor, name: str, q: Tensor | None = None) -> None:
    """Of [tokens, heads, dim], with the dtype, device and head size of `q` if that is given."""
    check_tensor(t, name)
    dense_format(t.dtype, name)
    _check_dimensions(t, name, TOKENS)
    if q is not None:
        _check_dtype(t, name, q)
        _check_beside(t, name, q)


def check_caches(k_cache: Cache, v_cache: Cache, q: Tensor) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if isinstance(cache, QTensor):
            _check_cache_format(cache, name)
        else:
            check_tensor(cache, name, "a torch.Tensor or a QTensor")
            _check_dtype(cache, name, q, "; wrap an FP8 cache and its scales in a QTensor")
        _check_dimensions(cache, name, PAGES)
        _check_beside(cache, name, q)
    if (found := heads_format(v_cache)) != (expected := heads_format(k_cache)):
        raise FormatError(f"v_cache is {found}; expected {expected}, as k_cache is")
    if v_cache.shape != k_cache.shape:
        raise FormatError(
            f"v_cache has shape {list(v_cache.shape)}; expected {list(k_cache.shape)}, as k_cache"
        )
    if k_cache.shape[1] == 0:
        raise FormatError("k_cache has a page_size of 0; expected 1 or more")


def check_indices(
    t: Tensor, name: str, dimensions: tuple[str, ...], q: Tensor, dtypes: tuple[torch.dtype, ...]
) -> None:
    check_tensor(t, name)
    if t.dtype not in dtypes:
        raise FormatError(f"{name} has dtype {t.dtype}; expected {' or '.join(map(str, dtypes))}")
    _check_dimensions(t, name, dimensions)
    check_devices(q, "q", {name: t})


def heads_format(t: Cache) -> TensorFormat:
    """Of one that has been checked."""
    return (
        with_fixed_sides(t.format) if isinstance(t, QTensor) else dense_format(t.dtype, "a cache")
    )


def _check_cache_format(cache: QTensor, name: str) -> None:
    if heads_format(cache) not in FP8_CACHES or cache._packing != STANDARD:
        names = " or ".join(CACHE_FORMAT_NAMES)
        raise FormatError(f"{name} is {cache!r}; expected {names} as stored, or q's dtype")


def _check_dimensions(t: Cache, name: str, dimensions: tuple[str, ...]) -> None:
    if len(t.shape) != len(dimensions):
        raise FormatError(f"{name} has shape {list(t.shape)}; expected [{', '.join(dimensions)}]")


def _check_dtype(t: Tensor, name: str, q: Tensor, hint_for_fp8: str = "") -> None:
    if t.dtype != q.dtype:
        hint = hint_for_fp8 * (t.dtype.itemsize == 1)
        raise FormatError(f"{name} has dtype {t.dtype}; expected {q.dtype}, as q has{hint}")


def _check_beside(t: Cache, name: str, q: Tensor) -> None:
    check_devices(q, "q", {name: t})
    if t.shape[-1] != q.shape[-1]:
        raise FormatError(
            f"{name} has a head size of {t.shape[-1]}; expected {q.shape[-1]}, as q has"
        )
