"""What only `paged_attention` has: cache formats, scales, pages and tables."""

import math

import pytest
import torch

import scalemul as sm
from attention_calls import (
    DECODE,
    DENSE,
    EACH,
    ROW,
    TENSOR,
    cloned,
    codes_of,
    has_own_scales,
    mapped,
    rows_of,
    rows_seeing,
    with_nan_around,
    write,
    write_nan,
)
from attention_oracle import assert_not_finite
from attention_routes import DENSE_ROUTES, PAGED, thinned, with_caches
from expert_routes import over
from oracle import FP8_DTYPES, VALUES, assert_same_bits, finite_codes

BF16, FP16 = torch.bfloat16, torch.float16
FNUZ_ROW, FNUZ_TENSOR = "e4m3fnuz_row", "e4m3fnuz_tensor"
# A CPU's one kernel does the same for decode as for extend.
KERNELS = [route for route in DENSE_ROUTES if route.device == "cuda" or route.mode != DECODE]
every_kernel = over(thinned(PAGED))
both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def over_caches(*caches):
    return over(with_caches(KERNELS, *caches))


def over_gpu_caches(*caches):
    return over(route for route in with_caches(KERNELS, *caches) if route.device == "cuda")


def positions_of(call, sequence):
    return torch.arange(call.sequences()[sequence][1], device=call.q.device)


@over_caches(TENSOR, EACH, FNUZ_ROW, FNUZ_TENSOR)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": FP16, "dim": 64},
        {"dim": 256, "window": 21, "logit_cap": 2.5, "sinks": True, "softmax_scale": -0.1},
    ],
    ids=["plain", "fp16-64", "256-options"],
)
def test_cache_formats(route, options):
    route.check(route.call(**options))


@over(with_caches(DENSE_ROUTES, ROW, EACH))
def test_caches_from_the_quantizer(route):
    call, name = route.call(cache=DENSE), "fp8_row" if route.cache == ROW else "fp8_tensor"
    route.check(call.but(k=sm.quantize(call.k, name), v=sm.quantize(call.v, name)))


@over_caches(TENSOR)
def test_one_scale_for_k_and_many_for_v(route):
    one, many = route.call(), route.call(cache=EACH)
    route.check(one.but(v=many.v))
    route.check(one.but(k=many.k))


@over_gpu_caches(ROW, TENSOR, FNUZ_ROW)
@both_dtypes
def test_every_code_is_exact(route, dtype):
    """A lone key's value comes out as it is, and its score as lse. 0x80 is NaN only in fnuz."""
    element = route.cache.partition("_")[0]
    call, finite = route.call([(1, 1)] * 32, dtype=dtype, softmax_scale=1), finite_codes(element)
    codes = finite[(torch.arange(32 * 256) * 7) % len(finite)].view(32, 2, 128)
    for cache in (call.k, call.v):
        codes_of(cache)[call.table[:, 0].long(), 0] = codes.to(route.device)
        (cache.scale if has_own_scales(cache) else cache.scale[0, 0]).fill_(1)
    picks = torch.eye(128, dtype=dtype, device=route.device).repeat(2, 1).view(32, 8, 128)
    out, _ = route.check(call.but(q=picks))
    assert torch.equal(out.double().cpu(), VALUES[element][codes.long()].repeat_interleave(4, 1))


@over_caches(DENSE, ROW)
@pytest.mark.parametrize("page_size", [1, 5, 64, 256])
def test_page_sizes(route, page_size):
    call = route.call(page_size=page_size)
    route.check(call)
    route.check(with_nan_around(call), call)


@every_kernel
def test_the_order_of_pages_changes_no_bit(route):
    call = route.call()
    order = torch.randperm(call.k.shape[0]).to(route.device)
    k, v = (mapped(cache, lambda t: t[order]) for cache in (call.k, call.v))
    moved = call.but(k=k, v=v, table=order.argsort().int()[call.table.long()])
    for ours, theirs in zip(route.check(moved), route.run(call), strict=True):
        assert_same_bits(ours, theirs)


@every_kernel
def test_shared_and_repeated_pages(route):
    call = route.call([(3, 70), (5, 40), (2, 100), (4, 90)])
    call.table[1:3, :3] = call.table[0, :3]
    call.table[3] = call.table[0, 1]
    route.check(call)


@every_kernel
def test_a_table_far_wider_than_its_sequences(route):
    call = route.call([(2, 3), (0, 0), (4, 300)], width=4096)
    route.check(with_nan_around(call), call)


@every_kernel
def test_sequences_that_fill_the_table(route):
    route.check(route.call([(2, 128), (3, 113), (4, 128)], width=8))


