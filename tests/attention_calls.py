"""Operands for `attention` and `paged_attention`, and ways to change them."""

import itertools
import math

import torch

import scalemul as sm
from attention_oracle import Call
from oracle import FP8_DTYPES, GRANULARITIES, block_format

PREFILL, CROSS, DECODE, EXTEND = "prefill", "cross", "decode", "extend"
OP_OF = dict.fromkeys((PREFILL, CROSS), "attention")
OP_OF |= dict.fromkeys((DECODE, EXTEND), "paged_attention")
# An FP8 cache is named by an element and a granularity. "each" is fp8_tensor as a stack has it,
# with a scale for each [kv_heads, dim] matrix.
DENSE, ROW, TENSOR, EACH = "dense", "e4m3_row", "e4m3_tensor", "e4m3_each"
NAN_CODES = {"e4m3": 0x7F, "e4m3fnuz": 0x80}


def make_call(
    mode,
    sequences,
    device="cpu",
    *,
    dtype=torch.bfloat16,
    cache=DENSE,
    kv_heads=2,
    group=4,
    dim=128,
    page_size=16,
    tokens=None,
    keys=None,
    width=None,
    seed=0,
    **options,
):
    """`sequences` holds (queries, keys). Prefill has a query for each key, and decode has one.

    `tokens` and `keys` leave room for so many in all, and `width` is the table's. Pages are
    shuffled, and whatever is unused holds ordinary values. `sinks=True` draws some.
    """
    lengths = [length for _, length in sequences]
    counts = {PREFILL: lengths, DECODE: [1] * len(lengths)}.get(mode, [n for n, _ in sequences])
    tokens = sum(counts) if tokens is None or mode == DECODE else tokens
    generator = torch.Generator(device).manual_seed(seed)
    q = _normal((tokens, kv_heads * group, dim), generator).to(dtype)
    if options.get("sinks") is True:
        options["sinks"] = _normal((kv_heads * group,), generator) * 2 + 2
    cu_q = None if mode == DECODE else ends_of(counts, device)
    if OP_OF[mode] == "attention":
        keys = tokens if mode == PREFILL else sum(lengths) if keys is None else keys
        k, v = (make_heads((keys, kv_heads, dim), dtype, DENSE, generator) for _ in "kv")
        return Call(
            q, k, v, cu_q, ends_of(lengths, device) if mode == CROSS else None, options=options
        )

    needed = [math.ceil(length / page_size) for length in lengths]
    pages = 2 + (sum(needed) if keys is None else keys // page_size + len(lengths))
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(seed)).int()
    width = max(needed, default=0) + 1 if width is None else width
    table = order[-1].repeat(len(lengths), width)
    table[torch.arange(width) < torch.tensor(needed).view(-1, 1)] = order[: sum(needed)]
    k, v = (make_heads((pages, page_size, kv_heads, dim), dtype, cache, generator) for _ in "kv")
    return Call(q, k, v, cu_q, None, table.to(device), int32(lengths, device), options)


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def ends_of(counts, device="cpu"):
    return int32([0, *itertools.accumulate(counts)], device)


def _normal(shape, generator):
    return torch.randn(shape, generator=generator, device=generator.device)


def make_heads(shape, dtype, cache, generator):
    """Values of about 1. Each scale is from a half to twice the usual, and no power of two."""
    element, _, granularity = cache.partition("_")
    sides = {"tensor": (), "each": (*shape[:2], 1, 1)}.get(granularity, (*shape[:-1], 1))
    sizes = 4 ** torch.rand(sides, generator=generator, device=generator.device) / 2
    if cache == DENSE:
        return (_normal(shape, generator) * sizes).to(dtype)
    peak = torch.finfo(FP8_DTYPES[element]).max
    codes = (_normal(shape, generator) * (peak / 4)).clamp(-peak, peak).to(FP8_DTYPES[element])
    block = GRANULARITIES["row" if granularity == "row" else "tensor"]
    return sm.QTensor(codes, sizes * (4 / peak), block_format(*block, element))


