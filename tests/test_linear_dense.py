"""Products of two ordinary tensors."""

import pytest
import torch

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor
from routes import FLOATS, K, N, Route, amid_nan, assert_only_nan_around, over

every_dense_kernel = over(
    [Route("cpu", kernel, 70) for kernel in (None, "torch_mm", "reference")]
    + [Route("cuda", kernel, 70) for kernel in (None, "torch_mm", "triton", "reference")]
)


@pytest.fixture(autouse=True)
def _sums_in_fp32():
    """`torch.mm` follows PyTorch's settings, which let cuBLAS add its splits in 16 bits."""
    cublas = torch.backends.cuda.matmul
    names = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16")]
    before = {name: getattr(cublas, name) for name in names}
    for name in names:
        setattr(cublas, name, False)
    yield
    for name, value in before.items():
        setattr(cublas, name, value)


def operands(route, dtype=torch.bfloat16, n=N, k=K):
    shapes = (route.m, k), (n, k), n
    return [make_tensor(shape, route.device, dtype, seed) for seed, shape in enumerate(shapes)]


@every_dense_kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_dtype(route, dtype):
    x, w, _ = operands(route, dtype)
    y = route.linear(x, w)
    assert y.dtype == dtype
    assert_product(y, x, w)


@every_dense_kernel
@pytest.mark.parametrize(("n", "k"), [(1, 1), (5, 2), (N, 4160)])
def test_ragged_shapes_with_a_bias(route, n, k):
    x, w, bias = operands(route, n=n, k=k)
    assert_product(route.linear(x, w, bias), x, w, bias)


@every_dense_kernel
def test_a_wider_bias_and_output(route):
    x, w, bias = operands(route, torch.float16)
    y = route.linear_or_skip(x, w, bias.float(), out_dtype=torch.float32)
    assert y.dtype == torch.float32
    assert_product(y, x, w, bias)


@every_dense_kernel
def test_views_with_nan_around_them(route):
    x, w, bias = operands(route)
    out = amid_nan(x.new_full((route.m, N), torch.nan), step=2)
    route.linear(amid_nan(x, margin=3), amid_nan(w.T).T, amid_nan(bias, step=2), out=out)
    assert_product(out, x, w, bias)
    assert_only_nan_around(out)


@every_dense_kernel
def test_out_may_overlap_the_weight(route):
    x, w, _ = operands(route)
    before = w.clone()
    out = w.flatten()[: route.m * N].view(route.m, N)
    assert_product(route.linear(x, w, out=out), x, before)


@every_dense_kernel
def test_a_nan_row_leaves_the_others_alone(route):
    x, w, _ = operands(route)
    clean = route.linear(x, w)
    x[0, K - 1] = torch.nan
    y = route.linear(x, w)
    assert y[0].isnan().all()
    assert_same_bits(y[1:], clean[1:])


def test_matmul_takes_k_by_n(device):
    a, b = make_tensor((2, 7, K), device), make_tensor((K, N), device, seed=2)
    assert_product(sm.matmul(a, b), a, b.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("k", [48, 203, 576, 592, 4112])
def test_a_row_that_is_not_finite_leaves_the_row_before_it_alone(k, dtype, device):
    x, w = make_tensor((70, k), device, dtype), make_tensor((192, k), device, dtype, seed=2)
    x[1::2, 0] = torch.inf
    assert_product(sm.linear(x, w)[::2], x[::2], w)
