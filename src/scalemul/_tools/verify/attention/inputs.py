"""The operands of an attention case. Whatever a call must not use is NaN, or a wild index."""

import itertools
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._kernels.attention.heads import has_row_scales
from scalemul._tools.verify.attention.caches import drawn, nan_of, scale_shape, values_of_heads
from scalemul._tools.verify.attention.cases import AttentionCase
from scalemul._tools.verify.attention.oracle import visible
from scalemul._tools.verify.codes import finite_codes
from scalemul._tools.verify.matrix import Matrix

WILD = 2**31 - 1
KEY_OCTAVES, VALUE_OCTAVES = 3, 6  # over which their scales vary

_Arrangement = tuple[dict[str, Tensor], list[Tensor], tuple[int, ...]]  # and the shape of k and v


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Matrix  # packed, or a cache
    v: Matrix
    sinks: Tensor | None
    indices: dict[str, Tensor]  # by the names of the op's arguments
    # For each sequence, its keys' places in k and v, counted in tokens. -1 is out of range.
    places: list[Tensor]

    def sequences(self) -> list[tuple[Tensor, Tensor]]:
        """Each one's keys and values, which are NaN where their place is out of range."""
        k, v = (values_of_heads(t).flatten(0, -3) for t in (self.k, self.v))
        return [
            (k[at].where(is_in, torch.nan), v[at].where(is_in, torch.nan))
            for at, is_in in ((at, (at >= 0)[:, None, None]) for at in self.places)
        ]


def blank_inputs(signature: FormatSignature, case: AttentionCase) -> Inputs:
    """With only the right shapes and dtypes."""
    indices, places, shape = _paging(case, Generator()) if case.page_size else _packing(case)
    q, format = torch.empty(case.m, case.n, case.k, dtype=signature["q"].dtype), signature["kv"]
    scale = torch.empty(scale_shape(format, shape, case)) if format.scale else None
    kv = Matrix(format, torch.empty(shape, dtype=torch.uint8 if format.scale else q.dtype), scale)
    sinks = torch.empty(case.n, dtype=case.bias_dtype) if case.bias_dtype else None
    return Inputs(q, kv, kv, sinks, indices, places)


def inputs_for(signature: FormatSignature, case: AttentionCase) -> Inputs:
    generator, dtype = Generator().manual_seed(case.seed), signature["q"].dtype
    indices, places, shape = _paging(case, generator) if case.page_size else _packing(case)
    k = drawn(signature["kv"], shape, case, KEY_OCTAVES, generator)
    v = drawn(signature["kv"], shape, case, VALUE_OCTAVES, generator)
    q = torch.randn(case.m, case.n, case.k, generator=generator).to(dtype)
    q[sum(case.query_counts) :] = torch.nan
    sinks = None
    if case.bias_dtype is not None:
        sinks = (2 * torch.randn(case.n, generator=generator) + 1).to(case.bias_dtype)
    inputs = Inputs(q, k, v, sinks, indices, places)
    if case.twist != "bad pages":  # where a wrong page must not be NaN by chance
        _spoil_unused(inputs, case)
    if v.scale is not None and case.keys[0] == 1:  # so that each code is a result by itself
        codes = finite_codes(v.format.element)
        first = v.data.flatten(0, 1)[places[0][0]].view(-1)
        first.copy_(codes[torch.arange(len(first)) % len(codes)])
    _twist(inputs, case)
    return inputs


