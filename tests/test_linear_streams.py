"""Graphs, streams, threads and devices.

The GPU kernels may start before the previous one has ended, so these tests make each call depend
on the work just before it.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor, make_weight
from replay import captured, start_cublas
from routes import KERNELS, K, N, every_route, over

every_gpu_kernel = over([route for route in KERNELS if route.device == "cuda"])


@pytest.fixture(autouse=True)
def _ready(route):
    """Skips a kernel that this device lacks now, and not in the middle of a capture."""
    start_cublas(route.device)
    route.linear(*route.operands())


@every_route
def test_capture_at_a_new_m_and_replay_on_new_data(route):
    m = route.m + 2
    x, w = make_tensor((m, K), route.device), make_weight(N, K, route.device)
    bias = make_tensor(N, route.device)
    replay = captured(route.device, lambda: route.linear(x, w, bias))
    for seed in (2, 3):
        other = make_weight(N, K, route.device, seed=seed)
        x.copy_(make_tensor((m, K), route.device, seed=seed))
        w.data.copy_(other.data)
        w.scale.copy_(other.scale)
        bias.neg_()
        route.linear(x * 2, other, bias * 2)  # the graph must not follow this call's addresses
        assert_product(replay(), x, other, bias)


@every_route
@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
def test_a_chain_of_dependent_calls(route, in_graph):
    """Two buffers take turns, so a call reads what the last wrote and overwrites what it read."""
    side = 256 if route.device == "cpu" else 2048
    weights = [make_weight(side, side, route.device, seed=seed) for seed in range(3)] * 3
    x = expected = make_tensor((route.m, side), route.device)
    for w in weights:
        previous, expected = expected, route.linear(expected, w)
        assert_product(expected, previous, w)

    buffers = [torch.empty_like(x) for _ in range(2)]

    def chain():
        y = x
        for step, w in enumerate(weights):
            y = route.linear(y, w, out=buffers[step % 2])
        return y

    run = captured(route.device, chain) if in_graph else chain
    for _ in range(5):
        assert_same_bits(run(), expected)


@every_route
def test_a_call_waits_for_the_call_that_writes_its_bias_or_its_scales(route):
    x, w = route.operands()
    long_x, long_w = route.operands(torch.float16, k=16400)
    out = torch.empty(route.m, N, device=route.device)
    scaled_by_out = sm.QTensor(w.data, out[-1, -10:].view(2, 5), "fp8_block")

    def work():
        results = []
        for weight, bias in ((w, out[-1]), (scaled_by_out, None)):
            route.linear(long_x, long_w, out=out.fill_(torch.nan))
            results.append(route.linear(x, weight, bias))
        return results

    with_bias, with_scales = captured(route.device, work)()
    assert_product(with_bias, x, w, out[-1])
    assert_product(with_scales, x, scaled_by_out)


@every_route
def test_quantize_then_multiply_in_a_graph(route):
    x, dense = make_tensor((route.m, K), route.device), make_tensor((N, K), route.device)

    def work():
        w = sm.quantize(dense, "fp8_block")
        return route.linear(x, w), route.linear(x, sm.QTensor(w.data, w.scale, w.format))

    replay = captured(route.device, work)
    for seed in (2, 3):
        dense.copy_(make_tensor((N, K), route.device, seed=seed) * 10**seed)
        for y in replay():
            assert_product(y, x, sm.quantize(dense, "fp8_block"))


@every_gpu_kernel
def test_a_call_runs_on_the_current_stream(route):
    x, w = route.operands()
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
        late = torch.full_like(x, torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would read NaN meanwhile
            y = route.linear(late.copy_(x), w)
        stream.synchronize()
        assert_product(y, x, w)


@every_gpu_kernel
def test_a_call_does_not_synchronize(route):
    x, w = route.operands()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = route.linear(x, w)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_product(y, x, w)


@every_route
def test_threads_that_share_a_plan(route):
    count = 4
    xs = [make_tensor((route.m, K), route.device, seed=seed) for seed in range(count)]
    ws = [make_weight(N + 16, K, route.device, seed=seed) for seed in range(count)]
    start = threading.Barrier(count)

    def work(index):
        # Half keep the default stream, so that a launch is their first use of the GPU.
        stream = torch.cuda.Stream() if route.device == "cuda" and index % 2 else None
        start.wait(timeout=60)
        with torch.cuda.stream(stream) if stream is not None else contextlib.nullcontext():
            return [route.linear(xs[index], ws[index]) for _ in range(25)]

    synchronize = torch.get_device_module(route.device).synchronize
    synchronize()
    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(work, range(count)))
    synchronize()
    for x, w, ys in zip(xs, ws, results, strict=True):
        assert_product(torch.stack(ys), x.expand(25, *x.shape), w)


@every_gpu_kernel
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_the_device_of_its_operands(route):
    x, w = make_tensor((route.m, K), "cuda:1"), make_weight(N, K, "cuda:1")
    y = route.linear_or_skip(x, w)
    assert torch.cuda.current_device() == 0
    assert_product(y, x, w)
