"""Every kernel is right on zeros, extremes and values that are not finite."""

import pytest
import torch

import scalemul as sm
from oracle import FP8_DTYPES, assert_product, assert_same_bits, make_tensor, make_weight
from routes import (
    FLOATS,
    HALVES,
    K,
    N,
    assert_every_code_is_exact,
    every_element,
    every_route,
    with_parts,
)

FP8 = torch.float8_e4m3fn


def uniform_weight(n, k, code, scale, device):
    scales = torch.full((-(-n // 128), -(-k // 128)), scale, device=device)
    return sm.QTensor(torch.full((n, k), code).to(FP8).to(device), scales, "fp8_block")


@every_route
@every_element
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_finite_code_is_exact(route, dtype, element):
    assert_every_code_is_exact(route.linear_or_skip, route.m, dtype, element, route.device)


@every_route
@every_element
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_element_is_a_weight(route, dtype, element):
    x, bias = make_tensor((route.m, K), route.device, dtype), make_tensor(N, route.device, dtype)
    w = make_weight(N + 16, K + 32, route.device, element=element).narrow(0, 16, N).narrow(1, 32, K)
    assert_product(route.linear(x, w, bias), x, w, bias)


@every_route
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_leaves_the_others_alone(route, dtype, poison):
    x, w = route.operands(dtype)
    clean = route.linear(x, w)
    for row, column in ((0, 0), (route.m // 2, 300), (route.m - 1, K - 1)):
        poisoned = x.clone()
        poisoned[row, column] = poison
        y = route.linear(poisoned, w)
        assert not y[row].isfinite().any()
        y[row] = clean[row]
        assert_same_bits(y, clean)


@every_route
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("column", "element"), [(0, "e4m3"), (300, "e4m3"), *((K - 1, name) for name in FP8_DTYPES)]
)
def test_a_weight_block_that_is_not_finite_spoils_only_its_rows(route, poison, column, element):
    x, dense = make_tensor((route.m, K), route.device), make_tensor((N, K), route.device, seed=2)
    dense[130, column] = poison
    w = sm.quantize(dense, f"{element}[128x128]")
    y = route.linear(x, w)
    assert not y[:, 128:].isfinite().any()
    assert_product(y[:, :128], x, w.narrow(0, 0, 128))


@every_route
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_zero_blocks_and_rows_give_exact_zeros(route, dtype):
    x = make_tensor((route.m, K), route.device, dtype)
    dense = make_tensor((N, K), route.device, seed=2)
    x[1::2] = dense[128:] = dense[5] = dense[:, :128] = dense[:, 256:384] = dense[:, 512:] = 0
    w = sm.quantize(dense, "fp8_block")
    y = route.linear(x, w)
    assert not any(part.any() for part in (y[1::2], y[:, 128:], y[:, 5]))
    assert_product(y, x, w)


@every_route
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "factors",
    [[0, 1, 1, 1, 1], [1, 0, 0, 1, 0], [0, 0, 0, 0, 0], [-1, 1, -1, -1, 0]],
    ids=str,
)
def test_zero_and_negative_scales(route, dtype, factors):
    x, w = route.operands(dtype)
    w = with_parts(w, scale=w.scale * torch.tensor(factors, device=route.device))
    assert_product(route.linear(x, w), x, w)


@every_route
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "exponents", [[-30] * 5, [20] * 5, [-30, 20, -30, 20, -30], [20, -30, 0, -30, 20]], ids=str
)
def test_extreme_scales(route, dtype, exponents):
    x, w = route.operands(dtype)
    scale = torch.tensor([[1.0], [1.3]]) * 2.0 ** torch.tensor(exponents)
    w = with_parts(w, scale=scale.to(route.device))
    assert_product(route.linear(x, w, out_dtype=torch.float32), x, w)
    # With zeros against the largest scales, the result rests on the smallest.
    is_least = torch.tensor(exponents).repeat_interleave(128)[:K] == min(exponents)
    x = x * is_least.to(route.device)
    assert_product(route.linear(x, w, out_dtype=torch.float32), x, w)


@every_route
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "exponents", [[100, -100, 100, -100, -90], [-100, 100, 0, -95, 100]], ids=str
)
def test_scales_further_apart_than_fp32_reaches(route, dtype, exponents):
    x, w = route.operands(dtype)
    powers = 2.0 ** torch.tensor(exponents, device=route.device)
    x, w = x * (powers < 1).repeat_interleave(128)[:K], with_parts(w, scale=w.scale * powers)
    assert_product(route.linear(x, w, out_dtype=torch.float32), x, w)


@every_route
def test_extreme_scales_that_the_activations_undo(route):
    x, w = route.operands()
    powers = (2.0 ** torch.tensor([20, -30, 20, 0, -30])).to(route.device)
    x = (x / powers.repeat_interleave(128)[:K]).bfloat16()
    w = with_parts(w, scale=w.scale * powers)
    assert_product(route.linear(x, w), x, w)


@every_route
@pytest.mark.parametrize(
    ("exponents", "x_gain"),
    [
        ([0] * 5, 2.0**100),
        ([254] * 5, 2.0**-100),
        ([0, 254, 0, 254, 0], 2.0**-100),
        ([20, 0, 20, 0, 0], 2.0**100),
    ],
    ids=["least", "greatest", "both", "falling"],
)
def test_the_ends_of_e8m0(route, exponents, x_gain):
    x, w = route.operands()
    x = x * x_gain
    w = with_parts(w, scale=torch.tensor([exponents] * 2, dtype=torch.uint8, device=route.device))
    assert w.scale[0].tolist() == [2.0 ** (exponent - 127) for exponent in exponents]
    assert_product(route.linear(x, w), x, w)


@every_route
@pytest.mark.parametrize(
    ("value", "code", "scale"),
    [(1, 448, 1 / 448), (2**-14, 256, 2**6), (2**15, 2**-9, 2**-6)],
    ids=["large sums", "large weights", "large activations"],
)
def test_fp16_does_not_overflow_on_the_way(route, value, code, scale):
    x = torch.full((route.m, 4096), value, dtype=torch.float16, device=route.device)
    y = route.linear(x, uniform_weight(N, 4096, float(code), float(scale), route.device))
    assert y.float().unique().tolist() == [4096]


@every_route
def test_weights_and_activations_beyond_the_normal_range_of_fp16(route):
    x = torch.full((route.m, 128), 2**-24, dtype=torch.float16, device=route.device)
    y = route.linear(x, uniform_weight(N, 128, 448.0, 2.0**20, route.device))
    assert y.float().unique().tolist() == [3584]


@every_route
def test_a_scale_that_is_no_power_of_two(route):
    x = torch.ones(route.m, 128, dtype=torch.bfloat16, device=route.device)
    y = route.linear(x, uniform_weight(N, 128, 1.0, 1.25, route.device))
    assert y.float().unique().tolist() == [160]


@every_route
def test_the_type_of_a_scale_does_not_matter(route):
    x, w = route.operands()
    exponents = torch.arange(10).view(2, 5) * 3 % 7 - 10
    as_bytes = (exponents + 127).to(torch.uint8).to(route.device)
    as_floats = (2.0**exponents).to(route.device)
    expected = route.linear(x, with_parts(w, scale=as_floats))
    assert_product(expected, x, with_parts(w, scale=as_floats))
    others = as_floats.bfloat16(), as_floats.half(), as_bytes, as_bytes.view(torch.float8_e8m0fnu)
    for scale in others:
        assert_same_bits(route.linear(x, with_parts(w, scale=scale)), expected)


@every_route
def test_the_same_call_gives_the_same_bits(route):
    x, w = route.operands(torch.float16, k=4160)
    first, *others = [route.linear(x, w, out_dtype=torch.float32) for _ in range(20)]
    for y in others:
        assert_same_bits(y, first)