def _ends(counts: tuple[int, ...]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def _packing(case: AttentionCase) -> _Arrangement:
    indices, tokens = {"cu_seqlens": _ends(case.query_counts)}, case.m
    if case.queries is not None:
        indices["cu_seqlens_k"], tokens = _ends(case.keys), sum(case.keys) + 2
    places = torch.arange(sum(case.keys)).split(list(case.keys))
    return indices, list(places), (tokens, case.kv_heads, case.k)


def _paging(case: AttentionCase, generator: Generator) -> _Arrangement:
    """Pages are in any order. The longest sequence fills its row of the table."""
    size, lengths = case.page_size, [max(length, 0) for length in case.keys]
    counts = [ceil_div(length, size) for length in lengths]
    *owned, spare = torch.randperm(sum(counts) + 1, generator=generator).split([*counts, 1])
    junk = torch.tensor([-1, int(spare), WILD], dtype=torch.int32)
    table = junk[torch.arange(len(counts) * max(counts)) % 3].view(len(counts), -1)
    places = []
    for row, pages, queries, length in zip(table, owned, case.query_counts, lengths, strict=True):
        places.append((pages[:, None] * size + torch.arange(size)).flatten()[:length])
        needed = visible(case, queries, length).any(0).nonzero() // size
        row[needed] = pages[needed].int()
    indices = {"page_table": table, "cache_seqlens": torch.tensor(case.keys, dtype=torch.int32)}
    if case.queries is not None:
        indices["cu_seqlens_q"] = _ends(case.queries)
    return indices, places, (sum(counts) + 1, size, case.kv_heads, case.k)


def _spoil_unused(inputs: Inputs, case: AttentionCase) -> None:
    is_unused = torch.ones(inputs.k.data.shape[:-2], dtype=torch.bool)
    for at, queries in zip(inputs.places, case.query_counts, strict=True):
        used = at[visible(case, queries, len(at)).any(0)] if case.page_size else at
        is_unused.view(-1)[used] = False
    for heads in (inputs.k, inputs.v):
        heads.data[is_unused] = nan_of(heads.format)
        if heads.scale is not None and heads.scale.shape[:2] == is_unused.shape:
            heads.scale[is_unused] = torch.nan


def _twist(inputs: Inputs, case: AttentionCase) -> None:
    ends = inputs.indices.get("cu_seqlens", inputs.indices.get("cu_seqlens_q"))
    match case.twist:
        case "large scores":  # their exponentials overflow
            inputs.q.mul_(16)
        case "small keys, large values" | "large keys, small values":
            _scale_apart(inputs, case.twist.startswith("small"))
        case "NaN":
            _plant_nans(inputs, case)
        case "bad pages":
            _break_table(inputs, case)
        case "falling cu_seqlens" if ends is not None:
            ends[-2] = ends[1] - 1
        case "cu_seqlens past the tokens" if ends is not None:
            ends[-1] = WILD


def _scale_apart(inputs: Inputs, has_small_keys: bool) -> None:
    """As far as q and the result can follow."""
    small, large = (2.0**-8, 2.0**8) if inputs.q.dtype == torch.float16 else (2.0**-30, 2.0**20)
    of_keys, of_values = (small, large) if has_small_keys else (large, small)
    assert inputs.k.scale is not None
    assert inputs.v.scale is not None
    inputs.q.div_(of_keys), inputs.k.scale.mul_(of_keys), inputs.v.scale.mul_(of_values)


def _longest(inputs: Inputs, case: AttentionCase) -> list[int]:
    """The sequences that have queries and keys, by their length."""
    live = (at for at, count in enumerate(case.query_counts) if count and len(inputs.places[at]))
    return sorted(live, key=lambda at: -len(inputs.places[at]))


def _plant_nans(inputs: Inputs, case: AttentionCase) -> None:
    """Each in one KV head, and at an edge of its sequence, where a neighbour's tile may reach."""
    in_k, in_v, in_q, in_scale, *_ = _longest(inputs, case)
    k, v = inputs.k, inputs.v
    k.data.flatten(0, -3)[inputs.places[in_k][-1], 0, -1] = nan_of(k.format)
    v.data.flatten(0, -3)[inputs.places[in_v][0], -1, 3] = nan_of(v.format)
    inputs.q[sum(case.query_counts[: in_q + 1]) - 1, 1, 0] = torch.nan
    if v.scale is not None and has_row_scales(v.format):
        v.scale.flatten(0, 1)[inputs.places[in_scale][0], 0] = torch.nan


def _break_table(inputs: Inputs, case: AttentionCase) -> None:
    overlong, *others = _longest(inputs, case)
    table, size = inputs.indices["page_table"], case.page_size
    for sequence, page in zip(others, (-1, len(inputs.k.data), WILD), strict=False):
        column = len(inputs.places[sequence]) // size // 2
        table[sequence, column] = page
        inputs.places[sequence][column * size : (column + 1) * size] = -1
    capacity, at = table.shape[1] * size, inputs.places[overlong]
    rest = at[-1] + 1 + torch.arange(capacity - len(at))
    inputs.indices["cache_seqlens"][overlong] = capacity + 1
    inputs.places[overlong] = torch.cat([at, rest, torch.tensor([-1])])