@every_kernel
def test_a_table_of_no_width_and_a_cache_of_no_pages(route):
    call = route.call([(2, 0), (1, 0)], width=0, sinks=True)
    route.check(call)
    route.check(call.but(k=call.k.narrow(0, 0, 0), v=call.v.narrow(0, 0, 0)))


@over_caches(DENSE, ROW, TENSOR, EACH, FNUZ_ROW)
def test_unused_slots_and_entries_may_hold_anything(route):
    call = route.call()
    route.check(with_nan_around(call), call)


@over_caches(DENSE, ROW)
def test_slots_behind_the_window_may_hold_anything(route):
    for window in (1, 21) if route.device == "cpu" else (1, 16, 21, 64, 130, 1000):
        call = route.call(window=window)
        route.check(with_nan_around(call), call)


@over_gpu_caches(TENSOR, ROW, FNUZ_ROW)
@both_dtypes
@pytest.mark.parametrize("operand", ["k", "v"])
def test_a_nan_code_in_a_used_slot(route, dtype, operand):
    """Widening by moving bits would make it a large number. e4m3 has one of each sign."""
    call = route.call([(3, 20), (2, 45), (3, 20)], dtype=dtype)
    for dim in (0, 37, 66, 127):
        bad = cloned(call)
        cache, index = getattr(bad, operand), (call.table[1, 1].item(), dim % 16, 1, dim)
        write_nan(cache, index)
        codes_of(cache)[index] |= 0x80 * (dim % 2)
        rows = rows_of(call, [1], slice(4, 8))
        out, _ = route.check(bad, call, spoilt=rows)
        assert_not_finite(out[..., dim], rows, call)


@over_caches(ROW, EACH)
@pytest.mark.parametrize("operand", ["k", "v"])
def test_a_nan_scale_in_a_used_slot(route, operand):
    call = route.call([(3, 20), (2, 45), (3, 20)])
    bad, rows = cloned(call), rows_of(call, [1], slice(4, 8) if route.cache == ROW else slice(8))
    getattr(bad, operand).scale[call.table[1, 1].item(), 3, -1] = math.nan
    out, _ = route.check(bad, call, spoilt=rows)
    assert_not_finite(out, rows[..., None], call)


@over_caches(DENSE, ROW)
def test_a_page_out_of_range_spoils_only_its_sequence(route):
    length = 45 if route.device == "cpu" else 5000
    call = route.call([(3, 20), (20, length), (3, 20)])
    entries = 0, length // 32, (length - 1) // 16, 1
    for entry, page in zip(entries, (-1, call.k.shape[0], 2**31 - 1, -(2**31)), strict=True):
        table = call.table.clone()
        table[1, entry] = page
        out, lse = route.check(call.but(table=table), call, spoilt=rows_of(call, [1]))
        seen = rows_seeing(call, 1, entry * 16)
        assert_not_finite(out, seen[..., None], call)
        assert lse[seen].isnan().all(), "merge_attention would drop a side whose lse is -inf"


@over_caches(DENSE, ROW)
@pytest.mark.parametrize("options", [{}, {"window": 5}], ids=["all", "window"])
def test_a_length_beyond_the_table_spoils_only_its_sequence(route, options):
    call = route.call([(3, 20), (2, 48), (3, 48)], width=3, **options)
    for sequence, length in ((1, 50), (2, 100_000), (1, 2**31 - 1)):
        lengths, rows = call.lengths.clone(), rows_of(call, [sequence])
        lengths[sequence] = length
        out, lse = route.check(call.but(lengths=lengths), call, spoilt=rows)
        assert_not_finite(out, rows[..., None], call)
        assert lse[rows].isnan().all()


@every_kernel
def test_a_negative_length_is_an_empty_sequence(route):
    call = route.call([(3, 20), (2, 45), (3, 20), (2, 9)], sinks=True)
    route.check(call.but(lengths=call.lengths.new_tensor([-1, 45, -(2**31), 9])))


@over_caches(ROW, EACH)
@pytest.mark.parametrize(
    ("operand", "least", "most"),
    [("k", -30, 2), ("k", -30, 20), ("v", -30, 20), ("v", -30, -25), ("v", -100, 100)],
)
def test_neighbours_with_very_different_scales(route, operand, least, most):
    call = route.call()
    scale = getattr(call, operand).scale
    scale *= 2.0 ** torch.randint(least, most + 1, scale.shape).to(route.device)
    route.check(call)


