"""Dense activations by FP8 and INT8 weights with a scale for each tensor, row, group or block."""

import pytest
import torch

import scalemul as sm
from oracle import GRANULARITIES, assert_product, make_tensor, values_of
from routes import (
    HALVES,
    KERNELS,
    K,
    N,
    Route,
    amid_nan,
    assert_every_code_is_exact,
    make_quantized,
    over,
    with_parts,
)

# On a CPU the plain call is the reference.
ROUTES = [route for route in KERNELS if route.kernel != "reference"]
every_kernel = over(ROUTES)
every_route = over([*ROUTES, Route("cuda", "cuda_tiled", 300)])
NEW = ["e4m3_tensor", "e4m3_row", "e4m3_group", *(f"int8_{each}" for each in GRANULARITIES)]
every_format = pytest.mark.parametrize("format", NEW)
some_formats = pytest.mark.parametrize("format", ["e4m3_row", "e4m3_group", "int8_group"])


@every_route
@every_format
def test_a_whole_weight_and_a_shard_that_starts_inside_a_block(route, format):
    x, bias = make_tensor((route.m, K), route.device), make_tensor(N, route.device, seed=2)
    shard = make_quantized(N + 208, K + 208, format, route.device).narrow(0, 208, N)
    for w in (make_quantized(N, K, format, route.device), shard.narrow(1, 208, K)):
        assert_product(route.linear(x, w, bias), x, w, bias)


@every_kernel
@pytest.mark.parametrize("format", ["e5m2_row", "e4m3fnuz_group", "int8_row", "int8_group"])
def test_fp16_activations_and_a_ragged_n(route, format):
    x = make_tensor((route.m, 4160), route.device, torch.float16)
    w = make_quantized(131, 4160, format, route.device)
    assert_product(route.linear(x, w), x, w)


@every_kernel
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_int8_code_is_exact(route, dtype):
    assert_every_code_is_exact(route.linear, route.m, dtype, "int8", route.device)


@every_kernel
@some_formats
def test_scales_with_any_strides_and_nan_around_them(route, format):
    x, w = make_tensor((route.m, K), route.device), make_quantized(N, K, format, route.device)
    for scale in (
        amid_nan(w.scale, 3),
        amid_nan(w.scale.T, step=2).T,
        w.scale[:1].expand_as(w.scale),
    ):
        view = with_parts(w, amid_nan(w.data), scale)
        assert_product(route.linear(x, view), x, view)


@every_kernel
@some_formats
def test_zero_negative_and_extreme_scales(route, format):
    x, w = make_tensor((route.m, K), route.device), make_quantized(N, K, format, route.device)
    factors = torch.tensor([0, 2.0**20, -1, 2.0**-30, 1, 0, -(2.0**20)], device=route.device)
    cycle = torch.arange(w.scale.numel(), device=route.device).view_as(w.scale) % len(factors)
    w = with_parts(w, scale=w.scale * factors[cycle])
    assert_product(route.linear(x, w), x, w)


@every_kernel
@pytest.mark.parametrize("format", ["fp8_row", "fp8_group", "int8_row", "int8_group"])
def test_what_is_zero_or_not_finite_keeps_to_its_own_row(route, format):
    x, dense = make_tensor((route.m, K), route.device), make_tensor((N, K), route.device, seed=2)
    dense[7], dense[N - 2, 300], dense[N - 1, K - 1], x[-1, 5] = 0, torch.nan, torch.inf, torch.inf
    w = sm.quantize(dense, format)
    y = route.linear(x, w)
    assert not y[:, -2:].isfinite().any()
    assert not y[-1].isfinite().any()
    assert not y[:-1, 7].any()
    assert_product(y[:-1, :-2], x[:-1], w.narrow(0, 0, N - 2))


@pytest.mark.parametrize("format", ["e4m3_tensor", "e4m3_row", "int8_group"])
def test_the_gradient_sums_across_the_scales(device, format):
    x, w = make_tensor((17, K), device).requires_grad_(), make_quantized(N, K, format, device)
    grad = make_tensor((17, N), device, seed=2)
    sm.linear(x, w).backward(grad)
    assert_product(x.grad, grad, values_of(w).T)
