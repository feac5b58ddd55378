"""Both expert ops in graphs, on streams, in threads and under autograd; and the layer's memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import scalemul as sm
from expert_oracle import (
    ROUTINGS,
    assert_grouped,
    assert_moe,
    make_moe,
    make_offsets,
    make_routing,
)
from expert_routes import (
    FORCED,
    E,
    every_gpu_kernel,
    every_kernel,
    no_synchronizing,
    over,
)
from oracle import assert_same_bits, make_tensor
from replay import captured, start_cublas


@every_gpu_kernel
def test_one_graph_of_a_layer_replays_with_any_routing(route):
    start_cublas(route.device)
    route.moe(route.layer())  # a skip in the middle of a capture would spoil it
    call = route.layer(route.tokens + 2)
    replay = captured(route.device, lambda: route.moe(call))
    for seed, routing in enumerate(ROUTINGS, 1):
        other = route.layer(route.tokens + 2, routing=routing, seed=seed)
        for name in ("x", "weights", "ids"):
            getattr(call, name).copy_(getattr(other, name))
        route.moe(other)  # the graph must not follow this call's addresses
        assert_moe(replay(), call)
    call.ids.fill_(-1)
    assert not replay().any()


@every_gpu_kernel
def test_one_graph_of_a_product_replays_with_any_offsets(route):
    start_cublas(route.device)
    route.grouped(*route.operands())
    x, w, offsets = route.operands(unused=5)
    replay = captured(route.device, lambda: route.grouped(x, w, offsets))
    for counts in ([0, len(x), 0, 0, 0], [0] * E, route.counts[::-1], [1, 2, 3, 4, 5]):
        offsets.copy_(make_offsets(counts))
        x.copy_(make_tensor(x.shape, seed=sum(counts)))
        assert_grouped(replay(), x, w, offsets, act=route.act)


@every_gpu_kernel
def test_a_chain_of_routed_layers_in_a_graph(route):
    """A kernel may start before the last has ended, and each layer's routing rests on the last."""
    start_cublas(route.device)
    call = route.layer()

    def step(x):
        weights, ids = sm.route(x[:, :E], 2, renormalize=True)
        return call.but(x=x, weights=weights / 8, ids=ids)

    def chain(after_each=lambda: None):
        x = call.x
        for _ in range(3):
            x = route.moe(step(x))
            after_each()
        return x

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    assert expected.any()
    replay = captured(route.device, chain)
    for _ in range(5):
        assert_same_bits(replay(), expected)


@every_gpu_kernel
def test_calls_run_on_the_current_stream_and_do_not_synchronize(route):
    call, (x, w, offsets) = route.layer(), route.operands()
    expected = route.moe(call), route.grouped(x, w, offsets)
    late_ids, late_offsets = torch.zeros_like(call.ids), torch.zeros_like(offsets)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), no_synchronizing():
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read the zeros meanwhile
        out = route.moe(call.but(ids=late_ids.copy_(call.ids)))
        torch.cuda._sleep(50_000_000)
        y = route.grouped(x, w, late_offsets.copy_(offsets))
    torch.cuda.synchronize()
    assert_same_bits(out, expected[0])
    assert_same_bits(y, expected[1])


@every_kernel
def test_calls_give_the_same_bits_in_threads_that_share_a_plan(route):
    calls = [route.layer(routing=routing, hidden=128, inner=128) for routing in ROUTINGS]
    x, w, offsets = route.operands(n=128, k=128)
    module = torch.get_device_module(route.device)
    expected = [(route.moe(call), route.grouped(x, w, offsets)) for call in calls]

    def work(call):
        with module.stream(module.Stream()):
            return [(route.moe(call), route.grouped(x, w, offsets)) for _ in range(5)]

    module.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    module.synchronize()
    for repeats, (out, y) in zip(results, expected, strict=True):
        for again in repeats:
            assert_same_bits(again[0], out)
            assert_same_bits(again[1], y)


def workspace(device, work):
    """The most memory that `work` adds. On a CPU, the most that any one of its ops allocates."""
    if device == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            work()
        return max(event.self_cpu_memory_usage for event in profile.function_events)
    work()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@over(route for route in FORCED if route.device == "cpu" or route.is_prefill)
def test_workspace_grows_with_the_slots_and_not_with_the_experts(route):
    tokens, top_k, side = 2048, 2, 32 if route.device == "cpu" else 128
    sizes = {}
    for experts in (4, 256):
        call = route.layer(tokens, experts=experts, top_k=top_k, hidden=side, inner=side)
        call.ids.remainder_(4)  # so that the loop of the reference is short
        sizes[experts] = workspace(route.device, lambda call=call: route.moe(call))
    assert sizes[256] - sizes[4] < tokens * 256 / 4  # under a byte for each token and expert
    # h and y in 16 bits, the result, and perhaps x and h again in 8; the reference works in FP32.
    assert 0 < sizes[256] <= tokens * top_k * side * 8


@pytest.mark.gpu
def test_stacks_of_over_2_to_the_31_elements():
    side, experts = 1024, 2**31 // 1024**2 + 2
    ends = make_moe("fp8_block", 150, "cuda", experts=2, hidden=side, inner=side)
    stacks = {}
    for name in ("w_gate_up", "w_down"):
        w = getattr(ends, name)
        codes = torch.zeros(experts, *w.shape[1:], dtype=torch.uint8, device="cuda")
        scale = w.scale.new_ones(experts, *w.scale.shape[1:])
        codes[[0, -1]], scale[[0, -1]] = w.data.view(torch.uint8), w.scale
        stacks[name] = sm.QTensor(codes.view(w.data.dtype), scale, w.format)
    for route in FORCED[1:]:
        call = ends.but(act=route.act)
        assert_moe(route.moe(call.but(ids=call.ids * (experts - 1), **stacks)), call)
    del stacks, codes
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_slots_of_over_2_to_the_31_elements():
    """That is of y. In x, h and the result, it is the bytes that pass 2^31."""
    hidden, inner, kept = 1024, 512, 70
    tokens = 2**30 // hidden + kept
    ends = make_moe("fp8_block", 2 * kept, "cuda", hidden=hidden, inner=inner)
    x = ends.x.new_zeros(tokens, hidden)
    weights, ids = make_routing(tokens, E, 2, device="cuda")
    for whole, part in ((x, ends.x), (weights, ends.weights), (ids, ends.ids)):
        whole[:kept], whole[-kept:] = part[:kept], part[kept:]
    for route in (route for route in FORCED[1:] if route.is_prefill):
        call = ends.but(act=route.act)
        out = route.moe(call.but(x=x, weights=weights, ids=ids))
        assert_moe(torch.cat([out[:kept], out[-kept:]]), call)
        assert [float(end) for end in out[kept:-kept].aminmax()] == [0, 0], route
    del x, out
    torch.cuda.empty_cache()
