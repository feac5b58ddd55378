"""`act=` quantizes the activations on the way into a product."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

import scalemul as sm
from oracle import assert_product, assert_same_bits, block_format, make_tensor, values_of
from replay import captured, start_cublas
from routes import KERNELS_8, K, N, amid_nan, every_kernel_8, make_quantized, over

# Each format of the activations, with a weight that suits it.
WEIGHTS = {
    "fp8_group": "e4m3_block",
    "fp8_row": "e4m3_row",
    "fp8_tensor": "e4m3_tensor",
    "fp8_block": "e4m3_block",
    "int8_group": "int8_block",
    "int8_row": "int8_row",
    "int8_tensor": "int8_tensor",
    "int8_block": "int8_block",
    "e5m2[1x128]": "e4m3_block",
}
every_act = pytest.mark.parametrize("act", WEIGHTS)
some_acts = pytest.mark.parametrize("act", ["fp8_group", "fp8_tensor", "int8_row"])
every_gpu_kernel = over([route for route in KERNELS_8 if route.device == "cuda"])


def uneven(shape, device="cpu", dtype=torch.bfloat16, seed=1):
    """Neighbouring rows and groups differ in size, so that a wrong scale shows."""
    x = make_tensor(shape, "cpu", torch.float32, seed)
    rows = torch.arange(x.shape[:-1].numel()).view(*x.shape[:-1], 1)
    return (x * 2.0 ** ((rows + torch.arange(shape[-1]) // 128 * 2) % 5)).to(device, dtype)


def operands(route, act):
    return uneven((route.m, K), route.device), make_quantized(N, K, WEIGHTS[act], route.device)


@every_kernel_8
@every_act
def test_it_is_the_product_of_the_quantized_activations(route, act):
    (x, w), bias = operands(route, act), make_tensor(N, route.device, seed=2)
    y, q = route.linear(x, w, bias, act=act), sm.quantize(x, act)
    assert_product(y, q, w, bias)
    if q.format.scale.block[0] == 1:  # any other reaches the kernel with a scale for each row
        assert_same_bits(y, route.linear(q, w, bias))


@every_kernel_8
@every_act
def test_a_row_that_is_not_finite_leaves_the_others_alone(route, act):
    x, w = operands(route, act)
    for row, column, poison in ((0, 0, torch.nan), (5, 300, -torch.inf), (-1, -1, torch.inf)):
        poisoned = x.clone()
        poisoned[row] = 0
        clean = route.linear(poisoned, w, act=act)
        assert not clean[row].any()
        poisoned[row, column] = poison
        y = route.linear(poisoned, w, act=act)
        assert not y[row].isfinite().any()
        y[row] = clean[row]
        assert_same_bits(y, clean)


@every_kernel_8
@some_acts
def test_zero_activations_give_exact_zeros(route, act):
    x, w = operands(route, act)
    assert not route.linear(torch.zeros_like(x), w, act=act).any()


@every_kernel_8
@pytest.mark.parametrize(
    "view",
    [
        lambda t: amid_nan(t, 3),
        lambda t: amid_nan(t, step=2),
        lambda t: amid_nan(t.T).T,
        lambda t: t[:1].expand(t.shape),
    ],
    ids=["odd offset", "column step", "transpose", "expanded row"],
)
def test_any_view_of_x_reaches_every_kernel(route, view):
    x, w = operands(route, "fp8_group")
    x = view(x)
    expected = route.linear(x.contiguous(), w, act="fp8_group")
    assert_same_bits(route.linear(x, w, act="fp8_group"), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(K,), (2, 3, K), (2, 0, K), (3, 0), (3, 2)], ids=str)
def test_the_result_has_the_leading_dimensions_and_the_dtype_of_x(device, shape, dtype):
    x, w = uneven(shape, device, dtype), make_quantized(N, shape[-1], "e4m3_block", device)
    y = sm.linear(x, w, act="fp8_group")
    assert (y.shape, y.dtype) == ((*shape[:-1], N), dtype)
    rows = sm.quantize(x.unsqueeze(0).flatten(0, -2), "fp8_group")
    assert_product(y.unsqueeze(0).flatten(0, -2), rows, w)


def test_one_shape_with_several_acts_and_with_none(device):
    x, w = uneven((70, K), device), make_quantized(N, K, "e4m3_block", device)
    for act in (None, "fp8_group", block_format(1, 128, "e5m2"), None):
        assert_product(sm.linear(x, w, act=act), x if act is None else sm.quantize(x, act), w)


@every_kernel_8
def test_out_may_be_x(route):
    x, w = uneven((route.m, K), route.device), make_quantized(K, K, "e4m3_block", route.device)
    q = sm.quantize(x, "fp8_group")
    assert route.linear(x, w, act="fp8_group", out=x) is x
    assert_product(x, q, w)


@pytest.mark.parametrize("leading", [(1,), (17,), (2, 0)], ids=str)
def test_gradients_pass_straight_through(device, leading):
    x, w = (
        uneven((*leading, K), device).requires_grad_(),
        make_quantized(N, K, "e4m3_block", device),
    )
    bias, grad = make_tensor(N, device).requires_grad_(), make_tensor((*leading, N), device, seed=2)
    y = sm.linear(x, w, bias, act="fp8_group")
    assert_same_bits(y.detach(), sm.linear(x.detach(), w, bias.detach(), act="fp8_group"))
    y.backward(grad)
    assert_product(x.grad, grad, values_of(w).T)
    tokens = grad.flatten(0, -2)
    assert_product(bias.grad, tokens.new_ones(len(tokens)), tokens.T)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_dense_weight_gets_the_gradient_of_what_it_multiplied(is_compiled):
    torch.compiler.reset()
    linear = torch.compile(sm.linear, fullgraph=True, backend="aot_eager", disable=not is_compiled)
    x, w = (uneven(shape, dtype=torch.float32).requires_grad_() for shape in ((17, K), (N, K)))
    y, q = linear(x, w, act="fp8_group"), sm.quantize(x, "fp8_group")
    assert_product(y.detach(), q, w)
    y.backward(grad := make_tensor((17, N), dtype=torch.float32, seed=2))
    assert_product(x.grad, grad, w.T)
    assert_product(w.grad, grad.T, values_of(q).T)


def test_autocast_casts_before_it_quantizes(device):
    x, w = uneven((70, K), device, torch.float32), make_quantized(N, K, "e4m3_block", device)
    with torch.autocast(device, torch.bfloat16):
        y = sm.linear(x, w, act="fp8_group")
    assert_same_bits(y, sm.linear(x.bfloat16(), w, act="fp8_group"))


def test_fake_and_meta_tensors_give_a_shape():
    for context in (FakeTensorMode(), torch.device("meta")):
        with context:
            w = sm.quantize(torch.empty(N, K), "int8_row")
            y = sm.linear(torch.empty(2, 3, K), w, act="int8_row")
        assert (y.shape, y.dtype) == ((2, 3, N), torch.float32)


@pytest.mark.parametrize("act", ["auto", block_format(1, 128, "e5m2")], ids=str)
def test_compiled_calls_make_one_graph_for_every_m(device, act):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    side = 256 if device == "cpu" else 4096  # on a GPU, large enough for "auto" to change its mind
    w = make_quantized(side + 128, side, "e4m3_block", device)
    compiled = torch.compile(sm.linear, fullgraph=True, dynamic=True, backend=counter)
    for m in (17, 70, 1000):
        x = uneven((m, side), device)
        assert_same_bits(compiled(x, w, act=act), sm.linear(x, w, act=act))
    assert counter.frame_count == 1


@every_kernel_8
@some_acts
def test_a_graph_of_dependent_calls_replays_on_new_data(route, act):
    start_cublas(route.device)
    w = make_quantized(K, K, WEIGHTS[act], route.device)
    route.linear(uneven((route.m, K), route.device), w, act=act)  # or skips, outside the capture
    x = uneven((route.m + 2, K), route.device)

    def chain():
        steps = [x]
        for _ in range(3):
            steps.append(route.linear(steps[-1], w, act=act))
        return steps

    replay = captured(route.device, chain)
    for seed in (2, 3):
        x.copy_(uneven(x.shape, route.device, seed=seed) * 8**seed)
        steps = replay()
        for before, after in pairwise(steps):
            assert_product(after, sm.quantize(before, act), w)


@every_gpu_kernel
@some_acts
def test_a_call_keeps_to_the_current_stream_and_does_not_synchronize(route, act):
    x, w = operands(route, act)
    expected, late = route.linear(x, w, act=act), torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read NaN meanwhile
        torch.cuda.set_sync_debug_mode("error")
        try:
            y = route.linear(late.copy_(x), w, act=act)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_same_bits(y, expected)


@every_kernel_8
@some_acts
def test_threads_that_share_a_plan(route, act):
    w = operands(route, act)[1]
    xs = [uneven((route.m, K), route.device, seed=seed) * 4**seed for seed in range(4)]
    expected = [route.linear(x, w, act=act) for x in xs]
    start = threading.Barrier(len(xs))

    def work(index):
        stream = torch.cuda.Stream() if route.device == "cuda" and index % 2 else None
        start.wait(timeout=60)
        with torch.cuda.stream(stream) if stream is not None else contextlib.nullcontext():
            return [route.linear(xs[index], w, act=act) for _ in range(10)]

    synchronize = torch.get_device_module(route.device).synchronize
    synchronize()
    with ThreadPoolExecutor(len(xs)) as pool:
        results = list(pool.map(work, range(len(xs))))
    synchronize()
    for ys, y in zip(results, expected, strict=True):
        assert_same_bits(torch.stack(ys), y.expand(10, *y.shape))


@pytest.mark.parametrize("act", ["bf16", "fp9", "Auto", True, ["fp8_row"]], ids=str)
@pytest.mark.parametrize("m", [0, 3])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_what_is_no_act_is_refused(act, m, requires_grad):
    x = make_tensor((m, K)).requires_grad_(requires_grad)
    with pytest.raises(sm.FormatError, match=r"^act is .*; expected None, 'auto' or a format with"):
        sm.linear(x, make_quantized(N, K, "e4m3_block"), act=act)


def test_quantized_activations_take_no_act_but_auto():
    x, w = make_quantized(3, K, "e4m3_group", seed=1), make_quantized(N, K, "e4m3_block")
    assert_same_bits(sm.linear(x, w, act="auto"), sm.linear(x, w))
    for bias in (None, make_tensor(N).requires_grad_()):
        with pytest.raises(sm.FormatError, match="act is 'fp8_row' and x is quantized already"):
            sm.linear(x, w, bias, act="fp8_row")
    with pytest.raises(sm.FormatError, match="act is 'fp8_row' and a is quantized already"):
        sm.supports("matmul", a="fp8_group", b="fp8_block", act="fp8_row")
