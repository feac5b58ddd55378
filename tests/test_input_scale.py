"""QuantLinear under a static scale for its activations."""

import io

import pytest
import torch

import scalemul as sm
from static_oracle import statically_rounded
from tiny_models import relative_error

# Each scale clips some of N(0, 1), so a dynamic one would give other results.
CASES = [("fp8_tensor", "fp8_tensor", 1 / 400), ("int8_row", "int8_tensor", 1 / 90)]
CASES += [("fp8_block", "e5m2[tensor]", 2e-5), ("nvfp4", "nvfp4", 1 / 2500)]


def static_layer(format="fp8_row", act="fp8_tensor", scale=1 / 400, device="cpu", dtype=None):
    dense = torch.nn.Linear(160, 48, device=device, dtype=dtype)
    layer = sm.nn.QuantLinear.from_linear(dense, format, act=act)
    layer.input_scale = scale
    return layer


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("tokens", [(1,), (2, 50)])
@pytest.mark.parametrize(("format", "act", "scale"), CASES)
def test_activations_are_rounded_under_the_scale(format, act, scale, tokens, dtype, bound, device):
    layer, x = static_layer(format, act, scale, device, dtype), torch.randn(*tokens, 160).to(dtype)
    weight = layer.weight.dequantize(torch.float64).cpu()
    expected = statically_rounded(x, act, scale) @ weight.T + layer.bias.detach().cpu()
    with torch.no_grad():
        y = layer(x.to(device))
        assert y.dtype == dtype
        assert relative_error(y, expected) < bound
        layer.input_scale = None
        assert relative_error(layer(x.to(device)), expected) > 0.05


@pytest.mark.parametrize(("format", "act", "scale"), CASES)
def test_a_nan_spoils_only_its_own_row(format, act, scale, device):
    layer, x = static_layer(format, act, scale, device), torch.randn(3, 160, device=device)
    clean = layer(x)
    x[1, 7] = torch.nan
    assert layer(x)[1].isnan().all()
    assert torch.equal(layer(x)[::2], clean[::2])
    assert layer(x[:0]).shape == (0, 48)


def test_gradients_pass_straight_through():
    layer, x, grad = static_layer(), torch.randn(3, 160, requires_grad=True), torch.randn(3, 48)
    (y := layer(x)).backward(grad)
    assert torch.equal(y, layer(x.detach()))
    assert relative_error(x.grad, grad.double() @ layer.weight.dequantize(torch.float64)) < 1e-6
    assert torch.allclose(layer.bias.grad, grad.sum(0))


def test_it_survives_casts_pickles_state_dicts_and_compiling(device):
    layer, x = static_layer(device=device), torch.randn(3, 160, device=device)
    fresh = sm.nn.QuantLinear(160, 48, format="fp8_row", device=device)
    fresh.load_state_dict(layer.state_dict())
    with torch.device("meta"):
        assigned = sm.nn.QuantLinear(160, 48, format="fp8_row")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    torch.save(layer, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for same in (fresh, assigned, pickled, compiled):
        assert torch.equal(same(x), layer(x))
    assert layer.type(torch.bfloat16).input_scale == torch.tensor(1 / 400)
    assert "act=fp8_tensor (static)" in repr(layer)


def test_another_act_drops_it():
    layer = static_layer()
    layer.act = "fp8_tensor"
    assert layer.input_scale is not None
    layer.act = "int8_tensor"
    assert layer.input_scale is None


@pytest.mark.parametrize(
    ("act", "scale", "message"),
    [
        (None, 1.0, "act is None; expected nvfp4 or"),
        ("fp8_row", 1.0, "act is 'fp8_row'"),
        ("fp8_tensor", 0.0, "input_scale holds 0.0"),
        ("fp8_tensor", torch.nan, "input_scale holds nan"),
        ("fp8_tensor", torch.ones(2), r"input_scale has shape \[2\]"),
        ("fp8_tensor", "1", "input_scale is a str"),
    ],
)
def test_a_bad_scale_is_refused(act, scale, message):
    with pytest.raises(sm.FormatError, match=message):
        static_layer(act=act, scale=scale)


def test_a_state_dict_with_half_of_it_is_refused():
    state = static_layer().state_dict()
    del state["input_format"]
    with pytest.raises(sm.CheckpointError, match="input_format is missing"):
        static_layer().load_state_dict(state, strict=False)
