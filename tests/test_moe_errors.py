"""Bad input to the expert ops raises an error that names the operand and what was expected."""

import pytest
import torch

import scalemul as sm
from expert_oracle import make_moe, make_offsets, make_stack
from test_errors import FLOATS, cases, raises

CALL = make_moe("fp8_block", 6, experts=3, hidden=48, inner=32, biased=True)
X, W, BIAS, IDS = CALL.x, CALL.w_gate_up, CALL.gate_up_bias, CALL.ids
OFFSETS, QUANTIZED = make_offsets([2, 0, 3]), sm.quantize(X, "fp8_row")
MATRIX = sm.quantize(torch.ones(64, 48), "fp8_block")


def ends(*values):
    return {"offsets": torch.tensor(values, dtype=torch.int32)}


def with_id(value, dtype=torch.int32):
    ids = IDS.to(dtype, copy=True)
    ids[-1, -1] = value
    return {"ids": ids}


BOTH = {
    "x is a list; expected a QTensor or a torch.Tensor": {"x": [1.0]},
    f"x has dtype torch.float64; {FLOATS}": {"x": X.double()},
    "out has shape [6, 5]; expected [6,": {"out": X[:, :5]},
    "act is 'bf16'": {"act": "bf16"},
    "act is ... x": {"x": QUANTIZED, "act": "fp8_row"},
    f"the result (out_dtype) has dtype torch.int32; {FLOATS}": {"out_dtype": torch.int32},
    "kernel is 0; expected a kernel's name or None": {"kernel": 0},
}
GROUPED = {
    "x has shape [6, 47]; expected [M, 48], since w has K = 48": {"x": X[:, 1:]},
    "x has shape [2, 3, 48]; expected [M, 48]": {"x": X.view(2, 3, 48)},
    "w has shape [64, 48]; expected [E, N, K]": {"w": MATRIX},
    "w is on meta; expected cpu, where x is": {"w": W.to("meta")},
    "w has dtype torch.float32; expected torch.bfloat16": {"w": W.dequantize()},
    "offsets is a list; expected a torch.Tensor": {"offsets": [2, 2, 5]},
    "offsets has dtype torch.int64; expected torch.int32": {"offsets": OFFSETS.long()},
    "offsets has shape [4]; expected [3]": ends(0, 2, 2, 5),
    "offsets has shape [1, 3]; expected [3]": {"offsets": OFFSETS[None]},
    "offsets is on meta; expected cpu, where x is": {"offsets": OFFSETS.to("meta")},
    "offsets[1] is 1; expected 2 to 6": ends(2, 1, 5),
    "offsets[0] is -1; expected 0 to 6": ends(-1, 2, 5),
    "offsets[2] is 7; expected 2 to 6": ends(2, 2, 7),
    "offsets[0] is 2; expected 0 to 0": {"x": X[:0]},
    "bias has shape [64]; expected [3, 64]": {"bias": BIAS[0]},
    f"bias has dtype torch.int32; {FLOATS}": {"bias": BIAS.int()},
    "out has strides [0, 1] ... do not overlap": {"out": BIAS[:1].clone().expand(6, 64)},
    "ragged is 'n'; expected 'rows' or 'k'": {"ragged": "n"},
    "w has shape [3, 64, 48]; expected [N, K] with ragged='k'": {"ragged": "k"},
    "bias is given; expected None with ragged='k'": {"ragged": "k", "w": MATRIX},
    "offsets[1] is 49; expected 2 to 48": {"ragged": "k", "w": MATRIX, "bias": None} | ends(2, 49),
}
MOE = {
    "x has shape [6, 47]; expected [..., 48], since w_gate_up has H = 48": {"x": X[:, 1:]},
    "w_gate_up has shape [64, 48]; expected [E, 2 * I, H]": {"w_gate_up": MATRIX},
    "w_gate_up has shape [3, 63, 48]; expected [E, 2 * I, H]": {"w_gate_up": W.narrow(1, 0, 63)},
    "w_down has shape [3, 32, 48]; expected [3, 48, 32]": {"w_down": CALL.w_down.T},
    "w_down has shape [2, 48, 32]; expected [3, 48, 32]": {"w_down": CALL.w_down.narrow(0, 0, 2)},
    "w_down is mxfp4; expected fp8_block": {"w_down": make_stack(3, 48, 32, "mxfp4")},
    "w_down is on meta; expected cpu, where x is": {"w_down": CALL.w_down.to("meta")},
    "weights has shape [6, 1]; expected [6, 2]": {"weights": CALL.weights[:, :1]},
    f"weights has dtype torch.int32; {FLOATS}": {"weights": IDS},
    "ids has dtype torch.float32; expected torch.int32 or torch.int64": {"ids": CALL.weights},
    "ids has shape [5, 2]; expected [6, top_k]": {"ids": IDS[1:]},
    "ids is on meta; expected cpu, where x is": {"ids": IDS.to("meta")},
    "ids holds 3; expected ids in range(3)": with_id(3),
    "ids holds -1; expected ids in range(3)": with_id(-1),
    "ids holds 4294967296; expected ids in range(3)": with_id(2**32, torch.int64),
    "gate_up_bias has shape [3, 32]; expected [3, 64]": {"gate_up_bias": BIAS[:, :32]},
    "down_bias has shape [3, 64]; expected [3, 48]": {"down_bias": BIAS},
    "activation is 'relu'; expected one of swiglu, geglu": {"activation": "relu"},
    "alpha is 1.702; expected None for swiglu": {"alpha": 1.702},
    "limit is 7; expected None for geglu": {"activation": "geglu", "limit": 7},
    "limit is -1; expected a positive number": {"activation": "clamped_swiglu", "limit": -1},
    "limit is 1000": {"activation": "clamped_swiglu", "limit": 10**400},
    "alpha is nan; expected a positive": {"activation": "clamped_swiglu", "alpha": torch.nan},
    "local_experts is range(2, 6); expected 3 ids": {"local_experts": range(2, 6)},
    "local_experts is (-1, 2); expected 3 ids": {"local_experts": (-1, 2)},
    "local_experts is range(0, 6, 2); expected range(": {"local_experts": range(0, 6, 2)},
    "local_experts is [0, 1, 2]; expected range(": {"local_experts": [0, 1, 2]},
}
either_path = pytest.mark.parametrize("needs_grad", [False, True], ids=["eager", "op"])


