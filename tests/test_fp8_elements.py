"""The four FP8 elements: quantizing, wrapping, storing, and moving between OCP and fnuz."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from oracle import (
    FP8_DTYPES,
    VALUES,
    assert_product,
    assert_same_bits,
    block_format,
    finite_codes,
    make_tensor,
    make_weight,
    values_of,
)
from routes import every_element
from scalemul.nn import QuantLinear

TWINS = {"e4m3": "e4m3fnuz", "e5m2": "e5m2fnuz", "e4m3fnuz": "e4m3", "e5m2fnuz": "e5m2"}


def wrap(codes, element, scale=1.0, device="cpu"):
    """One row of codes, with a block for every 16."""
    data = torch.as_tensor(codes, dtype=torch.uint8).view(1, -1).view(FP8_DTYPES[element])
    scales = torch.full((1, -(-data.shape[1] // 16)), scale)
    return sm.QTensor(data.to(device), scales.to(device), block_format(16, 16, element))


def moved(q):
    return q.to(FP8_DTYPES[TWINS[q.format.element]])


@every_element
def test_the_oracle_s_table_is_torch_s(element):
    decoded = torch.arange(256, dtype=torch.uint8).view(FP8_DTYPES[element]).double()
    torch.testing.assert_close(VALUES[element], decoded, rtol=0, atol=0, equal_nan=True)


def test_they_are_distinct_formats_whose_names_can_be_typed():
    formats = [block_format(128, 64, element) for element in FP8_DTYPES]
    assert len(set(formats)) == 4
    assert [format.dtype for format in formats] == list(FP8_DTYPES.values())
    assert [sm.format_signature(b=format.name)["b"] for format in formats] == formats


@every_element
def test_quantizing_rounds_to_the_nearest_code(element, device):
    t = make_tensor((200, 300), device, torch.float32) * torch.logspace(-9, 0, 300, device=device)
    q = sm.quantize(t, block_format(128, 128, element))
    assert_same_bits(q.data, sm.quantize(t.cpu(), q.format).data)
    scales = values_of(sm.QTensor(torch.ones_like(t).to(q.data.dtype), q.scale, q.format))
    # A fnuz element is given its twin's values.
    table = VALUES[element.removesuffix("fnuz")].to(device) / (2 if "fnuz" in element else 1)
    ideal = t.double() / scales
    nearest = (ideal[..., None] - table[table.isfinite()]).abs().amin(-1)
    assert ((values_of(q) / scales - ideal).abs() <= nearest + 1e-6 * ideal.abs()).all()
    assert values_of(q).abs().max().item() == pytest.approx(t.abs().max().item(), rel=1e-6)


@every_element
def test_tiny_negatives_are_not_nan(element):
    t = torch.tensor([[1.0, -1e-30, -0.0]])
    assert values_of(sm.quantize(t, block_format(16, 16, element)))[0, 1:].tolist() == [0, 0]


@every_element
def test_only_finite_codes_are_wrapped(element):
    for code in range(256):
        if VALUES[element][code].isfinite():
            assert wrap([code], element).dequantize(torch.float64) == VALUES[element][code]
        else:
            with pytest.raises(sm.FormatError, match=f"data holds NaN.* finite {element} codes"):
                wrap([code], element)


def test_a_name_wraps_either_e4m3_and_a_format_only_its_own():
    w = make_weight(16, 16, element="e4m3fnuz")
    assert sm.QTensor(w.data, w.scale, "fp8_block").format == w.format
    with pytest.raises(sm.FormatError, match=r"data has dtype torch\.float8_e4m3fnuz"):
        sm.QTensor(w.data, w.scale, block_format(128, 128))


@every_element
@pytest.mark.parametrize("scale", [1.3, -(2.0**-100), 0.0])
def test_every_finite_code_survives_the_move(element, scale, device):
    q = wrap(finite_codes(element), element, scale, device)
    there = moved(q)
    assert (there.format.element, there.device) == (TWINS[element], q.device)
    assert torch.equal(values_of(there), values_of(q))
    assert torch.equal(values_of(moved(there)), values_of(q))
    assert q.to(q.data.dtype) is q


@every_element
@given(rows=st.integers(0, 39), columns=st.integers(0, 69), seed=st.integers(0, 9))
def test_whatever_is_quantized_moves_exactly(element, rows, columns, seed):
    t = make_tensor((2, 40, 70), seed=seed) * torch.logspace(-12, 0, 70)
    q = sm.quantize(t, block_format(16, 32, element))
    for view in (q.narrow(1, rows, 40 - rows).narrow(2, columns, 70 - columns), q.T):
        assert torch.equal(values_of(moved(view)), values_of(view))
        assert torch.equal(values_of(moved(view)), moved(view).dequantize(torch.float64))


@pytest.mark.parametrize(
    ("element", "codes", "scale"),
    [("e4m3", [1, 0x38], 2.0**127), ("e4m3fnuz", [2, 0x40], 2.0**-149)],
)
def test_a_scale_that_cannot_be_doubled_or_halved_is_kept(element, codes, scale):
    q = wrap(codes, element, scale)
    assert torch.equal(values_of(moved(q)), values_of(q))


@pytest.mark.parametrize("element", ["e4m3fnuz", "e5m2fnuz"])
def test_a_block_that_the_twin_cannot_hold_is_refused(element):
    with pytest.raises(sm.FormatError, match=r"cannot hold every value .* in 1 of its blocks"):
        moved(wrap([0x7F] * 16 + [0x7F, 0x01], element))


@every_element
def test_what_is_not_finite_stays_so(element):
    codes = torch.arange(256)[~VALUES[element].isfinite()]
    assert moved(wrap(codes, element, torch.inf)).data.float().isnan().all()


def test_a_state_dict_that_the_twin_cannot_hold_names_the_layer_that_can():
    codes = torch.tensor([[0x7F, 0x01]], dtype=torch.uint8).view(torch.float8_e4m3fnuz)
    source, layer = QuantLinear(2, 1), QuantLinear(2, 1)
    source.weight = sm.QTensor(codes, torch.ones(1, 1), "fp8_block")
    with pytest.raises(sm.CheckpointError, match=r"weight_data: .* is 'e4m3fnuz\[128x128\]'"):
        layer.load_state_dict(source.state_dict())
    layer = QuantLinear(2, 1, format="e4m3fnuz[128x128]")
    layer.load_state_dict(source.state_dict())
    assert values_of(layer.weight).tolist() == [[240, 2.0**-10]]


def test_the_twin_can_be_named_by_keyword():
    w = make_weight(16, 16)
    assert_same_bits(w.to(dtype=torch.float8_e4m3fnuz).data, moved(w).data)
    assert w.to("meta", dtype=torch.float8_e4m3fnuz).device.type == "meta"


def test_no_move_between_e4m3_and_e5m2():
    with pytest.raises(sm.FormatError, match=r"dtype is .*; expected torch\.float8_e4m3fnuz"):
        make_weight(16, 16).to(torch.float8_e5m2)


@every_element
def test_gradients_and_compiled_calls(element, device):
    x, w = (
        make_tensor((5, 160), device).requires_grad_(),
        make_weight(48, 160, device, element=element),
    )
    y = torch.compile(sm.linear, fullgraph=True, backend="aot_eager")(x, w)
    assert_product(y, x, w)
    y.backward(grad := make_tensor((5, 48), device, seed=3))
    assert_product(x.grad, grad, w.T)


@pytest.mark.parametrize(("saved", "made"), [("e4m3", "e4m3fnuz"), ("e4m3fnuz", "e4m3")])
def test_a_state_dict_opens_on_the_other_platform(saved, made):
    source, layer = QuantLinear(160, 48, bias=False), QuantLinear(160, 48, bias=False)
    source.weight = make_weight(48, 160, element=saved)
    layer.weight = make_weight(48, 160, element=made, seed=1)  # as the name gives on that platform
    earlier_view = layer.weight
    layer.load_state_dict(source.state_dict())
    assert layer.weight.format.element == made
    for weight in (layer.weight, earlier_view):
        assert torch.equal(values_of(weight), values_of(source.weight))
    layer.load_state_dict(source.state_dict(), assign=True)
    assert layer.weight.format.element == saved
    assert torch.equal(values_of(layer.weight), values_of(source.weight))
    exact = QuantLinear(160, 48, bias=False, format=block_format(128, 128, made))
    with pytest.raises(sm.CheckpointError, match=f"has element '{saved}'; expected '{made}'"):
        exact.load_state_dict(source.state_dict())
