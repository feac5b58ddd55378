"""Products under PyTorch's modes, tracers and kinds of tensor."""

import gc
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor, make_weight, values_of
from routes import HALVES, K, N, every_kernel


@pytest.fixture
def by_address(scratch_registry):
    """Makes the CPU kernel one that, like a GPU's, sees nothing of a tensor but its memory."""

    def raw(t):
        assert t.data_ptr()
        memory = t.untyped_storage(), t.storage_offset(), t.shape, t.stride()
        return torch.empty(0, dtype=t.dtype).set_(*memory)

    def launch(a, b, bias, out):
        raw(out).copy_(raw(a).double() @ values_of(b).T + (0 if bias is None else raw(bias)))

    signatures = [sm.format_signature(a=name, b="fp8_block") for name in ("bf16", "fp32")]
    spec = sm.KernelSpec(name="raw", op="matmul", signatures=signatures, build=lambda *_: launch)
    sm.register_kernel(spec)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast_casts_as_it_does_for_torch_linear(device, dtype):
    x, w = make_tensor((70, K), device, torch.float32), make_weight(N, K, device)
    dense, bias = values_of(w).float(), make_tensor(N, device, torch.float32)
    with torch.autocast(device, dtype):
        quantized, already_cast = sm.linear(x, w), sm.linear(x.to(dtype), w)
        plain, expected = sm.linear(x, dense, bias), torch.nn.functional.linear(x, dense, bias)
    assert_same_bits(quantized, sm.linear(x.to(dtype), w))
    assert_same_bits(already_cast, quantized)
    assert plain.dtype == expected.dtype
    assert_same_bits(plain, sm.linear(x.to(dtype), dense.to(dtype), bias.to(dtype)))


def test_out_turns_autocast_off(device):
    x, w = make_tensor((70, K), device, torch.float32), make_weight(N, K, device)
    with torch.autocast(device, torch.bfloat16):
        out = sm.linear(x, w, out=x.new_empty(70, N))
    assert_product(out, x, w)


@every_kernel
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_without_autograd(route, mode):
    x, w = route.operands()
    x, bias = torch.nn.Parameter(x), torch.nn.Parameter(make_tensor(N, route.device))
    with mode():
        results = route.linear(x, w, bias), route.linear(x, w, bias, out=x.new_empty(route.m, N))
    for y in results:
        assert not y.requires_grad
        assert_product(y, x, w, bias)


def test_operands_made_in_inference_mode_work_outside_it(device):
    with torch.inference_mode():
        x, w = make_tensor((70, K), device), make_weight(N, K, device)
    assert_product(sm.linear(x, w), x, w)


def test_the_default_dtype_and_device_do_not_matter():
    x, dense = make_tensor((3, K)), make_tensor((N, K))
    expected = sm.linear(x, sm.quantize(dense, "fp8_block"))
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            w = sm.quantize(dense, "fp8_block")
            y = sm.linear(x, sm.QTensor(w.data, w.scale, w.format))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(y, expected)


@pytest.mark.parametrize("negated", ["x", "scale", "bias", "out"])
def test_a_negated_view_has_its_sign(by_address, negated):
    w = make_weight(N, K)
    x, bias = torch.randn(3, K), torch.randn(N)
    parts = {"x": x, "scale": w.scale, "bias": bias, "out": torch.zeros(3, N)}
    parts[negated] = torch.complex(parts[negated], -parts[negated]).conj().imag
    assert parts[negated].is_neg()
    weight = sm.QTensor(w.data, parts["scale"], w.format)
    assert not weight.scale.is_neg()
    assert_product(sm.linear(parts["x"], weight, parts["bias"], out=parts["out"]), x, w, bias)


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x, w = make_tensor((3, K)), make_weight(N, K)
    y = sm.linear(x.as_subclass(Tagged), w)
    assert type(y) is Tagged
    assert_product(y.as_subclass(torch.Tensor), x, w)


def test_a_subclass_with_no_memory_of_its_own(by_address):
    first, second = make_tensor((3, K)), make_tensor((3, K), seed=2)
    w = make_weight(N, K)
    sm.linear(first, w)  # its plan must not serve the subclass
    y = sm.linear(TwoTensor(first, second), w)
    assert_product(y.a, first, w)
    assert_product(y.b, second, w)


