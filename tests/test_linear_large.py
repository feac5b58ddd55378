"""Offsets past 32 bits, and the memory that a large weight needs."""

import gc

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_tensor, make_weight
from routes import K, N, every_route

ELEMENTS = 2**31


@pytest.fixture
def gpu():
    """Each test here tries the kernels in turn, so that parallel runs hold few such tensors."""
    yield "cuda"
    torch.cuda.empty_cache()


def kernels_taking(x, w):
    choice = sm.explain("matmul", a=x, b=w.T)
    return [choice.kernel, *(name for name, why in choice.rejected.items() if "could run" in why)]


@pytest.mark.gpu
def test_a_weight_of_over_2_to_the_31_elements(gpu):
    k = 4096
    n = ELEMENTS // k + N
    first, last = make_weight(128, k, gpu), make_weight(N, k, gpu, seed=1)
    codes, scale = (
        torch.zeros(n, k, dtype=torch.uint8, device=gpu),
        last.scale.new_ones(n // 128 + 1, 32),
    )
    codes[:128], codes[-N:] = first.data.view(torch.uint8), last.data.view(torch.uint8)
    scale[:1], scale[-2:] = first.scale, last.scale
    w = sm.QTensor(codes.view(last.data.dtype), scale, "fp8_block")
    x = make_tensor((13, k), gpu)
    for kernel in kernels_taking(x, w):
        y = sm.linear(x, w, out=x.new_full((13, n), torch.nan), kernel=kernel)
        assert_product(y[:, :128], x, first)
        assert_product(y[:, -N:], x, last)
        assert not y[:, 128:-N].any(), kernel


@pytest.mark.gpu
def test_x_and_out_of_over_2_to_the_31_elements(gpu):
    side = 512
    w = make_weight(side, side, gpu)
    x = torch.zeros(ELEMENTS // side + 70, side, dtype=torch.bfloat16, device=gpu)
    x[:70], x[-70:] = make_tensor((2, 70, side), gpu)
    out = torch.empty_like(x)
    for kernel in kernels_taking(x, w):
        sm.linear(x, w, out=out.fill_(torch.nan), kernel=kernel)
        assert_product(out[:70], x[:70], w)
        assert_product(out[-70:], x[-70:], w)
        assert [float(end) for end in out[70:-70].aminmax()] == [0, 0], kernel


@pytest.mark.gpu
def test_a_few_rows_that_span_over_2_to_the_31_elements(gpu):
    w, near = make_weight(N, K, gpu), make_tensor((10, K), gpu)
    far = near.new_empty(10, ELEMENTS // 8)
    for kernel in kernels_taking(far[:, :K], w):
        assert_product(sm.linear(far[:, :K].copy_(near), w, kernel=kernel), near, w)
        out = far[:, :N].fill_(torch.nan)
        assert_product(sm.linear(near, w, out=out, kernel=kernel), near, w)


def peak_bytes(device, work):
    """The most memory that `work` adds. On a CPU, the most that any one of its ops allocates."""
    if device == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            work()
        return max(event.self_cpu_memory_usage for event in profile.function_events)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def large_shape(device):
    return (4096, 4096) if device == "cpu" else (16384, 16384)


@every_route
def test_a_product_makes_no_copy_of_the_weight(route):
    n, k = large_shape(route.device)
    codes = torch.ones(n, k, dtype=torch.uint8, device=route.device).view(torch.float8_e4m3fn)
    w = sm.QTensor(codes, torch.ones(n // 128, k // 128, device=route.device), "fp8_block")
    x = make_tensor((route.m, k), route.device)
    assert 0 < peak_bytes(route.device, lambda: route.linear(x, w)) < w.nbytes / 2


def test_quantizing_makes_no_wide_copy_of_the_weight(device):
    dense = torch.ones(large_shape(device), dtype=torch.bfloat16, device=device)
    assert (
        dense.numel() <= peak_bytes(device, lambda: sm.quantize(dense, "fp8_block")) < dense.nbytes
    )


@pytest.mark.gpu
def test_quantized_operands_of_over_2_to_the_31_elements(gpu):
    """The long one is x, from the quantizer, and then the weight."""
    k = 4096
    short, ends = make_weight(13, k, gpu, block=(1, 128)), make_tensor((2, 70, k), gpu)
    x = torch.zeros(ELEMENTS // k + 70, k, dtype=torch.bfloat16, device=gpu)
    x[:70], x[-70:] = ends
    first, last = (sm.quantize(end, "fp8_group") for end in ends)

    def check(y):
        assert_product(y[:70], first, short)
        assert_product(y[-70:], last, short)
        assert not y[70:-70].any()

    check(sm.linear(x, short, act="fp8_group"))
    long = sm.quantize(x, "fp8_group")
    del x
    for kernel in kernels_taking(long, short):
        if kernel != "reference":  # which would take thousands of launches
            check(sm.linear(long, short, kernel=kernel))
    for kernel in kernels_taking(short, long):
        if kernel != "reference":
            check(sm.linear(short, long, kernel=kernel).T)
