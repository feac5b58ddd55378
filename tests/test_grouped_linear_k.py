"""`grouped_linear(ragged="k")`, in which the offsets cut the summed axis."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from expert_oracle import assert_grouped_k, make_matrix, make_offsets, spans_of
from expert_routes import (
    CPU,
    PAIRS,
    REFERENCE,
    TRITON,
    WEIGHTS,
    nan_in_new_memory,
    no_synchronizing,
    over,
)
from oracle import assert_same_bits, make_tensor
from replay import captured, start_cublas
from routes import amid_nan, assert_only_nan_around

M, N, K = 72, 136, 320
COUNTS = [5, 0, 130, 0, 161]  # which end inside a block, and inside a byte of 4-bit codes
KERNELS = [route.but("bf16") for route in (CPU, TRITON, REFERENCE)]
every_kernel = over(KERNELS)


def product(route, x, w, offsets, **options):
    return route.grouped(x, w, offsets, ragged="k", **options)


def transposed_operands(route):
    """dy.T and x.T, as a weight gradient passes them."""
    return make_tensor((K, M), route.device).T, make_tensor((K, N), route.device, seed=2).T


@over(
    [
        *(CPU.but(name, act) for name, act in PAIRS.items()),
        *(CPU.but(name) for name in WEIGHTS),
        *(TRITON.but(name, name) for name in ("fp8_group", "int8_row", "mxfp8", "nvfp4")),
        TRITON.but("fp8_block"),
    ]
)
def test_every_format(route):
    x = make_matrix(M, K, route.act or "bf16", route.device, seed=1)
    w, offsets = make_matrix(N, K, route.name, route.device), make_offsets(COUNTS, route.device)
    assert_grouped_k(product(route, x, w, offsets, act=None), x, w, offsets)


@every_kernel
def test_it_is_the_weight_gradient_of_a_grouped_product(route):
    (dy, x), offsets = transposed_operands(route), make_offsets(COUNTS, route.device)
    w = torch.zeros(len(COUNTS), M, N, dtype=torch.float64, device=route.device).requires_grad_()
    y = torch.cat([x.T[rows].double() @ w[e].T for e, rows in enumerate(spans_of(offsets, K))])
    y.backward(dy.T[: len(y)].double())
    gradient = product(route, dy, x, offsets)
    assert (gradient - w.grad).norm() <= 5e-3 * w.grad.norm()


@every_kernel
@pytest.mark.parametrize("counts", [COUNTS, [0, 0, 0], [K], [1, 17], [0, 128, 128, 64]], ids=str)
def test_empty_groups_are_zero_and_unused_columns_are_not_read(route, counts):
    (x, w), offsets = transposed_operands(route), make_offsets(counts, route.device)
    x[:, sum(counts) :] = w[:, sum(counts) :] = torch.nan
    with nan_in_new_memory():
        y = product(route, x, w, offsets)
    assert_grouped_k(y, x, w, offsets)


@over(route.but(name) for route in (CPU, TRITON) for name in ("fp8_group", "mxfp8"))
def test_quantized_operands_with_nan_in_unused_blocks(route):
    x, w = transposed_operands(route)
    x[:, 256:] = w[:, 256:] = torch.nan
    x, w = (sm.quantize(t, route.name) for t in (x, w))
    offsets = make_offsets([5, 0, 130, 0, 121], route.device)
    assert_grouped_k(product(route, x, w, offsets), x, w, offsets)


@over([CPU.but("fp8_group", "fp8_group"), TRITON.but("fp8_group", "fp8_group")])
def test_unused_columns_sway_no_scale_of_act(route):
    x, w = make_tensor((M, K), route.device), make_matrix(N, K, route.name, route.device)
    offsets = make_offsets(COUNTS, route.device)
    x[:, sum(COUNTS) :] = 0
    used = sm.quantize(x, route.act)
    x[::2, -1], x[1::2, -1] = torch.nan, 1e30
    assert_grouped_k(product(route, x, w, offsets), used, w, offsets)


@every_kernel
def test_a_column_that_is_not_finite_spoils_only_its_group(route):
    (x, w), offsets = transposed_operands(route), make_offsets(COUNTS, route.device)
    clean = product(route, x, w, offsets)
    x[3, 5], w[7, 134] = torch.inf, torch.nan  # the first and the last column of group 2
    y = product(route, x, w, offsets)
    assert not torch.cat([y[2, 3], y[2, :, 7]]).isfinite().any()
    y[2, 3], y[2, :, 7] = clean[2, 3], clean[2, :, 7]
    assert_same_bits(y, clean)


@every_kernel
def test_views_and_an_fp32_out(route):
    x, w = (amid_nan(t, margin=1, step=2) for t in transposed_operands(route))
    out = amid_nan(torch.full((len(COUNTS), M, N), torch.nan, device=route.device), margin=1)
    offsets = make_offsets(COUNTS, route.device)
    assert product(route, x, w, amid_nan(offsets, 1, 2), out=out) is out
    assert_grouped_k(out, x, w, offsets)
    assert_only_nan_around(out)


@every_kernel
def test_nothing_to_do(route):
    (x, w), offsets = transposed_operands(route), make_offsets([0, 0], route.device)
    with nan_in_new_memory():
        assert_same_bits(product(route, x[:, :0], w[:, :0], offsets), x.new_zeros(2, M, N))
    assert product(route, x[:0], w, offsets).shape == (2, 0, N)
    assert product(route, x, w, offsets[:0]).shape == (0, M, N)


@over(KERNELS[1:])
def test_a_graph_replays_with_any_offsets_even_bad_ones(route):
    x, w = transposed_operands(route)
    offsets = make_offsets(COUNTS, route.device)
    start_cublas(route.device)
    with no_synchronizing():
        first = product(route, x, w, offsets)
    replay = captured(route.device, lambda: product(route, x, w, offsets))
    assert_same_bits(replay(), first)
    for ends in ([0, 0, 0, 0, K], [200, 4, 250, -3, 251], [-(2**31), 9, 2**31 - 1, 5, 10**6]):
        offsets.copy_(torch.tensor(ends))
        assert_grouped_k(replay(), x, w, offsets)


@pytest.mark.gpu
def test_a_result_of_over_2_to_the_31_elements():
    side, groups = 2048, 2**31 // 2048**2 + 2
    x, w = make_tensor((64, side), "cuda").T, make_tensor((64, side), "cuda", seed=2).T
    y = sm.grouped_linear(x, w, make_offsets([5, *[0] * (groups - 2), 50], "cuda"), ragged="k")
    assert_grouped_k(y[[0, -1]], x, w, make_offsets([5, 50], "cuda"))
    assert [float(end) for end in y[1:-1].aminmax()] == [0, 0]
    del y
    torch.cuda.empty_cache()


@over(KERNELS[:2])
def test_any_offsets(route):
    x, w = transposed_operands(route)

    @given(st.lists(st.integers(0, K), min_size=5, max_size=5).map(sorted))
    def check(ends):
        offsets = torch.tensor(ends, dtype=torch.int32, device=route.device)
        assert_grouped_k(product(route, x, w, offsets), x, w, offsets)

    check()
