"""Where there is no gradient, the forward pass runs and a backward pass that needs one raises."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.nn import Parameter

import scalemul as sm
from expert_oracle import make_moe, make_offsets
from gradients import assert_gradients, compiled
from oracle import assert_same_bits, make_tensor, make_weight, values_of
from preparing import is_prepared
from scalemul.compat.aiter import gemm_a16w8_blockscale

M, N, K = 6, 48, 64
W, CALL = make_weight(N, K), make_moe("fp8_row", M, experts=2, hidden=K, inner=32)
OFFSETS, POINTER = make_offsets([2, 4]), r"act=.*\.detach\(\)"

USES = {
    "linear": lambda q: sm.linear(q, W),
    "out": lambda q: sm.linear(q, W, out=torch.empty(M, N)),
    "a": lambda q: sm.matmul(q, W.T),
    "b": lambda q: sm.matmul(W, q.T),
    "grouped": lambda q: sm.grouped_linear(q, CALL.w_gate_up, OFFSETS),
    "ragged k": lambda q: sm.grouped_linear(W, q, OFFSETS, ragged="k"),
    "moe": lambda q: CALL.run(x=q),
    "dequantize": sm.QTensor.dequantize,
    "views": lambda q: sm.linear(q.with_scale_layout("swizzled").T.T.narrow(0, 1, 4).to("cpu"), W),
    "layer": sm.nn.QuantLinear(K, N, bias=False),
}


def activation():
    return make_tensor((M, K)).requires_grad_()


@pytest.mark.parametrize("use", USES)
def test_a_quantized_activation_runs_forward_and_raises_backward(use):
    x, run = activation(), USES[use]
    expected = run(sm.quantize(x.detach(), "mxfp8"))
    assert not expected.requires_grad
    for y in (run(sm.quantize(x, "mxfp8")), run(sm.quantize(x * 1, "mxfp8"))):  # kept, and freed
        assert_same_bits(y.detach(), expected)
        with pytest.raises(sm.ScalemulError, match=POINTER):
            (y.add_(1).sum() + x.sum()).backward()
    q = sm.quantize(x, "mxfp8")
    with torch.no_grad():
        assert not run(q).requires_grad


def test_codes_that_were_cast_by_hand_raise_too():
    x = activation()
    q = sm.QTensor((2 * x).to(torch.float8_e4m3fn), torch.tensor(0.5), "fp8_tensor")
    with pytest.raises(sm.ScalemulError, match=POINTER):
        sm.linear(q, W).sum().backward()


def test_only_a_pass_that_wants_the_lost_gradient_raises(device):
    x, bias = make_tensor((M, K), device).requires_grad_(), make_tensor(N, device).requires_grad_()
    loss = sm.linear(sm.quantize(x, "fp8_row"), W.to(device), bias).sum() + x.sum()
    assert torch.autograd.grad(loss, bias, retain_graph=True)[0].tolist() == [M] * N
    with pytest.raises(sm.ScalemulError, match=f"^x was quantized .*{POINTER}"):
        torch.autograd.grad(loss, x)


@pytest.mark.parametrize("is_inside", [False, True], ids=["quantized before", "quantized inside"])
def test_compiled_code_raises_only_if_the_loss_used_the_result(is_inside):
    def both(x, q):
        return sm.linear(sm.quantize(2 * x, "fp8_row") if is_inside else q, W), 3 * x

    x, function = activation(), compiled(both)
    q = sm.quantize(2 * x, "fp8_row")
    function(x, q)[1].sum().backward()
    assert (x.grad == 3).all()
    with pytest.raises(sm.ScalemulError, match=POINTER):
        function(x, q)[0].sum().backward()


def test_a_compiled_quantizer_marks_its_result():
    q = compiled(lambda x: sm.quantize(2 * x, "fp8_row"))(activation())
    with pytest.raises(sm.ScalemulError, match=POINTER):
        sm.linear(q, W).sum().backward()


@pytest.mark.parametrize(
    "made",
    [lambda p: p, lambda p: p.T.contiguous().T.float(), lambda p: torch.cat(p.chunk(2)[::-1])],
    ids=["itself", "cast", "joined"],
)
def test_a_quantized_parameter_is_a_frozen_weight_on_either_side(made):
    parameter = Parameter(make_tensor((N, K)))
    w = sm.quantize(made(parameter), "fp8_block")
    assert not w.dequantize().requires_grad
    for product in (sm.linear, lambda x, w: sm.matmul(x, w.T), lambda x, w: sm.matmul(w, x.T)):
        assert not product(activation().detach(), w).requires_grad
        product(x := activation(), w).sum().backward()
        assert_gradients([x.grad], [values_of(w).sum(0).expand(M, K)], 5e-3)
    assert parameter.grad is None


def test_what_is_passed_as_the_weight_is_frozen_whatever_it_was_computed_from():
    parameter = Parameter(make_tensor((N, K)))
    w = sm.quantize(parameter * 2, "fp8_tensor", scale=parameter.abs().amax() / 200)
    assert not sm.linear(activation().detach(), w).requires_grad
    sm.linear(x := activation(), w).sum().backward()
    assert_gradients([x.grad], [values_of(w).sum(0).expand(M, K)], 5e-3)


@pytest.mark.parametrize("steps", [1, 100])
@pytest.mark.parametrize("make", [activation, lambda: Parameter(activation())])
def test_asking_for_one_gradient_raises_after_the_quantized_tensor_is_freed(make, steps):
    h = x = make()
    for _ in range(steps):
        h = h.sin()
    q = sm.quantize(h, "fp8_row")
    del h
    with pytest.raises(sm.ScalemulError, match=POINTER):
        torch.autograd.grad(sm.linear(q, W).sum() + x.sum(), x)


@pytest.mark.parametrize("is_freed", [False, True], ids=["frozen", "freed"])
def test_a_computed_weight_is_a_constant_once_its_parameter_has_no_gradient(is_freed):
    parameter = Parameter(make_tensor((N, K)))
    w = sm.quantize(parameter.sin(), "fp8_row")
    assert w.dequantize().requires_grad
    if is_freed:
        del parameter
    else:
        parameter.requires_grad_(False)
    assert not w.dequantize().requires_grad
    sm.matmul(x := activation(), w.T).sum().backward()
    assert_gradients([x.grad], [values_of(w).sum(0).expand(M, K)], 5e-3)


@pytest.mark.parametrize(
    "make",
    [
        activation,
        lambda: activation() * 2,
        lambda: Parameter(activation()),
        lambda: Parameter(activation()).exp(),  # whose graph holds the result
    ],
)
def test_the_wide_tensor_is_not_kept_and_copies_are_constants(make):
    q = sm.quantize(t := make(), "fp8_row")
    storage = weakref.ref(t.untyped_storage())
    del t
    assert storage() is None
    for each in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert not sm.linear(each, W).requires_grad


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize("way", ["wrapped", "static", "global", "held"])
def test_a_scale_that_is_learnt_raises_until_it_is_frozen(way, is_tracked):
    scale, x = Parameter(torch.tensor(0.01)), activation().detach().requires_grad_(is_tracked)
    if way == "wrapped":
        w = sm.QTensor(W.data, scale, "fp8_tensor")
    elif way == "static":
        w = sm.quantize(make_tensor((N, K)), "fp8_tensor", scale=scale)
    elif way == "global":
        w = sm.quantize(make_tensor((N, K)), "nvfp4", global_scale=scale)
    else:
        w = make_weight(N, K)
        sm.linear(x, w)
        scale = w.scale.requires_grad_()
    y = sm.linear(x, w)
    with pytest.raises(sm.ScalemulError, match=r"^w has a scale that needs a gradient"):
        y.sum().backward()
    scale.requires_grad_(False)
    frozen = sm.linear(x, w)
    assert frozen.requires_grad == is_tracked
    assert_same_bits(frozen.detach(), y.detach())


def test_a_learnt_scale_raises_once_prepared(preparing_device):
    scale = Parameter(torch.tensor(0.01, device=preparing_device))
    w = sm.quantize(make_tensor((N, K), preparing_device), "nvfp4", global_scale=scale)
    w = sm.prepare(w)
    assert is_prepared(w)
    for view in (w, w.T.T, w.narrow(0, 16, 16)):
        with pytest.raises(sm.ScalemulError, match=r"^w has a scale"):
            sm.linear(make_tensor((M, K), preparing_device), view).sum().backward()


def test_a_learnt_scale_of_a_stack_raises():
    down = CALL.w_down
    scale = Parameter(down.scale)
    with pytest.raises(sm.ScalemulError, match=r"^w_down has a scale"):
        CALL.run(w_down=sm.QTensor(down.data, scale, down.format)).sum().backward()


@pytest.mark.parametrize("has_y", [False, True])
@pytest.mark.parametrize("name", ["x", "w_scale"])
def test_aiters_products_raise_backward(name, has_y):
    given = {"x": make_tensor((M, K)), "w": Parameter(W.data), "w_scale": W.scale.clone()}
    expected = gemm_a16w8_blockscale(**given)
    assert not expected.requires_grad
    given[name].requires_grad_()
    y = gemm_a16w8_blockscale(**given, y=torch.empty_like(expected) if has_y else None)
    assert_same_bits(y.detach(), expected)
    with pytest.raises(sm.ScalemulError, match=rf"Pass {name}\.detach\(\)"):
        y.sum().backward()


@pytest.mark.parametrize("is_aiter", [False, True])
def test_what_out_held_before_gets_no_gradient(is_aiter):
    earlier, x = make_tensor((M, N)).requires_grad_(), make_tensor((M, K))
    out = earlier * 2
    if is_aiter:
        gemm_a16w8_blockscale(x, W.data, W.scale, y=out)
    else:
        sm.linear(x, W, out=out)
    (out.sum() + earlier.sum()).backward()
    assert (earlier.grad == 1).all()


@pytest.mark.parametrize(
    "run",
    [
        lambda x, out: gemm_a16w8_blockscale(x, W.data, W.scale, y=out),
        lambda x, out: sm.linear(sm.quantize(x, "fp8_row"), W, out=out),
    ],
    ids=["aiter", "linear"],
)
def test_a_buffer_that_is_used_again_keeps_only_the_last_graph(run):
    out, storages = torch.empty(M, N), []
    for _ in range(3):
        x = activation().exp()
        assert run(x, out) is out
        storages.append(weakref.ref(x.untyped_storage()))
    assert [storage() is None for storage in storages] == [True, True, False]
