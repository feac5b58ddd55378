"""Generated shapes, strides and values, on every kernel."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from oracle import FINITE_CODES, assert_product, make_tensor, make_weight, values_of
from routes import (
    HALVES,
    K,
    N,
    amid_nan,
    assert_only_nan_around,
    every_kernel,
    every_route,
    with_parts,
)


def multiples(unit, least, most):
    return st.integers(-(-least // unit), most // unit).map(lambda count: count * unit)


@every_kernel
def test_any_shard_in_any_layout(route):
    unit = 16 if route.is_tuned else 1
    whole = make_weight(700, 1600, route.device)
    values = values_of(whole)

    @route.examples()
    @given(
        m=st.integers(1, 16 if route.kernel == "cuda_decode" else 300),
        rows=st.tuples(multiples(unit, 0, 300), st.integers(1, 400)),
        columns=st.tuples(multiples(unit, 0, 300), multiples(unit, 1, 1300)),
        x_layout=st.tuples(multiples(unit, 0, 40), st.integers(1, 1 if route.is_tuned else 3)),
        out_margin=st.integers(0, 16),
        has_bias=st.booleans(),
    )
    def check(m, rows, columns, x_layout, out_margin, has_bias):
        w = whole.narrow(0, *rows).narrow(1, *columns)
        n, k = w.shape
        x = amid_nan(make_tensor((m, k), route.device), *x_layout)
        bias = make_tensor(n, route.device, seed=2) if has_bias else None
        out = amid_nan(x.new_full((m, n), torch.nan), out_margin)
        route.linear(x, w, bias, out=out)
        assert_product(out, x, values.narrow(0, *rows).narrow(1, *columns), bias)
        assert_only_nan_around(out)

    check()


@every_route
def test_any_codes_under_any_scales(route):
    magnitudes = st.builds(lambda m, e: m * 2.0**e, st.floats(1, 2), st.integers(-30, 20))
    scales = st.just(0.0) | magnitudes | magnitudes.map(lambda scale: -scale)
    like = make_weight(N, K, route.device)

    @given(st.lists(scales, min_size=10, max_size=10), st.sampled_from(HALVES), st.integers(0, 999))
    def check(scale, dtype, seed):
        generator = torch.Generator().manual_seed(seed)
        codes = FINITE_CODES[torch.randint(len(FINITE_CODES), (N, K), generator=generator)]
        data = codes.view(like.data.dtype).to(route.device)
        w = with_parts(like, data, torch.tensor(scale, device=route.device).view(2, 5))
        x = make_tensor((route.m, K), route.device, dtype, seed)
        assert_product(route.linear(x, w, out_dtype=torch.float32), x, w)

    check()


@given(
    block=st.tuples(*[st.sampled_from([16, 32, 64, 128, 256])] * 2),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 300), st.integers(1, 300)),
    transpose=st.booleans(),
)
def test_any_block_either_way_round(block, shape, transpose):
    m, n, k = shape
    x = make_tensor((m, k))
    stored = make_weight(*((k, n) if transpose else (n, k)), block=block)
    if transpose:
        assert_product(sm.linear(x, stored.T), x, values_of(stored).T)
    else:
        assert_product(sm.linear(x, stored), x, stored)
