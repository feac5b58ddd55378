"""Quantizes a shard's activations to the codes and scales that the whole layer would give them."""

import bisect
import functools
import operator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    TensorFormat,
    as_format,
    block_of,
    has_global_scale,
    spelled_out,
)
from scalemul._kernels.quantize.bound import activation_format
from scalemul._ops.act import AUTO, INVARIANT_AUTO_TOKENS, choose_act
from scalemul._ops.act_auto import faster_format
from scalemul._ops.invariance import is_invariant
from scalemul._ops.prepare import reading_plan
from scalemul._ops.quantize import quantize, quantize_activations
from scalemul._qtensor import QTensor
from scalemul._selection import registry
from scalemul._selection.layout_names import described_problem
from scalemul._selection.plan import MAX_CACHED_PLANS
from scalemul._selection.problem import Problem
from scalemul._targets import as_target
from scalemul.nn._parallel_share import Share

_MOST_TOKENS = 1 << 24


class WholeWeight(NamedTuple):
    format: str
    n: int
    k: int


def auto_act(whole: WholeWeight, m: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """What "auto" does in the whole layer. Shards differ, and would not all decide alike."""
    if dtype not in DENSE_FORMATS or not m:
        return None
    if not torch.compiler.is_compiling():
        return _chosen(whole, INVARIANT_AUTO_TOKENS if is_invariant() else m, dtype, device)
    # One comparison, so that two graphs serve every M.
    sizes = operator.index(whole.n), operator.index(whole.k)
    fewest, act = _first_choice(whole.format, *sizes, dtype, device)
    return act if act is not None and m >= fewest else None


@functools.lru_cache(maxsize=MAX_CACHED_PLANS)
def _chosen(whole: WholeWeight, m: int, dtype: torch.dtype, device: torch.device) -> str | None:
    if reading_plan(as_format(whole.format), whole.n, whole.k, as_target(device), AUTO, dtype):
        return None  # the whole layer would be prepared
    format = choose_act(_problem(whole, m, dtype, device), AUTO, None).format
    return None if format is None else spelled_out(format)


registry.clear_on_change(_chosen.cache_clear)


@torch.compiler.assume_constant_result
def _first_choice(
    format: str, n: int, k: int, dtype: torch.dtype, device: torch.device
) -> tuple[int, str | None]:
    """The fewest tokens that repay quantizing, and the format that they get."""
    whole = WholeWeight(format, n, k)
    if is_invariant():
        return 1, _chosen(whole, INVARIANT_AUTO_TOKENS, dtype, device)

    def pays(m: int) -> bool:
        return isinstance(faster_format(_problem(whole, m, dtype, device)), TensorFormat)

    fewest = bisect.bisect(range(_MOST_TOKENS), False, lo=1, key=pays)
    return fewest, _chosen(whole, fewest, dtype, device)


def _problem(whole: WholeWeight, m: int, dtype: torch.dtype, device: torch.device) -> Problem:
    x, (w, n, k) = DENSE_FORMATS[dtype], whole
    return described_problem("matmul", as_target(device), a=x, b=w, m=m, n=n, k=k)


def shares_scales(format: TensorFormat, share: Share, is_static: bool) -> bool:
    """Whether some scale of x depends on the columns of more than one rank."""
    return bool(_shared_spans(format, share, is_static))


def quantized_columns(
    x: Tensor, format: TensorFormat, share: Share, global_scale: Tensor | None
) -> QTensor:
    """This rank's columns x[M, k] of the quantized whole. `global_scale` is a static one."""
    spans = _shared_spans(format, share, global_scale is not None)
    peaks = torch.stack([_peak(x, span, share) for span in spans], 1).float()
    dist.all_reduce(peaks, dist.ReduceOp.MAX, group=share.mesh.get_group())
    # Quantizing the peaks gives the scales that quantizing all that they stand for would.
    if _spans_rows(format):
        scale = quantize_activations(peaks, format).scale
        return quantize(x, activation_format(format), scale=scale)
    if has_global_scale(format) and global_scale is None:
        global_scale = quantize_activations(peaks[:, -1:].repeat(1, 2), format).global_scale

    # A cut block is made whole with copies of its peak, which stand in for the other ranks' values.
    side = block_of(format)[1]
    before, after = share.start % side, -share.stop % side if share.stop < share.size else 0
    pieces = [x]
    for column, count, place in ((share.start, before, 0), (share.stop, after, 2)):
        if count:
            at = [start for start, _ in spans].index(column - column % side)
            pieces.insert(place, peaks[:, at : at + 1].to(x.dtype).expand(-1, count))
    padded = torch.cat(pieces, 1) if before or after else x
    if global_scale is None:
        return quantize_activations(padded, format).narrow(1, before, share.length)
    return quantize(padded, format, global_scale=global_scale).narrow(1, before, share.length)


def _shared_spans(format: TensorFormat, share: Share, is_static: bool) -> list[tuple[int, int]]:
    """The columns under each such scale: the blocks that are cut, and then the whole row."""
    needs_row = (_spans_rows(format) or has_global_scale(format)) and not is_static
    row = [(0, share.size)] if needs_row else []
    if _spans_rows(format):
        return row
    side = block_of(format)[1]
    starts = {bound - bound % side for bound in share.bounds[1:-1] if bound % side}
    return [(start, start + side) for start in sorted(starts)] + row


def _spans_rows(format: TensorFormat) -> bool:
    return format.scale is not None and format.scale.block[1] is None


def _peak(x: Tensor, span: tuple[int, int], share: Share) -> Tensor:
    """Over finite values. A NaN or an Inf spoils its row on its own rank, and so in the sum."""
    start, stop = max(span[0], share.start), min(span[1], share.stop)
    if start >= stop:
        return x.new_zeros(x.shape[0])
    return x[:, start - share.start : stop - share.start].abs().nan_to_num_(0, 0).amax(1)
