"""What `attention` and `paged_attention` share: shapes, options and values, on every kernel."""

import math
import random

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import scalemul as sm
from attention_calls import (
    CROSS,
    DECODE,
    EXTEND,
    PREFILL,
    cloned,
    ends_of,
    make_call,
    rows_of,
    rows_seeing,
    with_nan_around,
    write,
    write_nan,
)
from attention_oracle import assert_attention, assert_not_finite
from attention_routes import (
    PLAIN,
    ROUTES,
    every_gpu_kernel,
    every_kernel,
    every_route,
    having,
    thinned,
)
from expert_routes import over
from oracle import assert_same_bits

BF16, FP16 = torch.bfloat16, torch.float16
ALL_OPTIONS = {"window": 21, "logit_cap": 2.5, "sinks": True, "softmax_scale": 0.15}
with_any_queries = over(thinned(having(ROUTES, CROSS, EXTEND)))
with_few_queries = over(thinned(having(ROUTES, CROSS, DECODE, EXTEND)))


def named(value):
    return "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else str(value)


@every_route
def test_a_ragged_batch(route):
    call = route.call()
    before = cloned(call)
    out, _ = route.check(call, before)
    assert_attention(route.run(call, return_lse=False), call)
    assert_same_bits(call.q, before.q)
    assert out.untyped_storage().data_ptr() != call.q.untyped_storage().data_ptr()


@every_gpu_kernel
@pytest.mark.parametrize(
    ("dim", "dtype"), [(64, BF16), (256, BF16), (64, FP16), (128, FP16), (256, FP16)], ids=str
)
def test_head_sizes_and_dtypes(route, dim, dtype):
    route.check(route.call(dim=dim, dtype=dtype))


@over(thinned(PLAIN + [r for r in ROUTES if r.device == "cpu"]))
@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=named)
def test_fp32(route, options):
    route.check(route.call(dtype=torch.float32, dim=64, **options))


@every_gpu_kernel
@pytest.mark.parametrize(
    ("kv_heads", "group"), [(5, 1), (3, 3), (1, 4), (2, 8), (1, 16), (2, 40)], ids=str
)
def test_groups_of_query_heads(route, kv_heads, group):
    route.check(route.call(kv_heads=kv_heads, group=group))


@with_any_queries
def test_a_group_that_is_larger_than_a_tile(route):
    route.check(route.call([(3, 30), (1, 2)], kv_heads=1, group=150, **ALL_OPTIONS))


@every_kernel
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"logit_cap": 2.5},
        {"logit_cap": 50, "softmax_scale": 1.0},
        {"logit_cap": 1e6},  # a tanh that is only near in absolute terms loses the scores
        {"logit_cap": 2.5, "softmax_scale": -30.0},
        {"sinks": True},
        {"softmax_scale": 0.3},
        {"softmax_scale": -0.2},
        {"softmax_scale": 0},
        {"softmax_scale": 0.0, "window": 21},
        ALL_OPTIONS,
        ALL_OPTIONS | {"causal": False},
        ALL_OPTIONS | {"dtype": FP16, "dim": 64, "group": 7},
    ],
    ids=named,
)
def test_options(route, options):
    route.check(route.call(**options))


@every_kernel
@pytest.mark.parametrize("causal", [True, False])
def test_windows(route, causal):
    call = route.call(causal=causal)
    on_gpu = [2, 17, 63, 64, 65, 128, 129, 259, 260, 700] * (route.device == "cuda")
    for window in (1, 16, *on_gpu, 2**31 - 1, 2**40):
        route.check(call.but(window=window))


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_sinks_from_nothing_to_everything(route, dtype):
    sinks = torch.tensor([-math.inf, -1e4, -100, 0, 3, 30, 200, 1e4], device=route.device)
    route.check(route.call(sinks=sinks.to(dtype)))


@every_gpu_kernel
def test_lengths_around_the_edges_of_tiles(route):
    edges = (16, 32, 64, 128, 192, 256, 384, 512, 1024)
    lengths = [edge + step for edge in edges for step in (-1, 0, 1)]
    route.check(route.call([(length, length) for length in lengths]))
    if route.mode in (CROSS, EXTEND):
        route.check(route.call([(n, length) for n in lengths[:12] for length in lengths[6:]]))


