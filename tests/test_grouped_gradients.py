"""The backward pass of `grouped_linear`, against float64."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import scalemul as sm
from expert_oracle import DENSE, make_matrix, make_offsets, make_stack
from gradients import (
    EVERY_WEIGHT,
    assert_gradients,
    assert_only_views_of,
    compiled,
    exact_grouped,
    gradients,
    learnt,
    saved_tensors,
    twins,
)
from oracle import assert_same_bits, make_tensor
from preparing import laid_out

COUNTS, USED, M, N, K = [5, 0, 19, 1], 25, 28, 144, 256
E = len(COUNTS)


def operands(name, device="cpu", m=M):
    dtype = DENSE.get(name, torch.bfloat16)
    x, grad = make_tensor((m, K), device, dtype), make_tensor((m, N), device, dtype, seed=2)
    x[USED:], grad[USED:] = torch.nan, torch.nan
    w, bias = make_stack(E, N, K, name, device), make_tensor((E, N), device, dtype, seed=3)
    learnt(x, w, bias)
    return x, w, make_offsets(COUNTS, device), bias, grad


def exact_gradients(x, w, offsets, bias, grad, act=None):
    x, w, bias = leaves = twins(x, w, bias)
    return gradients(exact_grouped(x, w, offsets, bias, act), leaves, grad)


@pytest.mark.parametrize(("name", "layout"), EVERY_WEIGHT + [(name, None) for name in DENSE])
def test_rows_in_every_format(name, layout, device):
    x, w, offsets, bias, grad = operands(name, device)
    held = laid_out(w, layout) if layout else w
    with saved_tensors() as saved:
        y = sm.grouped_linear(x, held, offsets, bias)
    assert_only_views_of(saved, held, offsets, None if layout else x)
    found = gradients(y, (x, w, bias), grad, retain_graph=True)
    assert_gradients(
        found, exact_gradients(x, w, offsets, bias, grad), 1e-3 + 4e-3 * (x.dtype == torch.bfloat16)
    )
    assert not found[0][USED:].any()
    assert not any(of_stack[1].any() for of_stack in found[1:])
    for first, again in zip(found, gradients(y, (x, w, bias), grad), strict=True):
        assert_same_bits(again.contiguous(), first.contiguous())


@pytest.mark.parametrize(
    ("name", "act"),
    [("fp8_block", "fp8_group"), ("fp32", "int8_tensor"), ("fp32", "fp8_block"), ("bf16", "nvfp4")],
)
def test_gradients_pass_straight_through_act(name, act, device):
    x, w, offsets, bias, grad = operands(name, device)
    x.detach()[-1] = 1e4  # which must sway no scale
    found = gradients(sm.grouped_linear(x, w, offsets, bias, act=act), (x, w, bias), grad)
    assert_gradients(found, exact_gradients(x, w, offsets, bias, grad, act), 5e-3)


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4"])
def test_a_dense_stack_learns_from_quantized_rows(name, device):
    (_, w, offsets, bias, grad), x = operands("bf16", device), make_matrix(M, K, name, device)
    y = sm.grouped_linear(x, w, offsets, bias, out_dtype=torch.float32)
    assert_gradients(
        gradients(y, (w, bias), grad), exact_gradients(x, w, offsets, bias, grad), 5e-3
    )


@pytest.mark.parametrize(
    ("x_name", "w_name", "layout", "act"),
    [
        ("bf16", "bf16", None, None),
        ("fp32", "fp32", None, "int8_row"),
        ("bf16", "fp8_block", "linear", None),
        ("bf16", "mxfp4", "prepared", None),
        ("bf16", "nvfp4", "swizzled", None),
        ("mxfp8", "bf16", None, None),
    ],
)
def test_groups_that_cut_k(x_name, w_name, layout, act, device):
    x, w = make_matrix(24, K, x_name, device), make_matrix(48, K, w_name, device, seed=1)
    offsets, grad = make_offsets([70, 0, 131, 9], device), make_tensor((4, 24, 48), seed=2)
    for t in learnt(x, w):
        t.detach()[:, 210:] = torch.nan
    y = sm.grouped_linear(x, laid_out(w, layout) if layout else w, offsets, ragged="k", act=act)
    found, leaves = gradients(y, (x, w), grad), twins(x, w)
    assert_gradients(found, gradients(exact_grouped(*leaves, offsets, act=act), leaves, grad), 5e-3)
    assert not any(one[:, 210:].any() for one in found)


@pytest.mark.parametrize("m", [0, 3])
@pytest.mark.parametrize(("name", "act"), [("bf16", "fp8_tensor"), ("mxfp4", None)])
def test_no_rows_give_zero_gradients(name, act, m, device):
    x, w, offsets, bias, _ = operands(name, device, m)
    sm.grouped_linear(x, w, offsets * 0, bias, act=act).sum().backward()
    for t in learnt(x, w, bias):
        assert_same_bits(t.grad.abs(), torch.zeros_like(t))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["bf16", "int8_row", "mxfp4"])
def test_inf_or_nan_in_a_gradient_stays_visible_in_its_own_group(name, value, device):
    x, w, offsets, bias, grad = operands(name, device)
    grad[7, 3] = value
    found = gradients(sm.grouped_linear(x, w, offsets, bias), (x, w, bias), grad)
    spoilt = [(~one.isfinite()).flatten(1).any(1).nonzero().flatten().tolist() for one in found]
    assert spoilt == [[7]] + [[2]] * (len(found) - 1)


def test_out_autocast_and_checkpointing(device):
    x, w, offsets, bias, grad = operands("fp32", device)
    expected, leaves = exact_gradients(x, w, offsets, bias, grad), (x, w, bias)
    out = torch.empty_like(grad)
    sm.grouped_linear(x, w, offsets, bias, out=out)
    assert_gradients(gradients(out, leaves, grad), expected, 1e-3)
    with torch.autocast(device, torch.bfloat16):
        y = checkpoint(sm.grouped_linear, x, w, offsets, bias, use_reentrant=False)
    found = gradients(y, leaves, grad)
    assert (y.dtype, {one.dtype for one in found}) == (torch.bfloat16, {torch.float32})
    assert_gradients(found, expected, 5e-3)


def test_rows_and_offsets_of_inference_mode_may_be_overwritten_before_the_backward_pass(device):
    x, w, offsets, bias, grad = operands("bf16", device)
    expected = exact_gradients(x.detach(), w, offsets, bias, grad)
    with torch.inference_mode():
        x, offsets = x.clone(), offsets.clone()
    y = sm.grouped_linear(x, w, offsets, bias)
    with torch.inference_mode():
        x.zero_(), offsets.zero_()
    assert_gradients(gradients(y, (w, bias), grad), expected, 5e-3)


def test_second_derivatives():
    x, w, offsets, bias, grad = operands("fp32", m=USED)

    def of_a_penalty(y, leaves):
        first = gradients(y.square(), leaves, grad, create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), leaves)

    found = of_a_penalty(sm.grouped_linear(x, w, offsets, bias), (x, w, bias))
    x, w, bias = leaves = twins(x, w, bias)
    assert_gradients(found, of_a_penalty(exact_grouped(x, w, offsets, bias), leaves), 1e-4)


def test_an_override_leaves_the_backward_pass_alone():
    x, w, offsets, bias, grad = operands("mxfp4")
    y = sm.grouped_linear(x, w, offsets, bias)
    with sm.kernel_override("triton"):
        found = gradients(y, (x, bias), grad)
    assert_gradients(found, exact_gradients(x, w, offsets, bias, grad), 5e-3)


@pytest.mark.parametrize(("name", "act"), [("nvfp4", None), ("bf16", "fp8_row")])
def test_one_compiled_graph_serves_every_m(name, act, device):
    function = compiled(sm.grouped_linear, dynamic=True)
    for m, stance in ((M, "default"), (M + 9, "fail_on_recompile")):
        x, w, offsets, bias, grad = operands(name, device, m)
        with torch.compiler.set_stance(stance):
            y = function(x, w if act else laid_out(w, "prepared"), offsets, bias, act=act)
        expected = exact_gradients(x, w, offsets, bias, grad, act)
        assert_gradients(gradients(y, (x, w, bias), grad), expected, 5e-3)
