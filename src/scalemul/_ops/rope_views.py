"""Splits a compiled `rope` into an op for each write, where Inductor would misplace the writes.

In PyTorch 2.11 to 2.13 it gives a custom op the wrong memory, with no error, if what is written is

- two inputs of the graph that share a storage, such as `kv[0]` and `kv[1]`;
- a view, made in the graph, of an input that starts inside its storage, such as `pool[layer]`;
- a view whose offset is symbolic.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, mb_unwrap_functional_tensor

from scalemul._errors import FormatError
from scalemul._ops import rope_eager, rope_library
from scalemul._ops.rope_problem import Operands
from scalemul._selection.overrides import requested_kernel

# A cache's parts come as tensors of the graph that are no views, each with a view from `_located`.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_rope_store(str name, Tensor x, Tensor(a!) data, SymInt[] data_view, Tensor(b!)? row_scale, "
    "SymInt[] row_scale_view, Tensor? scale, Tensor slots, str? kernel) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def _base_of(t: Tensor) -> Tensor:
    bases = t._base, getattr(t, "_inference_mode_base", None), t
    return next(base for base in bases if base is not None and base.dtype == t.dtype)


def _located(t: Tensor | None) -> tuple[Tensor | None, list[Any]]:
    """Its base, and its shape, strides and offset from that."""
    if t is None:
        return None, []
    base = _base_of(t)
    return base, [*t.shape, *t.stride(), t.storage_offset() - base.storage_offset()]


def _view_of(base: Tensor | None, view: list[int]) -> Tensor | None:
    if base is None:
        return None
    return base.as_strided(view[:4], view[4:8], base.storage_offset() + view[8])


def _store(name: str, x: Tensor, *arguments: Any) -> None:
    data, data_view, row_scale, row_scale_view, scale, slots, kernel = arguments
    parts = _view_of(data, data_view), _view_of(row_scale, row_scale_view), scale
    rope_eager.store(name, x, rope_library.cache_of(*parts), slots, requested_kernel(kernel))


def _share_a_storage(written: list[Tensor]) -> bool:
    """Views of one tensor of the graph do not count."""
    bases = {id(base): base for base in map(_base_of, written)}.values()
    storages = {mb_unwrap_functional_tensor(base).untyped_storage()._cdata for base in bases}
    return len(storages) < len(bases)


def _is_view_at_an_offset(t: Tensor) -> bool:
    offsets = (base := _base_of(t)).storage_offset(), t.storage_offset()
    is_symbolic = any(isinstance(offset, torch.SymInt) for offset in offsets)
    return base is not t and (is_symbolic or offsets[0] != 0)


def _functionalize(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    positions, q, k, cos_sin, v, k_cache, v_cache, slots, *scales, style, kernel = arguments
    inplace = op is torch.ops.scalemul._rope_in_place.default
    written = [t for t in (*(q, k) * inplace, k_cache, v_cache, *scales[:2]) if t is not None]
    if not (_share_a_storage(written) or any(map(_is_view_at_an_offset, written))):
        return mode.__torch_dispatch__(op, types, arguments, keywords)
    with mode:
        turned = rope_library.run(Operands(positions, q, k, cos_sin), style, False, kernel)
        keys: tuple[Any, ...] = "k_cache", turned[1], k_cache, *scales[::2]
        values: tuple[Any, ...] = "v_cache", v, v_cache, *scales[1::2]
        for name, x, data, row_scale, scale in () if v is None else (keys, values):
            if row_scale is not None and _share_a_storage([data, row_scale]):
                raise FormatError(
                    f"{name} has its data and scale in one storage; expected a storage for each, "
                    "under torch.compile"
                )
            parts = *_located(data), *_located(row_scale), scale
            torch.ops.scalemul._rope_store(name, x, *parts, slots, kernel)
        if inplace:
            q.copy_(turned[0])
            k.copy_(turned[1])
    return None if inplace else turned


_library.impl("_rope_store", _store, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_rope_store", lambda *arguments: None, lib=_library)
for _name in ("scalemul::_rope", "scalemul::_rope_in_place"):
    torch.library.register_torch_dispatch(_name, FunctionalTensorMode, _functionalize, lib=_library)
