"""Rotary embedding, and the write to the caches. A program takes a few rows of q, of k or of v.

The programs of a band of tokens are neighbours, so its rows of the table come from memory once.
A row is held in parts, each a tile of its own, so that a pair meets in one thread:

    neox          | firsts | seconds | rest |
    interleaved   |      pairs       | rest |
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

import triton
import triton.language as tl

from scalemul._kernels.attention.rows_body import band_and_place, rows_of, starts_of
from scalemul._kernels.quantize.arithmetic import (
    NAN,
    SATURATING,
    SMALLEST_NORMAL,
    divide,
    from_bits,
    is_finite,
    larger,
    prepare_division,
    scale_bits,
    zeroed,
)
from scalemul._kernels.triton.body import overlap_with_neighbours


@triton.constexpr_function
def _padded(count):
    return 1 << (count - 1).bit_length()


@triton.constexpr_function
def _cuts(dim, width, is_neox):
    """The column at which each part starts, and the end."""
    return sorted({0, width // 2 if is_neox else 0, width, dim})


@triton.constexpr_function
def _cut(index, dim, width, is_neox):
    return _cuts(dim, width, is_neox)[index]


@triton.constexpr_function
def _parts_before(end, width, is_neox):
    return len(_cuts(end, width, is_neox)) - 1


@triton.jit
def _span(starts, stride, exists, FIRST: tl.constexpr, END: tl.constexpr, VECTOR: tl.constexpr):
    """The addresses of some columns of each row, and which of them exist.

    With one VECTOR for every type, a thread holds the same columns from its loads to its stores.
    """
    columns = tl.arange(0, _padded(END - FIRST))[None, :]
    at = starts[:, None] + (FIRST + columns).to(tl.int64) * stride
    return tl.max_contiguous(at, (1, VECTOR)), exists[:, None] & (columns < END - FIRST)


@triton.jit
def _part_at(starts, stride, exists, turn, WIDTH: tl.constexpr, INDEX: tl.constexpr):
    FIRST: tl.constexpr = _cut(INDEX, turn.dim, WIDTH, turn.is_neox)
    END: tl.constexpr = _cut(INDEX + 1, turn.dim, WIDTH, turn.is_neox)
    return _span(starts, stride, exists, FIRST, END, turn.vector)


@triton.jit
def _load(x, side, rows, turn, WIDTH: tl.constexpr, END: tl.constexpr):
    """The parts before END, of rows that turn as far as WIDTH."""
    starts, parts = starts_of(x, side, rows[0], rows[1]), ()
    for i in tl.static_range(_parts_before(END, WIDTH, turn.is_neox)):
        at, inside = _part_at(starts, side.column, rows[2], turn, WIDTH, i)
        parts += (tl.load(at, inside, other=0.0),)
    return parts


@triton.jit
def _store(parts, starts, stride, exists, turn, WIDTH: tl.constexpr, END: tl.constexpr):
    for i in tl.static_range(_parts_before(END, WIDTH, turn.is_neox)):
        at, inside = _part_at(starts, stride, exists, turn, WIDTH, i)
        tl.store(at, parts[i], inside)


@triton.jit
def _angles(table, strides, rows, turn):
    """Each row's cosines and sines, and whether its position is in range."""
    positions, position_stride, cos_sin, known = table
    angles = ()
    if turn.width > 0:
        HALF: tl.constexpr = turn.width // 2
        VECTOR: tl.constexpr = turn.vector if turn.is_neox else turn.vector // 2
        position = tl.load(positions + rows[0] * position_stride, rows[2], other=-1).to(tl.int64)
        starts, is_known = cos_sin + position * strides.token, (position >= 0) & (position < known)
        for i in tl.static_range(2):
            at, inside = _span(starts, strides.column, is_known, i * HALF, (i + 1) * HALF, VECTOR)
            angles += (tl.load(at, inside, other=0.0),)
        angles += (is_known,)
    return angles