@cases(BOTH | GROUPED)
@either_path
def test_grouped_linear(message, call, needs_grad):
    good = {"x": X.clone().requires_grad_(needs_grad), "w": W, "offsets": OFFSETS, "bias": BIAS}
    sm.grouped_linear(**good)  # a plan for the good call must not let the bad one through
    with raises(message):
        sm.grouped_linear(**good | call)


@cases(BOTH | MOE)
@either_path
def test_moe(message, call, needs_grad):
    good = CALL.but(x=X.clone().requires_grad_(needs_grad))
    good.run()
    with raises(message):
        good.run(**call)


@pytest.mark.parametrize("kernel", ["no_such_kernel", "triton", "torch_mm"])
def test_a_kernel_that_cannot_run_is_not_replaced(kernel):
    with pytest.raises(sm.NoKernelFoundError, match=kernel):
        CALL.run(kernel=kernel)
    with pytest.raises(sm.NoKernelFoundError, match=kernel):
        sm.grouped_linear(X, W, OFFSETS, kernel=kernel)


@pytest.mark.gpu
def test_routing_that_was_left_on_the_cpu():
    call = make_moe("fp8_block", 6, "cuda", experts=3, hidden=48, inner=32)
    with raises("ids is on cpu; expected cuda:0, where x is"):
        call.run(ids=IDS)
    with raises("offsets is on cpu; expected cuda:0, where x is"):
        sm.grouped_linear(call.x, call.w_gate_up, OFFSETS)