def test_fake_tensors_launch_nothing(by_address):
    with FakeTensorMode():
        w = sm.quantize(torch.empty(N, K), "fp8_block")
        y = sm.linear(torch.empty(2, 3, K), sm.QTensor(w.data, w.scale, w.format))
    assert (y.shape, y.dtype) == ((2, 3, N), torch.float32)


def test_meta_tensors_give_a_shape():
    w = sm.quantize(torch.empty(N, K, device="meta"), "fp8_block")
    x = torch.empty(2, 3, K, dtype=torch.float16, device="meta")
    y = sm.linear(x, sm.QTensor(w.data, w.scale, w.format))
    assert (y.shape, y.dtype, y.device) == ((2, 3, N), x.dtype, x.device)


def test_a_tracer_records_the_product(by_address):
    (traced_on, x), w = make_tensor((2, 3, K)), make_weight(N, K)
    assert_product(make_fx(lambda x: sm.linear(x, w))(traced_on)(x), x, w)


def test_export_with_any_number_of_tokens():
    w = make_weight(N, K)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return sm.linear(x, w)

    shapes = [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(Layer(), (make_tensor((3, K)),), dynamic_shapes=shapes)
    x = make_tensor((17, K))
    assert_product(program.module()(x), x, w)


def under_autocast(x, w):
    with torch.autocast("cpu", torch.float16):
        return sm.linear(x, w)


CALLS = {
    "matmul": lambda x, w: sm.matmul(x, w.T),
    "out": lambda x, w: sm.linear(x, w, out=x.new_empty(len(x), N, dtype=torch.float32)),
    "narrow": lambda x, w: sm.linear(x, w.narrow(0, 70, 100), kernel="reference"),
    "wrap": lambda x, w: sm.linear(x, sm.QTensor(w.data, w.scale, "fp8_block")),
    "quantize": lambda x, w: sm.linear(x, sm.quantize(w.dequantize(), "fp8_block")),
    "dense": lambda x, w: sm.linear(x, w.dequantize(x.dtype)),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("call", CALLS)
def test_compiled_calls_make_one_graph_for_every_m(call):
    torch.compiler.reset()
    counter, w = CompileCounterWithBackend("aot_eager"), make_weight(N, K)
    compiled = torch.compile(CALLS[call], fullgraph=True, dynamic=True, backend=counter)
    for m in (3, 17, 70):
        x = make_tensor((m, K))
        assert_same_bits(compiled(x, w), CALLS[call](x, w))
    assert counter.frame_count == 1


def test_compiled_gradients():
    torch.compiler.reset()
    x, w = make_tensor((17, K)).requires_grad_(), make_weight(N, K)
    grad = make_tensor((17, N), seed=2)
    torch.compile(sm.linear, fullgraph=True, dynamic=True, backend="aot_eager")(x, w).backward(grad)
    assert_product(x.grad, grad, values_of(w).T)


@every_kernel
def test_a_call_keeps_no_tensor_alive(route):
    x, w = route.operands(n=N + 32)
    bias, out = make_tensor(N + 32, route.device), x.new_empty(route.m, N + 32)
    route.linear(x, w, bias, out=out)
    references = [weakref.ref(t) for t in (x, w.data, w.scale, bias, out)]
    del x, w, bias, out
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.usefixtures("by_address")
def test_a_jit_trace_records_the_product():
    w, other = make_weight(N, K), make_tensor((4, K), seed=2)
    traced = torch.jit.trace(lambda x: sm.linear(x, w), make_tensor((4, K)))
    assert_product(traced(other), other, w)


@pytest.mark.usefixtures("by_address")
def test_a_forward_mode_tangent_is_refused_not_dropped():
    x, w = make_tensor((4, K)), make_weight(N, K)
    with forward_ad.dual_level():
        assert_product(sm.linear(x, w), x, w)
        with pytest.raises(sm.FormatError, match="x has a forward-mode tangent"):
            sm.linear(forward_ad.make_dual(x, x), w)


def test_a_layer_still_runs_after_a_pass_with_fake_tensors():
    layer, x = sm.nn.QuantLinear.from_linear(torch.nn.Linear(K, N, bias=False)), make_tensor((4, K))
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer(torch.empty(4, K))
    assert_product(layer(x), x, layer.weight)