@over_caches(TENSOR)
@pytest.mark.parametrize(("dtype", "powers"), [(BF16, (-30, 20)), (FP16, (-8, 8))], ids=str)
def test_one_scale_that_is_tiny_or_huge(route, dtype, powers):
    for power in powers:
        call = route.call(dtype=dtype, softmax_scale=2.0**-power / 11)
        call.k.scale[0, 0] *= 2.0**power
        call.v.scale[0, 0] *= 2.0**power
        route.check(call)


@over_gpu_caches(ROW)
@pytest.mark.parametrize("power", [-118, 98])
def test_values_near_the_ends_of_the_range_of_bf16(route, power):
    call = route.call([(32, 1024)])
    call.v.scale.mul_(2.0**power)
    route.check(call)


@over_gpu_caches(ROW)
@both_dtypes
@pytest.mark.parametrize("lag", [14, 28, 80])
def test_a_huge_v_scale_on_a_token_of_tiny_weight(route, dtype, lag):
    """Its score is `lag` below the rest, so it adds as much as one of them, or next to nothing."""
    call = route.call([(2, 40), (2, 300)], dtype=dtype)
    for sequence in (0, 1):
        slots = call.slots(sequence, positions_of(call, sequence)[[0, 21, -3]])
        write(call.k, slots, torch.full((3, 2, 128), -1.5, device=route.device))
        call.v.scale[slots] *= 2.0 ** (40 if lag == 28 else 20)
    # Keys that sum to nothing keep ordinary scores under queries with a large mean.
    for sequence in (0, 1):
        positions = positions_of(call, sequence)
        others = positions[(positions != 0) & (positions != 21) & (positions != len(positions) - 3)]
        codes, slots = codes_of(call.k), call.slots(sequence, others)
        half = codes[slots][..., :64]
        codes[slots] = torch.cat([half, half ^ 0x80], -1)
    route.check(call.but(q=call.q / 4 + lag / 1.5 / math.sqrt(128)))


@over(route for route in with_caches(KERNELS, ROW) if route.mode != DECODE)
@both_dtypes
def test_a_huge_scale_on_a_token_that_a_query_does_not_see(route, dtype):
    call = route.call([(30, 40)], dtype=dtype)
    last = call.slots(0, positions_of(call, 0)[-1:])
    call.k.scale[last] *= 2.0**20
    call.v.scale[last] *= 2.0**40
    write(call.v, last, torch.zeros(1, 2, 128, device=route.device))
    route.check(call)


@over_caches(ROW, TENSOR)
def test_zero_and_negative_scales(route):
    call = route.call()
    for cache, period in ((call.k, 5), (call.v, 7)):
        if has_own_scales(cache):
            cache.scale.view(-1)[::period] = 0
            cache.scale.view(-1)[1::period] *= -1
        else:
            cache.scale[0, 0] *= -1
    route.check(call)


@over_gpu_caches(ROW, TENSOR)
def test_bf16_queries_beyond_the_range_of_fp16(route):
    call = route.call()
    for power in (20, -30, 60):
        route.check(call.but(q=call.q * 2.0**power, softmax_scale=2.0**-power / 11))
    # Heads of one group, and a head's own elements, may be far apart too.
    powers = torch.tensor([-40, 0, 20, -10, 0, 17, -20, 1], device=route.device)
    route.check(call.but(q=call.q * (2.0 ** powers[:, None]).to(BF16)))
    codes_of(call.k)[..., 3], call.q[..., 3] = 0, 2.0**18
    route.check(call)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [DENSE, ROW])
def test_a_cache_of_over_2_to_the_31_elements(cache):
    """One test tries the kernels in turn, so that parallel runs hold few such tensors."""
    pages = 2**32 // (16 * 2 * 128) + 200 if cache == ROW else 2**31 // (16 * 2 * 128) + 200
    dtype = BF16 if cache == DENSE else FP8_DTYPES["e4m3"]
    whole = torch.zeros(pages, 16, 2, 128, dtype=dtype, device="cuda")
    if cache == ROW:
        whole = sm.QTensor(whole, torch.zeros(pages, 16, 2, 1, device="cuda"), "fp8_row")
    for route in with_caches([r for r in DENSE_ROUTES if r.device == "cuda"], cache):
        call = route.call()
        count = call.k.shape[0]
        places = torch.linspace(0, pages - 1, count, dtype=torch.float64).long().cuda()
        if cache == DENSE:
            whole[places] = call.k
        else:
            codes_of(whole)[places], whole.scale[places] = codes_of(call.k), call.k.scale
        far = call.but(k=whole, v=whole, table=places.int()[call.table.long()])
        with route.unless_refused():
            route.check(far, call.but(v=call.k))
    del whole, far
    torch.cuda.empty_cache()
