"""Every kernel is right on ragged shapes, every dtype, any block and any shard of a weight."""

import pytest
import torch

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor, make_weight, values_of
from routes import FLOATS, HALVES, K, N, every_kernel, every_route


@every_route
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
def test_activation_and_output_dtypes(route, dtype, out_dtype):
    x, w = route.operands(dtype)
    y = route.linear(x, w, out_dtype=out_dtype)
    assert y.dtype == out_dtype
    assert_product(y, x, w)


@every_route
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_result_has_the_dtype_of_x_and_is_contiguous(route, dtype):
    x, w = route.operands(dtype)
    y = route.linear_or_skip(x, w)
    assert y.dtype == dtype
    assert y.is_contiguous()
    assert_product(y, x, w)


@every_route
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bias_of_any_dtype(route, dtype):
    x, w = route.operands()
    bias = make_tensor(N, route.device, dtype, seed=2) * 10
    assert_product(route.linear(x, w, bias), x, w, bias)


@every_kernel
@pytest.mark.parametrize("m", [1, 2, 8, 9, 16, 17, 33, 64, 65, 200, 257, 1000])
def test_any_number_of_tokens(route, m):
    x, w = make_tensor((m, K), route.device), make_weight(N, K, route.device)
    assert_product(route.linear_or_skip(x, w), x, w)


@every_route
@pytest.mark.parametrize(
    ("n", "k"), [(1, 16), (5, 48), (131, 144), (1001, 208), (576, 192), (1536, 576), (4104, 272)]
)
def test_ragged_n_and_k(route, n, k):
    x, w = route.operands(n=n, k=k)
    bias = make_tensor(n, route.device, seed=2)
    assert_product(route.linear(x, w, bias), x, w, bias)


@every_kernel
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 5, 2), (7, 129, 130), (67, 255, 257)])
def test_k_that_is_not_aligned(route, m, n, k):
    x, w = make_tensor((m, k), route.device), make_weight(n, k, route.device)
    assert_product(route.linear_or_skip(x, w), x, w)


@every_route
@pytest.mark.parametrize("k", [128, 640, 4160, 16400])
def test_k_that_does_not_split_evenly(route, k):
    """So few rows leave a kernel nothing but K to split."""
    x, w = route.operands(torch.float16, k=k)
    assert_product(route.linear(x, w, out_dtype=torch.float32), x, w)


@every_kernel
def test_a_product_of_many_tiles(route):
    m = route.m if route.kernel == "cuda_decode" else 2100
    x, w = make_tensor((m, 272), route.device), make_weight(4496, 272, route.device)
    assert_product(route.linear(x, w), x, w)


@every_kernel
@pytest.mark.parametrize("block", [(32, 32), (64, 64), (256, 256), (16, 256), (128, 16)], ids=str)
def test_other_blocks(route, block):
    x, w = make_tensor((route.m, K), route.device), make_weight(N, K, route.device, block=block)
    assert_product(route.linear_or_skip(x, w), x, w)


def check_shard(linear, route, rows, columns):
    whole = make_weight(384, 768, route.device)
    shard = whole.narrow(0, *rows).narrow(1, *columns)
    x = make_tensor((route.m, columns[1]), route.device)
    assert_product(linear(x, shard), x, values_of(whole).narrow(0, *rows).narrow(1, *columns))


@every_route
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ((192, 192), (0, 768)),
        ((0, 384), (192, 576)),
        ((112, 144), (112, 400)),
        ((144, 32), (144, 32)),
    ],
    ids=str,
)
def test_a_shard_that_starts_inside_a_block(route, rows, columns):
    check_shard(route.linear, route, rows, columns)


@every_kernel
@pytest.mark.parametrize(
    ("rows", "columns"), [((127, 130), (0, 768)), ((5, 300), (125, 261))], ids=str
)
def test_a_shard_that_starts_anywhere(route, rows, columns):
    check_shard(route.linear_or_skip, route, rows, columns)


@every_kernel
@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3), (2, 1, 4)], ids=str)
def test_leading_dimensions(route, leading):
    x, w = make_tensor((*leading, K), route.device), make_weight(N, K, route.device)
    assert_product(route.linear(x, w), x, w)


@every_kernel
@pytest.mark.parametrize(("leading", "n"), [((0,), N), ((2, 0), N), ((3,), 0)], ids=str)
def test_nothing_to_do(route, leading, n):
    x, w = make_tensor((*leading, K), route.device), make_weight(n, K, route.device)
    y = route.linear(x, w, make_tensor(n, route.device))
    assert (y.shape, y.dtype, y.device) == ((*leading, n), x.dtype, x.device)
    assert route.linear(x, w, out=y) is y


@every_kernel
def test_nothing_to_sum(route):
    x, w = route.operands(k=0)
    bias = make_tensor(N, route.device)
    assert_same_bits(route.linear(x, w, bias), bias.expand(route.m, N))
    assert_same_bits(route.linear(x, w), x.new_zeros(route.m, N))


@every_kernel
def test_matmul_of_the_transpose_is_linear(route):
    x, w = route.operands()
    bias = make_tensor(N, route.device, seed=2)
    expected = route.linear(x, w, bias)
    assert_same_bits(sm.matmul(x, w.T, bias=bias, kernel=route.kernel), expected)


def test_matmul_takes_a_matrix_stored_as_k_by_n(device):
    x, b = make_tensor((70, K), device), make_weight(K, N, device, block=(128, 32))
    assert_product(sm.matmul(x, b), x, values_of(b).T)