@every_gpu_kernel
def test_one_sequence_of_each_length(route):
    """Alone, a sequence ends where its tensors do, and is split most finely."""
    for length in (1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 2047, 2048, 2049):
        route.check(route.call([(min(length, 130), length)], width=math.ceil(length / 16)))


@every_gpu_kernel
def test_hundreds_of_short_sequences(route):
    draw = random.Random(0)
    lengths = [draw.randrange(40) for _ in range(1100)]
    route.check(route.call([(draw.randint(0, length), length) for length in lengths]))


@every_gpu_kernel
@pytest.mark.parametrize("options", [{}, {"sinks": True}, {"window": 1500}], ids=named)
def test_a_long_sequence_beside_short_ones(route, options):
    length = 5003 if route.mode == PREFILL else 40_003
    route.check(route.call([(2, 2), (3, length), (0, 0), (5, 70)], **options))


@every_gpu_kernel
def test_more_work_than_the_card_has_blocks(route):
    count, queries = (150, 1) if route.mode == DECODE else (5, 700)
    route.check(route.call([(queries, 1100 + 7 * i) for i in range(count)], kv_heads=8))


@every_kernel
@pytest.mark.parametrize("sinks", [None, True])
def test_queries_that_see_no_key(route, sinks):
    for sequences in ([(0, 0), (3, 0), (0, 9), (0, 0), (2, 5), (0, 0)], [(2, 0), (1, 0)]):
        route.check(route.call(sequences, sinks=sinks))


@over([*thinned(ROUTES), *having(ROUTES, DECODE)])
@pytest.mark.parametrize(
    ("sequences", "tokens"), [([], 0), ([], 5), ([(0, 0), (0, 0)], 0), ([(0, 0)], 5)], ids=str
)
def test_no_sequences_or_no_tokens(route, sequences, tokens):
    route.check(route.call(sequences, tokens=tokens))


@with_any_queries
@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"causal": False, "window": 9}], ids=named
)
def test_more_queries_than_keys(route, options):
    many = 40 if route.device == "cpu" else 400
    route.check(route.call([(9, 2), (many, 17), (4, 4), (many, many - 1)], **options))


@over(thinned(having(ROUTES, PREFILL, CROSS, EXTEND)))
@pytest.mark.parametrize("sinks", [None, True])
def test_padding_sees_no_key_and_may_hold_nan(route, sinks):
    for tokens in (27, 60 if route.device == "cpu" else 700):
        call = route.call([(19, 19), (7, 7)], tokens=tokens, keys=50, sinks=sinks)
        route.check(with_nan_around(call), call)


@every_kernel
@pytest.mark.parametrize("first", [0, 1])
def test_nan_in_every_other_sequence(route, first):
    call = route.call([*route.sequences, (5, 5), (2, 30)])
    kept = range(first, len(call.sequences()), 2)
    route.check(with_nan_around(call, kept), call, spoilt=~rows_of(call, kept))


