"""Gradients pass a frozen weight of any format, in `linear`, `matmul` and `QuantLinear`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import scalemul as sm
from expert_oracle import make_matrix
from gradients import (
    EVERY_WEIGHT,
    assert_gradients,
    assert_only_views_of,
    compiled,
    gradients,
    learnt,
    saved_tensors,
    twins,
)
from oracle import make_tensor
from preparing import is_prepared, laid_out

M, N, K = 17, 144, 256


def layer_of(w, act=None, input_scale=None):
    layer = sm.nn.QuantLinear(K, N, format=w.format, act=act, device=w.device, dtype=torch.bfloat16)
    layer.weight, layer.input_scale = w, input_scale
    return layer


def assert_frozen(product, x, w, bias, held=None, exact=lambda x, w, bias: x @ w.T + bias):
    """`product()` keeps nothing but the weight that it holds."""
    learnt(x, bias)
    with saved_tensors() as saved:
        y = product()
    assert_only_views_of(saved, held or w)
    grad, leaves = make_tensor(y.shape, y.device, seed=2), twins(x, w, bias)
    found = gradients(y, (x, bias), grad, retain_graph=True)
    assert_gradients(found, gradients(exact(*leaves), leaves, grad), 5e-3)
    for value in (torch.inf, torch.nan):
        grad.view(-1)[3] = value
        for one in gradients(y, (x, bias), grad, retain_graph=True):
            assert 0 < (~one.isfinite()).sum() <= K


@pytest.mark.parametrize(("name", "layout"), EVERY_WEIGHT)
def test_the_weight_on_either_side(name, layout, device):
    held = laid_out(w := make_matrix(N, K, name, device), layout)
    x, bias = make_tensor((2, M, K), device), make_tensor(N, device)
    assert_frozen(lambda: sm.linear(x, held, bias), x, w, bias, held)
    x, bias = make_tensor((M, N), device), make_tensor(K, device)
    assert_frozen(lambda: sm.matmul(x, held, bias=bias), x, w.T, bias, held)
    x, bias = make_tensor((K, M), device), make_tensor(M, device)
    assert_frozen(
        lambda: sm.matmul(held, x, bias=bias), x, w, bias, held, lambda x, w, b: w @ x + b
    )


@pytest.mark.parametrize(
    ("name", "act", "scale"),
    [
        ("mxfp4", None, None),
        ("fp8_block", "fp8_group", None),
        ("fp8_tensor", "fp8_tensor", 0.01),
        ("int8_row", "int8_tensor", 0.01),  # which saturates
        ("nvfp4", "nvfp4", 0.002),
    ],
)
def test_a_layer_passes_them_straight_through_its_input_scale(name, act, scale, device):
    layer = layer_of(w := make_matrix(N, K, name, device), act, scale)
    x = make_tensor((2, M, K), device)
    assert_frozen(lambda: layer(x).add_(1), x, w, layer.bias, layer.weight)


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4", "nvfp4"])
def test_a_prepared_layer(name, preparing_device):
    layer = layer_of(w := make_matrix(N, K, name, preparing_device))
    assert is_prepared(layer.weight)
    x = make_tensor((M, K), preparing_device)
    assert_frozen(lambda: layer(x), x, w, layer.bias, layer.weight)


@pytest.mark.parametrize(("act", "scale"), [(None, None), ("nvfp4", 0.002)])
def test_a_layer_under_autocast_checkpointing_and_compile(act, scale, device):
    layer = layer_of(w := make_matrix(N, K, "nvfp4", device), act, scale)
    function = compiled(lambda x: checkpoint(layer, x, use_reentrant=False), dynamic=True)
    for m, stance in ((M, "default"), (M + 6, "fail_on_recompile")):
        (x,), grad = learnt(make_tensor((m, K), device, torch.float32)), make_tensor((m, N), seed=2)
        with torch.autocast(device, torch.bfloat16), torch.compiler.set_stance(stance):
            y = function(x)
        expected = grad.double() @ twins(w)[0], grad.double().sum(0)
        assert_gradients(gradients(y, (x, layer.bias), grad), expected, 5e-3)


def test_a_weight_that_was_made_in_inference_mode(device):
    with torch.inference_mode():
        w = make_matrix(N, K, "nvfp4", device)
    x, bias = make_tensor((M, K), device), make_tensor(N, device)
    learnt(x, bias)
    grad, leaves = make_tensor((M, N), device, seed=2), twins(x, w)
    found = gradients(sm.linear(x, w, bias), (x, bias), grad)
    assert_gradients(found, (grad.cpu().double() @ leaves[1], grad.cpu().double().sum(0)), 5e-3)


@pytest.mark.parametrize("is_strict", [False, True])
def test_an_exported_layer_passes_them_through_its_input_scale(is_strict):
    layer = layer_of(w := make_matrix(N, K, "fp8_tensor"), "fp8_tensor", 0.01)
    (x,), grad = learnt(make_tensor((M, K))), make_tensor((M, N), seed=2)
    y = torch.export.export(layer, (x,), strict=is_strict).module()(x)
    assert_gradients(gradients(y, [x], grad), [grad.double() @ twins(w)[0]], 5e-3)
