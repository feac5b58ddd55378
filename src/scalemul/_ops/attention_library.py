"""Both attention ops as one torch.library op, for torch.compile. Eager calls skip it."""

from typing import Any

import torch
from torch import Tensor

from scalemul._kernels.attention.heads import Cache
from scalemul._kernels.attention.problem import PACKED, PAGED, Operands
from scalemul._ops import attention_eager
from scalemul._ops.attention_problem import Options
from scalemul._ops.op_arguments import SPREAD, arguments_of, operand_of, schema_of
from scalemul._selection.overrides import requested_kernel

# Exported programs hold calls of this op, so it only gains trailing defaults.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    f"_attention(Tensor q, {schema_of('k', 'v')}Tensor? cu_seqlens_q, Tensor key_counts, "
    "Tensor? page_table, Tensor? sinks, str? kernel, bool causal, float? softmax_scale, "
    "SymInt? window, float? logit_cap, bool return_lse) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_OPTIONS = len(Options._fields)


def run(operands: Operands, options: Options, kernel: str | None) -> tuple[Tensor, Tensor]:
    """For operands that have been checked. An lse that is not asked for is empty."""
    q, k, v, starts, counts, table, sinks = operands
    sinks = None if sinks is None else sinks.detach()
    return torch.ops.scalemul._attention(
        q.detach(), *_detached(k), *_detached(v), starts, counts, table, sinks, kernel, *options
    )


def _detached(t: Cache) -> list[Any]:
    return [each.detach() if isinstance(each, Tensor) else each for each in arguments_of(t)]


def _run(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    k, v = operand_of(*arguments[:SPREAD]), operand_of(*arguments[SPREAD : 2 * SPREAD])
    *indices, kernel = arguments[2 * SPREAD : -_OPTIONS]
    operands, options = Operands(q, k, v, *indices), Options(*arguments[-_OPTIONS:])
    op = PACKED if operands.page_table is None else PAGED
    # Read here, so that compiled code obeys an override.
    out, lse = attention_eager.run(op, operands, options, requested_kernel(kernel))
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


def _fake(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(
        q.shape[:2] if arguments[-1] else (0,), dtype=torch.float32
    )


_library.impl("_attention", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_attention", _fake, lib=_library)