@every_kernel
@pytest.mark.parametrize("operand", ["q", "k", "v"])
def test_one_nan_shows_in_the_outputs_that_see_it(route, operand):
    length, count = (45, 1) if route.device == "cpu" else (1300, 3)
    call, heads = route.call([(3, 20), (7, length), (3, 20)]), slice(4, 8)
    for position, dim in ((length - 2, 127), (0, 0), (length // 2, 77))[:count]:
        bad, seen = cloned(call), rows_seeing(call, 1, position, heads)
        if operand == "q":
            seen, token = torch.zeros_like(seen), call.sequences()[1][0][-1]
            bad.q[token, 5, dim], seen[token, 5] = math.nan, True
        else:
            slot = call.slots(1, torch.tensor([position], device=route.device))
            write_nan(getattr(bad, operand), (*slot, 1, dim))
        out, _ = route.check(bad, call, spoilt=rows_of(call, [1], heads))
        dims = slice(dim, dim + 1) if operand == "v" else slice(None)
        assert_not_finite(out[..., dims], seen[..., None], call)


@every_kernel
def test_very_large_scores(route):
    call = route.call()
    for scale in (20.0, -20.0, 1e6):
        route.check(call.but(softmax_scale=scale))


@every_gpu_kernel
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_that_rise_or_fall_all_along(route, sign):
    """So that each tile, and each part of a split, has a new peak or lies far below the first."""
    length = 1500
    call = route.call([(40, length)])
    positions = torch.arange(length, device=route.device)
    write(
        call.k,
        call.slots(0, positions),
        (0.5 + positions / length)[:, None, None].expand(-1, 2, 128),
    )
    route.check(call.but(q=call.q.abs() * (16 * sign)))


@over(route for route in having(ROUTES, CROSS, DECODE, EXTEND) if route.device == "cuda")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("lead", "value"), [(12, 1.0), (18, 0.0)])
def test_a_dominant_first_key_among_60000(route, dtype, lead, value):
    """The others add up, though each weighs e^-lead: in FP16 a subnormal, or nothing at all."""
    call = route.call([(2, 60_001)], dtype=dtype)
    slots = call.slots(0, torch.arange(60_001, device=route.device))
    first, ones = tuple(index[:1] for index in slots), torch.ones(1, 2, 128, device=route.device)
    write(call.v, slots, torch.rand(60_001, 2, 128, device=route.device))
    write(call.k, first, ones * 1.5)
    write(call.v, first, ones * value)
    route.check(call.but(q=torch.full_like(call.q, lead / 1.5 / math.sqrt(128)) + call.q / 64))


@with_few_queries
def test_keys_split_in_two_and_merged(route):
    """The early keys are all seen, so they need no mask. The sink counts once."""
    early, late = ([20, 0, 33], [7, 9, 5]) if route.device == "cpu" else ([900, 0, 48], [7, 300, 5])
    early = [length // 16 * 16 for length in early]
    call = route.call([(5, a + b) for a, b in zip(early, late, strict=True)], sinks=True)

    def part(starts, lengths):
        if call.table is not None:
            table = torch.stack(
                [row.roll(-n // 16) for row, n in zip(call.table, starts, strict=True)]
            )
            return call.but(table=table, lengths=call.lengths.new_tensor(lengths))
        spans = enumerate(zip(starts, lengths, strict=True))
        rows = torch.cat(
            [call.slots(i, torch.arange(a, a + n, device=route.device))[0] for i, (a, n) in spans]
        )
        return call.but(k=call.k[rows], v=call.v[rows], cu_k=ends_of(lengths, route.device))

    first = route.check(part([0, 0, 0], early).but(causal=False, sinks=None))
    second = route.check(part(early, late))
    assert_attention(sm.merge_attention(*first, *second), call, roundings=2)


# Each costs a compile, and all but the last have been met above.
VARIANTS = [{}, {"causal": False}, {"window": 1}, {"sinks": True}, {"dtype": FP16}, {"group": 8}]
VARIANTS += [ALL_OPTIONS, ALL_OPTIONS | {"causal": False}, ALL_OPTIONS | {"dim": 256, "group": 5}]


@every_kernel
def test_any_batch(route):
    most, examples = (30, 5) if route.device == "cpu" else (700, 60)
    counts = st.integers(0, most) | st.integers(0, 4)

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(
        sequences=st.lists(st.tuples(counts, counts), min_size=1, max_size=6),
        variant=st.sampled_from(VARIANTS),
        window=st.integers(1, most),
        padding=st.sampled_from([0, 1, 30]),
        seed=st.integers(0, 99),
    )
    def check(sequences, variant, window, padding, seed):
        tokens = sum(pair[route.mode == PREFILL] for pair in sequences) + padding
        options = variant | ({"window": window} if "window" in variant else {})
        call = route.call(sequences, tokens=tokens, seed=seed, **options)
        with route.unless_refused():
            route.check(with_nan_around(call), call)

    check()


@pytest.mark.parametrize("fault", ["one value", "one key", "lse", "NaN"])
def test_the_oracle_notices(fault):
    call = make_call(PREFILL, [(30, 30), (9, 9)])
    out, lse = call.run()
    if fault == "one key":
        out, lse = call.run(window=29)
    elif fault == "lse":
        lse[29, 2] += 1e-3
    else:
        out[29, 2, 5] += math.nan if fault == "NaN" else 0.02
    with pytest.raises(AssertionError, match=r"sequence 0 \(30 queries, 30 keys\).*: queries 29, "):
        assert_attention((out, lse), call)
