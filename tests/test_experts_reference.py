"""The masks that the reference kernels use on a GPU, run on the CPU; and what they never copy."""

import pytest
import torch

import scalemul as sm
from expert_oracle import (
    assert_grouped,
    assert_grouped_k,
    assert_moe,
    make_matrix,
    make_moe,
    make_offsets,
    make_stack,
)
from oracle import assert_same_bits, make_tensor
from preparing import laid_out
from scalemul._kernels.experts import reference
from scalemul._ops import grouped_eager
from scalemul._qtensor.repacked import PreparedQTensor

K = 416
ACTS = [None, "fp8_group", "mxfp4"]
UNSOUND = torch.tensor([-3, 140, 7, 150], dtype=torch.int32)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(reference, "_host_can_read", lambda t: False)
    monkeypatch.setattr(reference, "TILE", 96)
    monkeypatch.setattr(grouped_eager, "check_offset_values", lambda *_: None)


def stored(x, act):
    return x if act is None else sm.quantize(x, act)


@pytest.mark.parametrize("act", ACTS)
def test_masked_rows_leak_no_nan(as_on_a_gpu, act):
    x, w, bias = make_tensor((170, K)), make_stack(4, 100, K, "e4m3_block"), make_tensor((4, 100))
    x[150:], w.scale[2], bias[0] = torch.nan, torch.nan, torch.nan
    x = stored(x, act)
    assert_grouped(sm.grouped_linear(x, w, UNSOUND, bias), x, w, UNSOUND, bias)


@pytest.mark.parametrize("act", ACTS)
def test_masked_columns_leak_no_nan(as_on_a_gpu, act):
    x, w = make_tensor((100, K)), make_matrix(20, K, "e4m3_group")
    x[:, 256:], w.scale[:, 2:] = torch.nan, torch.nan
    x = stored(x, act)
    assert_grouped_k(sm.grouped_linear(x, w, UNSOUND, ragged="k"), x, w, UNSOUND)


@pytest.mark.parametrize(("name", "act"), [("nvfp4", None), ("int8_row", "int8_tensor")])
def test_the_masked_layer(as_on_a_gpu, name, act):
    sizes = {"experts": 3, "hidden": 64, "inner": 112}
    call = make_moe(name, 60, biased=True, local_experts=range(1, 4), act=act, **sizes)
    call.weights[call.ids == 0] = torch.nan
    assert_moe(call.run(), call)


@pytest.mark.parametrize("act", ["fp8_tensor", "fp8_block", "nvfp4", "fp8_row"])
@pytest.mark.parametrize("ragged", ["rows", "k"])
@pytest.mark.parametrize("junk", [torch.nan, 1e30])
def test_what_lies_past_the_last_offset_sways_no_scale(ragged, act, junk):
    x, offsets = make_tensor((40, 64)), make_offsets([10, 13])
    w = make_tensor((2, 8, 64) if ragged == "rows" else (8, 64), seed=2)
    unused = x[23:] if ragged == "rows" else x[:, 23:]
    unused.zero_()
    expected = sm.grouped_linear(sm.quantize(x, act), w, offsets, ragged=ragged)
    unused.fill_(junk)
    y = sm.grouped_linear(x, w, offsets, ragged=ragged, act=act)
    torch.testing.assert_close(y, expected, rtol=0, atol=0)


def test_a_prepared_stack_is_restored_an_expert_at_a_time(monkeypatch):
    call = make_moe("mxfp4", experts=3, hidden=64, inner=32, routing="one")
    expected, restored, restore = call.run(), [], PreparedQTensor._standard
    stacks = {name: laid_out(getattr(call, name), "prepared") for name in ("w_gate_up", "w_down")}
    monkeypatch.setattr(
        PreparedQTensor, "_standard", lambda q: restored.append(q.shape) or restore(q)
    )
    assert_same_bits(call.run(**stacks), expected)
    assert restored == [(64, 64), (64, 32)]
    assert sm.prepare(call.w_down) is call.w_down  # since that is no gain
