"""Gradients reach the activations, the bias and a dense weight."""

import pytest
import torch

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor, make_weight, values_of
from preshuffling import preshuffled
from routes import K, N, every_kernel


def assert_bias_gradient(bias, grad):
    tokens = grad.reshape(-1, bias.numel())
    assert_product(bias.grad, tokens.new_ones(len(tokens)), tokens.T)


@every_kernel
@pytest.mark.parametrize("leading", [(1,), (17,), (2, 3), ()], ids=str)
def test_gradients_of_x_and_bias(route, leading):
    x = make_tensor((*leading, K), route.device).requires_grad_()
    w, bias = make_weight(N, K, route.device), make_tensor(N, route.device).requires_grad_()
    grad = make_tensor((*leading, N), route.device, seed=2)
    y = route.linear_or_skip(x, w, bias)
    assert_same_bits(y.detach(), route.linear(x.detach(), w, bias.detach()))
    y.backward(grad)
    assert_product(x.grad, grad, values_of(w).T)
    assert_bias_gradient(bias, grad)


def test_gradient_through_a_shard_of_oblong_blocks(device):
    w = make_weight(300, 400, device, block=(32, 128)).narrow(0, 40, 200).narrow(1, 70, 300)
    x = make_tensor((17, 300), device, torch.float16).requires_grad_()
    sm.linear(x, w, out_dtype=torch.float32).sum().backward()  # its gradient has strides of 0
    assert x.grad.dtype == torch.float16
    assert_product(x.grad, x.new_ones(17, 200), values_of(w).T)


def test_gradient_of_the_bias_alone(device):
    x, w = make_tensor((70, K), device), make_weight(N, K, device)
    bias = torch.nn.Parameter(make_tensor(N, device, torch.float32))
    grad = make_tensor((70, N), device, seed=2)
    sm.linear(x, w, bias).backward(grad)
    assert bias.grad.dtype == torch.float32
    assert_bias_gradient(bias, grad)


@pytest.mark.parametrize("leading", [(0,), (2, 0)], ids=str)
def test_no_tokens_give_zero_gradients(device, leading):
    x = make_tensor((*leading, K), device).requires_grad_()
    bias = make_tensor(N, device).requires_grad_()
    sm.linear(x, make_weight(N, K, device), bias).sum().backward()
    assert x.grad.shape == x.shape
    assert_same_bits(bias.grad, bias.new_zeros(N))


def test_gradients_of_a_dense_product(device):
    shapes = (2, 9, 40), (24, 40), 24
    x, w, bias = (make_tensor(s, device, torch.float32).requires_grad_() for s in shapes)
    grad = make_tensor((2, 9, 24), device, torch.float32, seed=2)
    sm.matmul(x, w.T, bias=bias).backward(grad)
    assert_product(x.grad, grad, w.T)
    assert_product(w.grad, grad.flatten(0, 1).T, x.flatten(0, 1).T)
    assert_bias_gradient(bias, grad)


def test_gradients_flow_through_out():
    x, w = make_tensor((3, K)).requires_grad_(), make_weight(N, K)
    out, grad = torch.empty(3, N, dtype=torch.bfloat16), make_tensor((3, N), seed=2)
    assert sm.linear(x, w, out=out) is out
    out.backward(grad)
    assert_product(x.grad, grad, values_of(w).T)


def test_second_derivatives():
    x, w = make_tensor((3, K), dtype=torch.float32).requires_grad_(), make_weight(N, K)
    grad = make_tensor((3, N), dtype=torch.float32, seed=2).requires_grad_()
    (x_grad,) = torch.autograd.grad(sm.linear(x, w), x, grad, create_graph=True)
    x_grad.backward(x.detach())
    assert_product(grad.grad, x, w)


@every_kernel
def test_autograd_learns_that_out_was_overwritten(route):
    x, w = route.operands()
    out, factor = x.new_ones(route.m, N), x.new_ones(()).requires_grad_()
    loss = (out * factor).sum()
    route.linear(x, w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_dense", [False, True])
def test_the_op_keeps_the_rules_of_torch_library(is_dense):
    x, bias = make_tensor((2, 3, 48)).requires_grad_(), make_tensor(40).requires_grad_()
    w = make_weight(40, 48)
    parts = (w.data, w.scale, [128, 128, 0, 0])
    if is_dense:
        parts = (make_tensor((40, 48)).requires_grad_(), None, [])
    # The schema check compares inputs with allclose, which has no FP8 kernel.
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    arguments = (x, *parts, bias, torch.float32, None)
    results = torch.library.opcheck(torch.ops.scalemul._linear, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_a_preshuffled_weight_passes_through_the_op():
    w, x = make_weight(N, K), make_tensor((3, K)).requires_grad_()
    y, grad = sm.linear(x, preshuffled(w)), make_tensor((3, N), seed=2)
    assert_product(y.detach(), x, w)
    y.backward(grad)
    assert_product(x.grad, grad, values_of(w).T)