def codes_of(cache):
    return cache.data.view(torch.uint8)


def has_own_scales(cache):
    """Whether a slot's scale can change alone."""
    return isinstance(cache, sm.QTensor) and cache.scale.stride(0) != 0


def mapped(t, change):
    """k or v, with `change` made to its values or to its codes and its slots' scales."""
    if isinstance(t, torch.Tensor):
        return change(t)
    scale = change(t.scale) if has_own_scales(t) else t.scale[0, 0].clone()
    return sm.QTensor(change(codes_of(t)).view(t.data.dtype), scale, t.format)


def cloned(call):
    return call.but(q=call.q.clone(), k=mapped(call.k, torch.clone), v=mapped(call.v, torch.clone))


def write(t, slots, values):
    """Stores about these values, of [slots, kv_heads, dim], under the old scales."""
    if isinstance(t, torch.Tensor):
        t[slots] = values.to(t.dtype)
    else:
        peak = torch.finfo(t.data.dtype).max
        codes = (values / t.scale[slots]).clamp(-peak, peak).to(t.data.dtype)
        codes_of(t)[slots] = codes.view(torch.uint8)


def write_nan(t, index, *, scales=False):
    if isinstance(t, torch.Tensor):
        t[index] = math.nan
        return
    codes_of(t)[index] = NAN_CODES[t.format.element]
    if scales and has_own_scales(t):
        t.scale[index] = math.nan


def with_nan_around(call, kept=None):
    """A copy with NaN, or a bad page, in all that the sequences `kept` do not use."""
    call, sequences = cloned(call), call.sequences()
    is_paged, device = call.table is not None, call.q.device
    unused = torch.ones(call.k.shape[:-2], dtype=torch.bool, device=device)
    idle = torch.ones(len(call.q), dtype=torch.bool, device=device)
    table = None
    if is_paged:
        bad = int32([-1, call.k.shape[0], 2**31 - 1, -(2**31)], device)
        table = bad[torch.arange(call.table.numel(), device=device) % 4].view(call.table.shape)
    for index, (rows, length) in enumerate(sequences):
        if not rows:
            continue
        positions = call.used(len(rows), length)
        if is_paged:
            entries = index, positions // call.k.shape[1]
            table[entries] = call.table[entries]
        else:  # only a cache has slots that a window has left behind
            positions = torch.arange(length, device=device)
        if kept is None or index in kept:
            unused[call.slots(index, positions)], idle[rows.start : rows.stop] = False, False
    write_nan(call.q, idle)
    write_nan(call.k, unused, scales=True)
    write_nan(call.v, unused, scales=True)
    return call.but(table=table)


def rows_of(call, sequences, heads=slice(None)):
    """A mask of [tokens, heads]."""
    mask = torch.zeros(call.q.shape[:2], dtype=torch.bool, device=call.q.device)
    for index, (rows, _) in enumerate(call.sequences()):
        mask[rows.start : rows.stop, heads] = index in sequences
    return mask


def rows_seeing(call, sequence, position, heads=slice(None)):
    rows, length = call.sequences()[sequence]
    queries = torch.arange(length - len(rows), length, device=call.q.device)
    mask = rows_of(call, [sequence], heads)
    mask[rows.start : rows.stop] &= call.sees(queries, queries.new_tensor([position]))
    return mask


def inside_nan(t, before, after=0, step=1):
    """A copy of `t` with margins and gaps of NaN along its last dimension."""
    bits = t.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[t.itemsize])
    size = t.shape[-1] * step
    whole = bits.new_full((*t.shape[:-1], before + size + after), -1)
    return whole[..., before : before + size : step].copy_(bits).view(t.dtype)


def swapped(t, first, second):
    """The same values, with those dimensions the other way round in memory."""
    return t.transpose(first, second).contiguous().transpose(first, second)
