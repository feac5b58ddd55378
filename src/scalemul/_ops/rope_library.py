"""`rope` as torch.library ops, for torch.compile and tracers. Eager calls skip them."""

import functools
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import WHOLE
from scalemul._kernels.attention.heads import has_row_scales
from scalemul._ops import rope_eager
from scalemul._ops.op_arguments import operand_of
from scalemul._ops.rope_problem import Operands
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import requested_kernel

# Exported programs hold calls of these ops, so they only gain trailing defaults. The scales of
# fp8_tensor are only read, and may be expanded, so they cannot go where those of fp8_row do.
_REST = (
    "Tensor cos_sin, Tensor? v, Tensor(c!)? k_cache, Tensor(d!)? v_cache, Tensor? slots, "
    "Tensor(e!)? k_row_scale, Tensor(f!)? v_row_scale, Tensor? k_scale, Tensor? v_scale, "
    "str style, str? kernel"
)
_library = torch.library.Library("scalemul", "FRAGMENT")
for _schema in (
    f"_rope(Tensor positions, Tensor q, Tensor k, {_REST}) -> (Tensor, Tensor)",
    f"_rope_in_place(Tensor positions, Tensor(a!) q, Tensor(b!) k, {_REST}) -> ()",
):
    _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))


def run(operands: Operands, style: str, inplace: bool, kernel: str | None) -> tuple[Tensor, Tensor]:
    """For operands that have been checked, and that need no gradient."""
    positions, q, k, cos_sin, v, k_cache, v_cache, slots = operands
    scales: list[Tensor | None] = [None] * 4
    if isinstance(k_cache, QTensor):
        pair = [k_cache.scale, v_cache.scale]
        scales = [*pair, None, None] if has_row_scales(k_cache.format) else [None, None, *pair]
        k_cache, v_cache = k_cache.data, v_cache.data
    arguments = positions, q, k, cos_sin, v, k_cache, v_cache, slots, *scales, style, kernel
    if not inplace:
        return torch.ops.scalemul._rope(*arguments)
    torch.ops.scalemul._rope_in_place(*arguments)
    return q, k


def cache_of(data: Any, row_scale: Tensor | None, scale: Tensor | None) -> Any:
    rows, scale = (WHOLE, scale) if row_scale is None else (1, row_scale)
    return operand_of(data, scale, [rows, WHOLE, 0, 0], None, None)


def _run(inplace: bool, *arguments: Any) -> tuple[Tensor, Tensor] | None:
    *inputs, k_cache, v_cache, slots, k_rows, v_rows, k_scale, v_scale, style, kernel = arguments
    caches = cache_of(k_cache, k_rows, k_scale), cache_of(v_cache, v_rows, v_scale)
    # Read here, so that compiled code obeys an override.
    results = rope_eager.run((*inputs, *caches, slots), style, inplace, requested_kernel(kernel))
    return None if inplace else results


def _fake(positions: Tensor, q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


_library.impl("_rope", functools.partial(_run, False), "CompositeExplicitAutograd")
_library.impl("_rope_in_place", functools.partial(_run, True), "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_rope", _fake, lib=_library)
torch.library.register_fake("scalemul::_rope_in_place", lambda *arguments: None, lib=_library)
