"""restore.cu gives back every bit of a prepared weight, and PyTorch does where it cannot load."""

import warnings

import pytest
import torch

import scalemul as sm
from expert_oracle import make_moe
from host_cuda import run_passes_on_the_host
from oracle import assert_product, assert_same_bits, make_microscaled, make_tensor
from routes import make_quantized
from scalemul._errors import KernelLoadError
from scalemul._kernels import reference
from scalemul._kernels.cuda import product, restore
from scalemul._kernels.experts import layer
from scalemul._ops.matmul_problem import problem_of
from scalemul._ops.moe_problem import MoeOperands, moe_problem_of
from scalemul._qtensor.repacked import PreparedQTensor, prepared
from scalemul._selection.plan import consider, plan_for
from scalemul._targets import as_target


def make(n, k, name, device="cpu"):
    return (make_microscaled if "fp" in name else make_quantized)(n, k, name, device)


def restorer_of(q, role="b", target="sm_90"):
    dense = torch.empty(3, q.shape[1], device=q.device)
    a, b = (dense, q) if role == "b" else (q, dense)
    target = as_target(q.device if q.device.type == "cuda" else target)
    plan = consider(reference.SPEC, problem_of(a, b, None, None, torch.float32, target))
    assert plan.restored == (role,)
    return restore.restorer(plan, role, q.device)


def assert_same_tensor(actual, expected):
    assert (type(actual), actual.format) == (sm.QTensor, expected.format)
    assert actual.data.stride() == expected.data.stride()
    for parts in zip(actual._parts, expected._parts, strict=True):
        assert_same_bits(*parts)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "e5m2_group", "int8_row"])
def test_every_bit_comes_back(name, device, monkeypatch):
    if device == "cpu":
        run_passes_on_the_host(monkeypatch)
    for n, k in [(16, 32), (48, 2080), (32, 4096), *[(1040, 14336)] * (device == "cuda")]:
        w = make(n, k, name, device)
        q = prepared(w)
        assert_same_tensor(restorer_of(q)(q), w)
        assert_same_tensor(restorer_of(q.T)(q.T), w.T)
    assert_same_tensor(restorer_of(q, "a")(q), w)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8_block"])
def test_every_bit_of_some_of_a_layers_experts_comes_back(name, device, monkeypatch):
    if device == "cpu":
        run_passes_on_the_host(monkeypatch)
    call = make_moe(name, 3, device, experts=4, hidden=96, inner=32)
    stacks = {"b": call.w_gate_up, "down": call.w_down}
    held = {role: prepared(w).narrow(0, 1, 2) for role, w in stacks.items()}
    operands = MoeOperands(call.x, *held.values(), call.weights, call.ids, None, None)
    target = as_target("sm_90" if device == "cpu" else device)
    problem = moe_problem_of(operands, None, torch.bfloat16, target)
    for each, roles in ((problem, stacks), (layer.first_product(problem), ["b"])):
        for role in roles:
            restored = restore.restorer(plan_for(each, "triton"), role, call.x.device)(held[role])
            assert_same_bits(restored.dequantize(), stacks[role].dequantize()[1:3])


def test_swizzled_scales_are_left_to_pytorch(monkeypatch):
    run_passes_on_the_host(monkeypatch)
    w = make(16, 64, "mxfp8")
    q = w.with_scale_layout("swizzled")
    assert restorer_of(q) is None
    assert restorer_of(make(5, 64, "mxfp8").with_scale_layout("swizzled")) is None


@pytest.mark.parametrize("target", ["cpu", "gfx950", "sm_130", sm.Target("sm_120", cuda="12.6")])
def test_targets_that_it_is_not_built_for(target):
    assert restorer_of(prepared(make(16, 32, "mxfp4")), target=target) is None


def test_a_failure_to_load_warns_once(monkeypatch):
    def missing():
        raise KernelLoadError("cuda-bindings is missing")

    monkeypatch.setattr(product, "load_driver", missing)
    restore._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [restorer_of(prepared(make(16, k, "mxfp4"))) for k in (32, 64)] == [None, None]
    (warning,) = caught
    assert "PyTorch unpacks prepared weights: cuda-bindings is missing" in str(warning.message)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4", "e4m3_block"])
def test_a_kernel_that_cannot_read_the_layout_is_served(name, monkeypatch):
    w = make(192, 576, name, "cuda")
    x, dy = (make_tensor((5, k), "cuda", torch.float32) for k in (576, 192))
    q = prepared(w)
    monkeypatch.setattr(PreparedQTensor, "_standard", lambda q: pytest.fail("PyTorch unpacked it"))
    assert_product(sm.linear(x, q, kernel="reference"), x, w)
    assert_product(sm.matmul(dy, q, kernel="reference"), dy, w.T)
