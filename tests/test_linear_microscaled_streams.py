"""MX and NVFP4 products in graphs, streams, threads, autograd and compiled code."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import scalemul as sm
from microscaling import LAYOUTS, PAIRS, WEIGHT_ONLY, K, N, in_layout, is_a_sample, over
from oracle import assert_product, assert_same_bits, make_microscaled, make_tensor, values_of
from replay import captured, start_cublas

EVERY = WEIGHT_ONLY + PAIRS
samples = over(EVERY, is_a_sample)


def parts_of(*operands):
    """As bytes."""
    parts = (part for t in operands for part in ([t] if torch.is_tensor(t) else t._parts))
    return [part.view(torch.uint8) if part.ndim else part for part in parts]


@samples
def test_the_same_call_gives_the_same_bits_and_leaves_its_operands_alone(case):
    held = case.laid_out(case.x(4160), case.w(k=4160))
    before = [part.clone() for part in parts_of(*held)]
    first, *others = [case.call(*held) for _ in range(2 if case.device == "cpu" else 20)]
    for y in others:
        assert_same_bits(y, first)
    assert all(map(torch.equal, parts_of(*held), before))


@over(EVERY, lambda case: case.device == "cuda" and (is_a_sample(case) or not case.route.kernel))
def test_capture_at_a_new_m_and_replay_on_new_data(case):
    start_cublas(case.device)
    case.linear(case.x(), case.w())  # a card that lacks the kernel skips here, not in the capture
    m, bias = case.m + 2, make_tensor(N, case.device)
    held = case.laid_out(case.x(m=m), case.w())
    replay = captured(case.device, lambda: case.call(*held, bias))
    for seed in (2, 3):
        x, w = case.x(m=m, seed=seed), case.w(seed=seed)  # with other global scales too
        for part, new in zip(parts_of(*held), parts_of(*case.laid_out(x, w)), strict=True):
            part.copy_(new)
        bias.neg_()
        case.linear(case.x(m=m), case.w(), bias * 2)  # the graph must not follow these addresses
        assert_product(replay(), x, w, bias)


@over(EVERY, lambda case: case.device == "cuda" and is_a_sample(case))
def test_a_call_waits_for_the_work_that_writes_its_operands(case):
    """A kernel may start before the one ahead of it ends."""
    operands = [(case.x(seed=seed), case.w(seed=seed)) for seed in (2, 3)]
    sources = [parts_of(*case.laid_out(x, w)) for x, w in operands]
    held = case.laid_out(case.x(), case.w())
    case.call(*held)

    def work():
        results = []
        for source in sources * 4:
            for part, new in zip(parts_of(*held), source, strict=True):
                torch.add(new, 0, out=part)
            results.append(case.call(*held))
        return results

    for y, (x, w) in zip(captured(case.device, work)(), operands * 4, strict=True):
        assert_product(y, x, w)


@samples
def test_two_threads_on_streams_of_their_own(case):
    case.linear(case.x(), case.w())

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if case.device == "cuda" else None):
            x, w = case.x(seed=seed), case.w(seed=seed)
            held = case.laid_out(x, w)
            for y in [case.call(*held) for _ in range(1 if case.device == "cpu" else 20)]:
                assert_product(y, x, w)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (2, 3)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_gradients_for_any_number_of_tokens(device, name, layout):
    w = make_microscaled(N, K, name, device)
    for m in (0, 1, 17):
        x, gradient = make_tensor((m, K), device).requires_grad_(), make_tensor((m, N), device)
        bias = make_tensor(N, device, torch.float32).requires_grad_()
        sm.linear(x, in_layout(w, layout), bias).backward(gradient)
        assert_product(x.grad, gradient, values_of(w).T)
        torch.testing.assert_close(bias.grad, gradient.float().sum(0))


@pytest.mark.gpu
def test_compiled_calls_make_one_graph_for_every_m():
    device = "cuda"
    names = "nvfp4", "mxfp8", "mxfp4"
    stored = [make_microscaled(N, K, name, device) for name in names]
    held = [in_layout(w, layout) for w, layout in zip(stored, LAYOUTS, strict=True)]
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def products(x):
        return [sm.linear(x, w, out_dtype=torch.float32) for w in held]

    for m in (13, 33, 70):
        x = make_tensor((m, K), device)
        for y, w in zip(products(x), stored, strict=True):
            assert_product(y, x, w)
    assert counter.frame_count == 1
