"""The portable attention: one body for packed keys and for pages, for prefill and for decode.

A row is one query head of one token. A program takes ROWS rows that share a sequence and a KV head,
and one part of their keys. Scores are in units of log 2.
"""

import triton
import triton.language as tl

from scalemul._kernels.attention.keys_body import load_keys, located
from scalemul._kernels.attention.softmax_body import (
    LOG2_E,
    LOWEST,
    capped,
    in_fp16_range,
    normalized,
    weighed,
)
from scalemul._kernels.triton.body import overlap_with_neighbours

SCANNED = tl.constexpr(128)  # sequences at a time
SHORTEST_PART = tl.constexpr(256)  # keys


@triton.jit
def _falls(starts, at, sequences, most):
    """Where cu_seqlens breaks its rule, and the entries `at`."""
    start = tl.load(starts + at, at <= sequences, 0)
    end = tl.where(at < sequences, tl.load(starts + at + 1, at < sequences, 0), most)
    return (end < start) | ((at == 0) & (start != 0)), start


@triton.jit
def _sequence_of(tile, batch, GROUP: tl.constexpr, ROWS: tl.constexpr, IS_PAGED: tl.constexpr):
    """The sequence, its first token, its token count, its own number for the tile, and soundness.

    Sequence i's tiles begin at (its first row) // ROWS + i, which needs no running sum. Padding is
    one more sequence. If cu_seqlens is unsound, every token is padding.
    """
    begun, faults = tl.zeros([SCANNED], tl.int32), tl.zeros([SCANNED], tl.int1)
    for first in range(0, batch.sequences + 1, SCANNED):
        at = first + tl.arange(0, SCANNED)
        falls, each = _falls(batch.starts, at, batch.sequences, batch.tokens)
        if not IS_PAGED:
            falls |= _falls(batch.key_counts, at, batch.sequences, batch.keys)[0]
        faults |= falls
        begun += ((at <= batch.sequences) & (each * GROUP // ROWS + at <= tile)).to(tl.int32)
    is_sound = tl.max(faults.to(tl.int32)) == 0
    sequence = tl.where(is_sound, tl.sum(begun) - 1, batch.sequences)
    start = tl.where(is_sound, tl.load(batch.starts + sequence), 0)
    is_real = sequence < batch.sequences
    end = tl.where(is_real, tl.load(batch.starts + sequence + 1, is_real, 0), batch.tokens)
    own = tile - tl.where(is_sound, start * GROUP // ROWS + sequence, 0)
    return sequence, start, end - start, own, is_sound


@triton.jit
def _add_keys(
    state,
    queries,
    factor,
    k,
    v,
    place,
    position,
    rule,
    first,
    stop,
    KEYS: tl.constexpr,
    IS_EDGE: tl.constexpr,
):
    """Away from an edge, every key exists and comes before every query."""
    sums, peak, total, unit = state
    pages, origin, head = place
    DIM: tl.constexpr = queries.shape[1]
    for begin in range(first, stop, KEYS):
        at = begin + tl.arange(0, KEYS)
        is_inside = at < stop if IS_EDGE else tl.full([KEYS], True, tl.int1)
        page, slot, exists = located(at, is_inside, pages, origin)
        keys, key_scales = load_keys(k, page, slot, head, exists, DIM)
        scores = tl.dot(queries, keys.T) * factor
        if k.scales is not None:
            scores *= key_scales[None, :]
        if rule.cap is not None:
            scores = capped(scores, rule.cap)
        if IS_EDGE:
            if pages.table is not None:
                scores += tl.where(exists, 0.0, float("nan"))[None, :]
            is_seen = at[None, :] <= position[:, None] if rule.is_causal else is_inside[None, :]
            scores = tl.where(is_seen & is_inside[None, :], scores, float("-inf"))
        if rule.window is not None:
            is_near = tl.abs(position[:, None] - at[None, :]) < rule.window
            scores = tl.where(is_near, scores, float("-inf"))
        values, value_scales = load_keys(v, page, slot, head, exists, DIM)
        weights, decay, peak, total, unit = weighed(
            scores, value_scales, peak, total, unit, v.scales is not None, values.dtype
        )
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
    return sums, peak, total, unit


@triton.jit
def scalemul_attention(
    q,
    k,
    v,
    batch,
    pages,
    rule,
    sinks,
    out,
    lse,
    kv_heads,
    parts,
    scale,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    overlap_with_neighbours(EARLY_START)
    IS_PAGED: tl.constexpr = pages.table is not None
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late rows have most keys, so go first
    head, part, tile = program % kv_heads, program // kv_heads % parts, program // kv_heads // parts
    if batch.starts is None:
        TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
        sequence, start, count, tile = tile // TILES, tile // TILES, 1, tile % TILES
        is_sound = sequence >= 0
    else:
        sequence, start, count, tile, is_sound = _sequence_of(tile, batch, GROUP, ROWS, IS_PAGED)
    if tile * ROWS >= count * GROUP:
        return

    is_real = sequence < batch.sequences
    length, origin = tl.load(batch.key_counts + sequence, is_real, 0), sequence
    if IS_PAGED:
        is_sound &= length <= batch.keys
        length = tl.where(is_sound, tl.maximum(length, 0), 0)
    else:
        length, origin = tl.load(batch.key_counts + sequence + 1, is_real, 0) - length, length

    rows = tile * ROWS + tl.arange(0, ROWS)
    is_row = rows < count * GROUP
    token, q_head = (start + rows // GROUP).to(tl.int64), head * GROUP + rows % GROUP
    row = q.address + token * q.token_stride + q_head * q.head_stride
    dims = tl.arange(0, DIM)
    queries = tl.load(row[:, None] + dims[None, :] * q.stride, is_row[:, None], 0.0)
    factor = scale
    if k.scales is not None and queries.dtype == tl.bfloat16:
        queries, size = in_fp16_range(queries)
        factor = (size * scale)[:, None]

    position = length - count + rows // GROUP
    earliest = length - count + tile * ROWS // GROUP
    latest = tl.minimum(length - count + (tile * ROWS + ROWS - 1) // GROUP, length - 1)
    first, stop = 0, latest + 1 if rule.is_causal else length
    if rule.window is not None:
        first = tl.maximum(earliest - rule.window + 1, 0)
        stop = tl.minimum(stop, latest + rule.window)
    share = tl.maximum(tl.cdiv(tl.maximum(stop - first, 0), parts * KEYS) * KEYS, SHORTEST_PART)
    first += part * share
    stop = tl.minimum(stop, first + share)

    zeros = tl.zeros([ROWS], tl.float32)
    state = tl.zeros([ROWS, DIM], tl.float32), zeros + LOWEST, zeros, zeros
    place = pages, origin.to(tl.int64), head
    edge = first
    if not IS_PAGED:
        clear = tl.minimum(stop, earliest + 1) if rule.is_causal else stop
        edge += tl.maximum(clear - first, 0) // KEYS * KEYS
        state = _add_keys(
            state, queries, factor, k, v, place, position, rule, first, edge, KEYS, False
        )
    state = _add_keys(state, queries, factor, k, v, place, position, rule, edge, stop, KEYS, True)

    sink = zeros - float("inf")
    if sinks is not None:
        sink = tl.where(part == 0, tl.load(sinks + q_head).to(tl.float32) * LOG2_E, sink)
    sums, peak, total, unit = state
    HALF: tl.constexpr = tl.float16 if k.scales is not None else q.address.dtype.element_ty
    share_of_sums, log_total = normalized(peak, total, unit, sink, k.scales is not None, HALF)
    spoiler = tl.where(is_sound, 0.0, float("nan"))
    at = (part.to(tl.int64) * batch.tokens + token) * (kv_heads * GROUP) + q_head
    if lse is not None:
        tl.store(lse + at, log_total + spoiler, is_row)
    if (part == 0) | (first < stop):  # the join leaves an empty part alone
        results = sums * (share_of_sums + spoiler)[:, None]
        results = results.to(out.dtype.element_ty)
        tl.store(out + at[:, None] * DIM + dims[None, :], results, is_row[:, None])


@triton.jit
def scalemul_attention_join(
    part_outs,
    part_lses,
    out,
    lse,
    parts,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """Joins one row's parts, of which there are at most PARTS."""
    overlap_with_neighbours(EARLY_START)
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    at = tl.arange(0, PARTS).to(tl.int64) * tl.num_programs(0) + row
    logs = tl.load(part_lses + at, tl.arange(0, PARTS) < parts, float("-inf"))
    peak = tl.maximum(tl.max(logs), LOWEST)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights)
    outs = tl.load(
        part_outs + at[:, None] * DIM + dims[None, :], logs[:, None] > float("-inf"), 0.0
    )
    joined = tl.sum(outs * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out + row * DIM + dims, joined.to(out.dtype.element_ty))
    if lse is not None:
        tl.store(lse + row, peak + tl.log(total))
