"""What `act="auto"` decides, and what selection says of `act`."""

import contextlib

import pytest
import torch

import scalemul as sm
from oracle import assert_product, assert_same_bits, make_tensor
from routes import K, N, make_quantized
from scalemul._errors import KernelLoadError

PREFILL = {"target": "sm_90", "a": "bf16", "b": "fp8_block", "m": 4096, "n": 4096, "k": 4096}


def explain(**changes):
    return sm.explain("matmul", **PREFILL | {"act": "auto"} | changes)


@pytest.mark.parametrize(
    ("target", "weight", "act"),
    [
        ("sm_90", "fp8_block", "fp8_group"),
        ("sm_90", "fp8_group", "fp8_group"),
        ("sm_90", "fp8_row", "fp8_row"),
        ("sm_90", "fp8_tensor", "fp8_row"),
        ("sm_90", "e5m2[128x128]", "fp8_group"),
        ("sm_90", "int8_block", "int8_group"),
        ("sm_90", "int8_tensor", "int8_row"),
        ("sm_80", "int8_row", "int8_row"),
        ("sm_120", "fp8_block", "fp8_group"),
        ("sm_100", "mxfp8", "mxfp8"),
        ("sm_120", "mxfp4", "mxfp8"),
        ("gfx950", "mxfp8_e5m2", "mxfp8"),
        ("gfx942", "fp8_block", "e4m3fnuz[1x128]"),
    ],
)
def test_a_prefill_gets_the_family_of_its_weight(target, weight, act):
    auto, direct = (
        explain(target=target, b=weight),
        explain(target=target, b=weight, a=act, act=None),
    )
    assert str(auto.act) == act
    assert (auto.problem, auto.kernel, auto.config) == (
        direct.problem,
        direct.kernel,
        direct.config,
    )
    assert f"\nThe activations are quantized to {act} first: " in str(auto)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"m": 1}, "M is 1, and it pays from"),
        ({"n": 64, "k": 128}, "the product is too small"),
        ({"n": 1024, "m": 100_000}, "the product is too small"),
        ({"b": "int8_group"}, "scaling by groups on both sides"),
        ({"b": "fp8_group", "a": "fp16"}, "scaling by groups on both sides"),
        ({"b": "mxfp8"}, "sm_90 does not multiply mxfp8 natively"),
        ({"b": "nvfp4", "target": "sm_100"}, "only 4-bit activations would speed up nvfp4"),
        ({"b": "mxfp4", "target": "sm_100", "m": 8}, "M is 8, and it pays from"),
        ({"b": "e4m3[32x1:e8m0]", "target": "sm_100"}, "the weight's scales change inside"),
        ({"layout": "prepared"}, "cuda_tiled8 would first copy the weight"),
        ({"b": "bf16"}, "the weight is dense"),
        ({"a": "fp8_row"}, "they are quantized already"),
        ({"target": "cpu"}, "cpu does not multiply e4m3 natively"),
        ({"target": "cpu", "b": "int8_row"}, "cpu does not multiply int8 natively"),
        ({"target": "sm_80"}, "sm_80 does not multiply e4m3 natively"),
        ({"b": "e4m3fnuz[128x128]"}, "sm_90 does not multiply e4m3fnuz natively"),
        ({"layout": "input_gradient"}, "an operand is not contiguous along K"),
        ({"b": "e4m3[32x32]"}, "the weight's scales change inside a run of 128"),
        ({"kernel": "cuda_tiled"}, "cuda_tiled would refuse a=fp8_group, b=fp8_block"),
        ({"kernel": "reference"}, "reference would widen them again"),
    ],
)
def test_where_it_leaves_the_activations_alone(changes, reason):
    auto, plain = explain(**changes), explain(**changes, act=None)
    assert auto.act is None
    assert auto.act_reason.startswith(reason)
    assert str(auto) == f"{plain}\nThe activations are left as they are: {auto.act_reason}"


def test_it_follows_an_override():
    with sm.kernel_override("cuda_tiled"):
        assert (explain().kernel, explain().act) == ("cuda_tiled", None)
    with sm.kernel_override("triton"):
        assert (explain().kernel, str(explain().act)) == ("triton", "fp8_group")


def test_it_does_not_leave_a_tuned_kernel_for_a_portable_one(scratch_registry):
    call = {"target": "gfx950", "b": "e4m3[256x256]"}
    assert explain(**call).act is not None
    signatures = [sm.format_signature(a="bf16", b=call["b"])]
    sm.register_kernel(name="mine", op="matmul", signatures=signatures)(print)
    assert explain(**call).act_reason == "they would go to triton in place of mine"


@pytest.mark.parametrize("loads", [True, False])
def test_a_call_quantizes_only_if_the_faster_kernel_loads(scratch_registry, monkeypatch, loads):
    def build(problem, config, device):
        if not loads:
            raise KernelLoadError("its library is missing")
        return lambda a, b, bias, out: sm.linear(a, b, out=out, kernel="reference")

    x, w = make_tensor((3, K)), make_quantized(N, K, "e4m3_row")
    monkeypatch.setattr("scalemul._ops.act.faster_format", lambda problem: w.format)
    signatures = [sm.format_signature(a=w.format, b=w.format)]
    sm.register_kernel(sm.KernelSpec(name="mine", op="matmul", signatures=signatures, build=build))
    with contextlib.nullcontext() if loads else pytest.warns(RuntimeWarning, match="cannot load"):
        y = sm.linear(x, w, act="auto")
    assert_product(y, sm.quantize(x, w.format) if loads else x, w)


def test_selection_plans_for_the_quantized_activations():
    x, w = make_tensor((K, 3), dtype=torch.float16).T, make_quantized(N, K, "e4m3_row")
    problem = sm.select_kernel("matmul", a=x, b=w.T, act="fp8_tensor").problem
    assert problem.signature == sm.format_signature(a="fp8_row", b="fp8_row")
    assert (problem.a.strides, problem.out_dtype) == ((K, 1), torch.float16)
    call = {"target": "sm_90", "a": "bf16", "b": "fp8_block", "kernel": "cuda_tiled"}
    assert sm.supports("matmul", **call, act="auto")
    assert "does not take a=fp8_group" in sm.supports("matmul", **call, act="fp8_group").reason


@pytest.mark.parametrize("m", [1, 1024])
def test_a_call_does_what_explain_says(device, m):
    side = 128 if device == "cpu" else 4096
    x, w = make_tensor((m, side), device), make_quantized(side, side, "e4m3_block", device)
    y, act = sm.linear(x, w, act="auto"), sm.explain("matmul", a=x, b=w.T, act="auto").act
    is_native = sm.supports("matmul", target=device, a="fp8_group", b=w.format).native
    assert (act is not None) == (is_native and m > 1)
    assert_same_bits(y, sm.linear(x, w, act=act))
    assert_product(y, x if act is None else sm.quantize(x, act), w)
