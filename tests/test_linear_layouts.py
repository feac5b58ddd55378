"""Every kernel reads only its operands and writes only its output, however they lie in memory."""

import pytest
import torch

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor, make_weight, values_of
from routes import (
    FLOATS,
    K,
    N,
    amid_nan,
    assert_only_nan_around,
    every_kernel,
    every_route,
    with_parts,
)

ALIGNED_VIEWS = {
    "column slice": amid_nan,
    "row step": lambda t: amid_nan(torch.stack([t.view(torch.uint8)] * 2, 1).view(t.dtype))[:, 0],
}
OTHER_VIEWS = {
    "odd offset": lambda t: amid_nan(t, margin=3),
    "column step": lambda t: amid_nan(t, step=2),
    "transpose": lambda t: amid_nan(t.T).T,
    "expanded row": lambda t: t[:1].expand(t.shape),
    "expanded column": lambda t: t[:, :1].expand(t.shape),
}


@every_route
@pytest.mark.parametrize("view", ALIGNED_VIEWS)
def test_aligned_views_with_nan_around_them(route, view):
    x, w = route.operands()
    bias = make_tensor(N, route.device, seed=2)
    as_view = ALIGNED_VIEWS[view]
    w_view = with_parts(w, as_view(w.data), amid_nan(w.scale))
    y = route.linear(as_view(x), w_view, amid_nan(bias))
    assert_product(y, x, w, bias)
    assert_same_bits(y, route.linear(x, w, bias))


@every_route
@pytest.mark.parametrize("view", OTHER_VIEWS)
def test_any_view_of_x(route, view):
    x, w = route.operands()
    x = OTHER_VIEWS[view](x)
    assert_product(route.linear_or_skip(x, w), x, w)


@every_route
@pytest.mark.parametrize("view", OTHER_VIEWS)
def test_any_view_of_the_codes(route, view):
    x, w = route.operands()
    w = with_parts(w, data=OTHER_VIEWS[view](w.data))
    assert_product(route.linear_or_skip(x, w), x, w)


@every_route
@pytest.mark.parametrize("view", ["odd offset", "transpose", "expanded row"])
def test_any_view_of_the_scales_and_the_bias(route, view):
    x, w = route.operands()
    w = with_parts(w, scale=OTHER_VIEWS[view](w.scale))
    bias = OTHER_VIEWS[view](make_tensor((N, 2), route.device, seed=2))[:, 0]
    assert_product(route.linear(x, w, bias), x, w, bias)


@every_route
def test_nan_beside_a_shard(route):
    """The blocks that the shard shares with its neighbours hold NaN outside it."""
    x, inner = route.operands(n=160, k=544)
    whole = make_weight(256, 768, route.device)
    codes = whole.data.view(torch.uint8).fill_(0xFF)
    codes[48:208, 80:624] = inner.data.view(torch.uint8)
    shard = whole.narrow(0, 48, 160).narrow(1, 80, 544)
    assert_product(route.linear(amid_nan(x), shard), x, shard)


@every_route
@pytest.mark.parametrize("k", [K, 4160])
def test_nan_in_freed_memory(route, k):
    x, w = route.operands(k=k)
    for splits in (1, 2, 4, 8, 16):
        freed = [x.new_full((splits * route.m, N), torch.nan, dtype=t) for t in FLOATS * 2]
        del freed
        assert_product(route.linear(x, w), x, w)


@every_kernel
def test_leading_dimensions_that_are_no_matrix(route):
    x = make_tensor((4, 3, K), route.device).transpose(0, 1)
    w = make_weight(N, K, route.device)
    out = amid_nan(x.new_empty(3, 4, N))
    assert route.linear(x, w, out=out) is out
    assert_product(out, x, w)
    assert_only_nan_around(out)


@every_kernel
def test_one_shape_at_two_alignments(route):
    """What was planned for the first call must not serve the second."""
    x, w = route.operands()
    flat = torch.cat([x.flatten(), x[0]])
    for start in (0, 8):
        shifted = flat[start : start + x.numel()].view_as(x)
        assert_product(route.linear(shifted, w), shifted, w)
    shifted = flat[1 : 1 + x.numel()].view_as(x)
    assert_product(route.linear_or_skip(shifted, w), shifted, w)


@every_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("n", "margin"), [(N, 16), (N, 3), (136, 16), (131, 16)])
def test_out_is_filled_and_nothing_beside_it(route, dtype, n, margin):
    x, w = route.operands(n=n)
    out = amid_nan(x.new_full((route.m, n), torch.nan, dtype=dtype), margin)
    assert route.linear(x, w, out=out) is out
    assert_product(out, x, w)
    assert_only_nan_around(out)


@every_route
@pytest.mark.parametrize("n", [1, 131, 132])
def test_out_whose_rows_are_aligned_but_end_anywhere(route, n):
    x, w = route.operands(n=n)
    out = amid_nan(x.new_full((route.m, N), torch.nan))[:, :n]
    assert_product(route.linear(x, w, out=out), x, w)
    assert_only_nan_around(out)


@every_kernel
@pytest.mark.parametrize("view", ["column step", "transpose"])
def test_out_with_any_strides(route, view):
    x, w = route.operands()
    out = OTHER_VIEWS[view](x.new_full((route.m, N), torch.nan))
    assert route.linear_or_skip(x, w, out=out) is out
    assert_product(out, x, w)
    assert_only_nan_around(out)


@every_route
@pytest.mark.parametrize("alias", [lambda t: t, torch.from_dlpack], ids=["view", "dlpack"])
def test_out_may_be_x(route, alias):
    x, w = route.operands(n=2304, k=2304)  # enough rows that some are stored before others start
    before = x.clone()
    route.linear(x, w, out=alias(x))
    assert_product(x, before, w)


def test_no_kernel_is_given_an_out_that_overlaps_an_input(scratch_registry):
    def launch(a, b, bias, out):
        out.fill_(torch.nan)  # ruins any input that it overlaps
        out.copy_(a.double() @ values_of(b).T + bias)

    signatures = [sm.format_signature(a="fp32", b="fp8_block")]
    spec = sm.KernelSpec(name="hasty", op="matmul", signatures=signatures, build=lambda *_: launch)
    sm.register_kernel(spec)
    x, w, bias = make_tensor((1, 4), dtype=torch.float32), make_weight(4, 4), torch.randn(4)
    for out_start in range(33):  # every place from before the first input to after the last
        memory = torch.zeros(36)
        x_view, bias_view = memory[4:8].view(1, 4).copy_(x), memory[12:16].copy_(bias)
        data = memory[20:24].view(w.data.dtype).view(4, 4).copy_(w.data)
        w_view = with_parts(w, data, memory[28:29].view(1, 1).copy_(w.scale))
        out = memory[out_start : out_start + 4].view(1, 4)
        assert_product(sm.linear(x_view, w_view, bias_view, out=out), x, w, bias)


@every_kernel
def test_operands_are_left_as_they_were(route):
    x, w = route.operands()
    operands = x, w.data, w.scale, make_tensor(N, route.device, seed=2)
    before = [t.clone() for t in operands]
    route.linear(x, w, operands[-1])
    for now, then in zip(operands, before, strict=True):
        assert_same_bits(now, then)