@triton.jit
def _turned(parts, angles, turn):
    if turn.is_neox:
        a, b = parts[0], parts[1]
    else:
        a, b = tl.split(tl.reshape(parts[0], (turn.rows, _padded(turn.width // 2), 2)))
    nan = from_bits(tl.full((1, 1), NAN, tl.int32))
    cos, sin = tl.where(angles[2][:, None], angles[0].to(tl.float32), nan), angles[1].to(tl.float32)
    x, y = a.to(tl.float32), b.to(tl.float32)
    turned = (x * cos - y * sin).to(a.dtype), (y * cos + x * sin).to(a.dtype)
    if not turn.is_neox:
        turned = (tl.reshape(tl.join(turned[0], turned[1]), parts[0].shape),)
    if len(parts) > len(turned):
        turned += (parts[len(parts) - 1],)
    return turned


@triton.jit
def _rotate(parts, angles, x, out, side, rows, turn):
    """Stores the result, and gives its parts."""
    token, head, exists = rows
    if turn.width > 0:
        parts = _turned(parts, angles, turn)
    if turn.inplace:
        tl.debug_barrier()  # several warps load the same values of a small tile
        starts = starts_of(x, side, token, head)
        _store(parts, starts, side.column, exists, turn, turn.width, turn.width)
    else:
        starts = out + (token * side.heads + head) * turn.dim
        _store(parts, starts, 1, exists, turn, turn.width, turn.dim)
    return parts


@triton.jit
def _only_rotate(x, out, side, rows, table, table_strides, turn):
    END: tl.constexpr = turn.width if turn.inplace else turn.dim
    if END > 0:
        parts = _load(x, side, rows, turn, turn.width, END)
        _rotate(parts, _angles(table, table_strides, rows, turn), x, out, side, rows, turn)


@triton.jit
def _peaks(parts):
    peaks = tl.reduce(tl.abs(parts[0].to(tl.float32)), 1, larger)
    for i in tl.static_range(1, len(parts)):
        peaks = larger(peaks, tl.reduce(tl.abs(parts[i].to(tl.float32)), 1, larger))
    return peaks


@triton.jit
def _encoded(part, bits, rule, ENCODE: tl.constexpr, CODEC: tl.constexpr, NAN_CODE: tl.constexpr):
    """A NaN or an Inf shows in its row's scale or, where that is static, in its own code."""
    values = part.to(tl.float32)
    power, divisor, reciprocal = prepare_division(bits, rule.has_ptx)
    LIMIT: tl.constexpr = SATURATING if rule.is_static else None
    codes = ENCODE(divide(values, power, divisor, reciprocal, LIMIT), CODEC)
    if rule.is_static:
        is_set = (bits != NAN) & (bits != SMALLEST_NORMAL)  # which is what zeros are quantized with
        codes = tl.where(is_finite(values) & is_set, codes, tl.full((1, 1), NAN_CODE, tl.int8))
    else:
        codes = zeroed(codes, bits == NAN, rule.has_ptx)
    return codes


@triton.jit
def _destination(slot, head, capacity, page_size, cache, scales, paged, rule):
    """Where each row starts, whether it is written, and a static scale or the place for its own."""
    is_kept = (slot >= 0) & (slot < capacity)
    slot = tl.where(is_kept, slot, 0)  # dividing takes far longer beyond 32 bits
    page = (slot.to(tl.uint64) // page_size.to(tl.uint64)).to(tl.int64)
    offset = slot - page * page_size
    destination = starts_of(cache + page * paged.page, paged, offset, head), is_kept
    if rule is not None:
        at = scales + page * paged.scale_page + offset * paged.scale_token + head * paged.scale_head
        destination += (tl.load(at, is_kept, other=1.0) if rule.is_static else at,)
    return destination


@triton.jit
def _write(
    parts,
    destination,
    stride,
    turn,
    rule,
    WIDTH: tl.constexpr,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
    NAN_CODE: tl.constexpr,
):
    if rule is None:
        _store(parts, destination[0], stride, destination[1], turn, WIDTH, turn.dim)
    else:
        starts, is_kept, scale = destination
        bits, codes = scale_bits(scale if rule.is_static else _peaks(parts), rule), ()
        for i in tl.static_range(len(parts)):
            codes += (_encoded(parts[i], bits[:, None], rule, ENCODE, CODEC, NAN_CODE),)
        _store(codes, starts, stride, is_kept, turn, WIDTH, turn.dim)
        if not rule.is_static:
            tl.store(scale, from_bits(bits), is_kept)


@triton.jit
def scalemul_rope(
    positions,
    position_stride,
    cos_sin,
    known,
    q,
    k,
    q_out,
    k_out,
    v,
    slots,
    slot_stride,
    capacity,
    k_cache,
    v_cache,
    k_scales,
    v_scales,
    page_size,
    v_strides,
    k_paged,
    v_paged,
    queries,
    keys,
    table_strides,
    tokens,
    programs_in_band,
    turn,
    rule,
    ENCODE: tl.constexpr,
    CODEC: tl.constexpr,
    NAN_CODE: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """The table has `known` rows, and the caches `capacity` slots. With no write, `v` is None."""
    band, place = band_and_place(programs_in_band)
    is_q, is_v = place < queries.programs, place >= queries.programs + keys.programs
    place -= tl.where(is_q, 0, queries.programs) + tl.where(is_v, keys.programs, 0)
    rows = rows_of(band, place, tokens, tl.where(is_q, queries.heads, keys.heads), turn.rows)
    table = positions, position_stride, cos_sin, known
    overlap_with_neighbours(EARLY_START)

    if is_q:
        _only_rotate(q, q_out, queries, rows, table, table_strides, turn)
    elif v is None:
        _only_rotate(k, k_out, keys, rows, table, table_strides, turn)
    else:
        # A thread stalls where it first uses a value, so each load comes as early as it can.
        slot = tl.load(slots + rows[0] * slot_stride, rows[2], other=-1).to(tl.int64)
        if is_v:
            whole = _load(v, v_strides, rows, turn, 0, turn.dim)
            to = _destination(slot, rows[1], capacity, page_size, v_cache, v_scales, v_paged, rule)
            _write(whole, to, v_paged.column, turn, rule, 0, ENCODE, CODEC, NAN_CODE)
        else:
            parts = _load(k, keys, rows, turn, turn.width, turn.dim)
            angles = _angles(table, table_strides, rows, turn)
            to = _destination(slot, rows[1], capacity, page_size, k_cache, k_scales, k_paged, rule)
            parts = _rotate(parts, angles, k, k_out, keys, rows, turn)
            _write(parts, to, k_paged.column, turn, rule, turn.width, ENCODE, CODEC, NAN_CODE)
