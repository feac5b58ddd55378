"""Microscaled, swizzled and prepared operands under autograd, autocast, compilers and graphs."""

import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

import scalemul as sm
from oracle import MICROSCALED, assert_product, assert_same_bits, make_tensor, values_of
from preparing import laid_out, make_stored
from routes import K, N

KINDS = ["mxfp8 linear", "mxfp4 swizzled", "nvfp4 linear", "nvfp4 prepared", "e4m3_block prepared"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, rows, device="cpu", seed=0):
    """A tensor as stored, and in its layout."""
    name, layout = kind.split()
    stored = make_stored(rows, K, name, device, seed)
    return stored, laid_out(stored, layout)


@every_kind
def test_gradients_pass_a_quantized_weight(device, kind):
    stored, w = make(kind, N, device)
    x, grad = make_tensor((17, K), device).requires_grad_(), make_tensor((17, N), device, seed=2)
    y = sm.linear(x, w)
    assert_product(y, x, stored)
    assert_product(torch.autograd.grad(y, x, grad)[0], grad, stored.T)


@every_kind
def test_gradients_of_turned_operands_and_of_a_dense_weight(kind):
    stored, q = make(kind, 48)
    for turn in (lambda q: q, lambda q: q.T):
        rows, columns = turn(q).shape
        dense = make_tensor((7, columns)).requires_grad_()
        grad = make_tensor((7, rows), seed=2)
        for y in (sm.linear(dense, turn(q)), sm.linear(turn(q), dense).T):
            assert_product(y, dense, turn(stored))
            assert_product(torch.autograd.grad(y, dense, grad)[0], grad, turn(stored).T)
        fake, other = tree_map((mode := FakeTensorMode()).from_tensor, (turn(q), dense))
        with mode:
            assert sm.linear(fake, other).shape == sm.linear(other, fake).T.shape == (rows, 7)


@every_kind
def test_autocast(kind):
    (_, w), (_, xq), x = make(kind, N), make(kind, 16, seed=1), torch.randn(3, K)
    with torch.autocast("cpu", torch.float16):
        results = sm.linear(x, w), sm.linear(xq, w)
    assert_same_bits(results[0], sm.linear(x.half(), w))
    assert_same_bits(results[1], sm.linear(xq, w, out_dtype=torch.float16))


@pytest.mark.parametrize("kind", ["mxfp4 swizzled", "nvfp4 prepared"])
def test_compiles_whole_and_once(device, kind):
    torch.compiler.reset()
    (_, w), (_, xq) = make(kind, N, device), make(kind, 16, device, seed=1)

    def products(x, xq, w):
        return sm.linear(x, w), sm.matmul(xq, w.T)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(products, fullgraph=True, dynamic=True, backend=backend)
    for m, stance in ((13, "default"), (7, "fail_on_recompile")):
        x = make_tensor((m, K), device)
        with torch.compiler.set_stance(stance):
            tree_map(assert_same_bits, compiled(x, xq, w), products(x, xq, w))


@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_parts_are_wrapped_inside_compiled_code(device, layout):
    torch.compiler.reset()
    w, x = make_stored(N, K, "nvfp4", device).with_scale_layout(layout), make_tensor((5, K), device)

    def product(x, data, scale, global_scale):
        q = sm.QTensor(data, scale, "nvfp4", global_scale=global_scale, scale_layout=layout)
        return sm.linear(x, sm.prepare(q)), q

    compiled = torch.compile(product, fullgraph=True, backend="eager")
    y, q = compiled(x, w.data, w.scale, w.global_scale)
    assert_same_bits(y, sm.linear(x, w))
    assert_same_bits(q.dequantize(), w.dequantize())


def test_an_exported_layer_is_saved_and_a_layout_of_another_release_is_refused(preparing_device):
    layer = sm.nn.QuantLinear(K, N, bias=False, format="nvfp4", device=preparing_device).bfloat16()
    layer.weight, x = make_stored(N, K, "nvfp4", preparing_device), make_tensor((5, K))
    x = x.to(preparing_device)
    torch.export.save(torch.export.export(layer, (x,)), file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same_bits(module(x), layer(x))
    (call,) = (node for node in module.graph.nodes if "scalemul" in str(node.target))
    call.update_arg(12, call.args[12].replace("prepared-1", "prepared-0"))
    module.recompile()
    with pytest.raises(sm.FormatError, match="of another release"):
        module(x)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("m", [5, 17])
def test_a_captured_graph_reads_new_activations_and_a_new_global_scale(kind, m):
    (stored, w), x = make(kind, N, "cuda"), make_tensor((m, K), "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = sm.linear(x, w)
    x.normal_()
    if w.global_scale is not None:
        w.global_scale.fill_(0.37), stored.global_scale.fill_(0.37)
    graph.replay()
    assert_product(y, x, stored)


@pytest.mark.parametrize("act", MICROSCALED)
def test_act_is_quantizing_first(device, act):
    w, x = make_stored(N, K, act, device), make_tensor((2, 35, K), device)
    xq = sm.quantize(x.flatten(0, 1), act)
    y = sm.linear(x, w, act=act)
    assert_product(y.flatten(0, 1), xq, w)
    assert_same_bits(sm.linear(x, w, act=w.format), y)
    assert sm.explain("matmul", a=x, b=w.T, act=act).act == w.format
    x[1, 3, 100] = torch.inf
    spoiled = ~sm.linear(x, w, act=act).isfinite().flatten(0, 1)
    assert spoiled.any(1).nonzero().tolist() == spoiled.all(1).nonzero().tolist() == [[38]]


def test_act_is_compiled_and_differentiated_straight_through():
    torch.compiler.reset()
    x, w = make_tensor((5, K)).requires_grad_(), make_tensor((N, K), seed=3).requires_grad_()
    xq, grad = sm.quantize(x, "nvfp4"), make_tensor((5, N), seed=2)
    compiled = torch.compile(sm.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    y = compiled(x, w, act=xq.format)
    assert_product(y, xq, w)
    y.backward(grad)
    assert_product(x.grad, grad, w.T)
    assert_product(w.grad, grad.T, values_of(xq).bfloat16().T)


@pytest.mark.parametrize(
    ("act", "k", "message"),
    [
        ("mxfp4", 33, "x has 33 values along its blocks; expected an even number"),
        ("e4m3[32x1:e8m0]", 32, "expected blocks that run along K"),
    ],
)
def test_an_act_that_cannot_be_met(act, k, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.linear(torch.ones(2, k), torch.ones(4, k), act=act)
