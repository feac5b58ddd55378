"""The MX and NVFP4 codecs against ml_dtypes, and the quantizers against torchao."""

import importlib

import pytest
import torch

import scalemul as sm
from oracle import MICROSCALED, assert_same_bits, make_tensor
from quantizing import around, grid_of, nvfp4_ties, ties_in_blocks
from scalemul._formats.microscaling import pack_nibbles, unpack_nibbles

ML_NAMES = {
    "e2m1": "float4_e2m1fn",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
}
AO_DTYPES = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp4": torch.float4_e2m1fn_x2,
}
AO_RULES = {"round_up": "RCEIL", "floor": "FLOOR", "even": "EVEN"}
BYTES = torch.arange(256, dtype=torch.uint8)


def ml_type(element):
    return getattr(pytest.importorskip("ml_dtypes"), ML_NAMES[element])


def ml_values(codes, element):
    return torch.from_numpy(codes.numpy().view(ml_type(element)).astype("float32"))


def ml_codes(values, element):
    return torch.from_numpy(values.numpy().astype(ml_type(element)).view("uint8"))


def ao(module):
    pytest.importorskip("torchao")
    return importlib.import_module(f"torchao.prototype.mx_formats.{module}")


def ao_mx(t, name, rule):
    mx = ao("mx_tensor")
    return mx.to_mx(t, AO_DTYPES[name], 32, mx.ScaleCalculationMode[AO_RULES[rule]])


def bytes_of(t):
    return t.view(torch.uint8)


def codes_of(q):
    return unpack_nibbles(q.data) if q.format.element == "e2m1" else bytes_of(q.data)


def uneven(dtype, spread):
    exponents = (2 * torch.arange(130)[:, None] + 3 * (torch.arange(288) // 32)) % spread
    return (make_tensor((130, 288), dtype=torch.float32) * 2.0 ** (exponents - spread // 2)).to(
        dtype
    )


@pytest.mark.parametrize("name", AO_DTYPES)
def test_every_code_under_every_e8m0_scale(name):
    element = MICROSCALED[name][0]
    codes = BYTES[:16] if element == "e2m1" else BYTES[ml_values(BYTES, element).isfinite()]
    data = pack_nibbles(codes) if element == "e2m1" else codes.view(AO_DTYPES[name])
    q = sm.QTensor(data.expand(256, -1), BYTES[:, None].expand(-1, -(-len(codes) // 32)), name)
    expected = ml_values(BYTES, "e8m0").double()[:, None] * ml_values(codes, element)
    assert_same_bits(q.dequantize(torch.float64)[:255], expected[:255])
    assert expected[255].isnan().all()
    assert q.dequantize()[255].isnan().all()


def test_every_code_under_every_e4m3_scale():
    data, scale = pack_nibbles(BYTES[:16]).expand(128, -1), BYTES[:128, None]
    q = sm.QTensor(data, scale.view(torch.float8_e4m3fn), "nvfp4", global_scale=1)
    expected = ml_values(scale, "e4m3") * ml_values(BYTES[:16], "e2m1")
    torch.testing.assert_close(q.dequantize(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", AO_DTYPES)
def test_every_value_and_every_boundary_rounds_as_in_ml_dtypes(name):
    element = MICROSCALED[name][0]
    grid = grid_of(element).float()
    exact = torch.stack([grid, -grid, grid[-1].expand_as(grid), 0 * grid], 1)
    for t in (ties_in_blocks(element, 32, torch.ones(1)), exact):
        assert_same_bits(codes_of(sm.quantize(t, name)), ml_codes(t, element))


def test_every_scale_that_a_quantizer_can_make_is_coded_as_in_ml_dtypes():
    powers = (2.0 ** torch.arange(-127, 126).double()).float()[:, None]
    q = sm.quantize((4 * powers).expand(-1, 2), "mxfp4")
    assert_same_bits(bytes_of(q.scale), ml_codes(powers, "e8m0"))
    grid = grid_of("e4m3")[1:].float()
    peaks = around(6 * torch.cat([grid, (grid[:-1] + grid[1:]) / 2])).view(-1, 1)
    q = sm.quantize(peaks.expand(-1, 2), "nvfp4", global_scale=1)
    assert_same_bits(bytes_of(q.scale), ml_codes(peaks / 6, "e4m3"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rule", AO_RULES)
@pytest.mark.parametrize("name", AO_DTYPES)
def test_mx_has_torchaos_bits(name, rule, dtype):
    t = uneven(dtype, 201)
    t[5] = 0
    q, (scale, data) = sm.quantize(t, name, scale_rule=rule), ao_mx(t, name, rule)
    assert_same_bits(bytes_of(q.scale), bytes_of(scale))
    assert_same_bits(bytes_of(q.data), bytes_of(data))


def test_where_torchaos_mx_differs():
    """Its log2 rounds, it does not divide by 2^-127, and it gives an Inf a finite scale."""
    just_over = torch.tensor(6 * 2.0**40).nextafter(torch.tensor(torch.inf)).item()
    t = torch.tensor([just_over, 2.0**-125, torch.inf])[:, None].repeat(1, 32)
    q, (scale, data) = sm.quantize(t, "mxfp4"), ao_mx(t, "mxfp4", "round_up")
    assert bytes_of(q.scale).flatten().tolist() == [168, 0, 255]
    assert bytes_of(scale).flatten().tolist() == [167, 0, 254]
    assert torch.equal(q.dequantize()[1], t[1])
    assert not bytes_of(data)[1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_nvfp4_is_torchaos_but_for_ties(dtype):
    """It multiplies by a rounded reciprocal, so a value on a tie can go to either side."""
    nv, t = ao("nvfp4_tensor"), uneven(dtype, 9)
    q, whole = sm.quantize(t, "nvfp4"), nv.per_tensor_amax_to_scale(t.abs().max())
    scale, data = nv.nvfp4_quantize(t, 16, whole)
    assert_same_bits(q.global_scale, whole)
    assert_same_bits(q.scale, scale)
    sizes = t.double().abs() / (scale.double() * whole).repeat_interleave(16, 1)
    ties = (grid_of("e2m1")[:-1] + grid_of("e2m1")[1:]) / 2
    is_clear = ((sizes[..., None] / ties - 1).abs() > 2.0**-22).all(-1)
    assert is_clear.float().mean() > 0.99
    assert_same_bits(codes_of(q)[is_clear], unpack_nibbles(data)[is_clear])


def test_torchaos_nvfp4_has_no_subnormal_scales():
    t = nvfp4_ties(1.0)[:, :16].contiguous()
    q, (scale, _) = sm.quantize(t, "nvfp4", global_scale=1), ao("nvfp4_tensor").nvfp4_quantize(t)
    assert bytes_of(q.scale).flatten().tolist() == list(range(1, 127))
    assert_same_bits(bytes_of(q.scale).clamp_min(8), bytes_of(scale))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_the_swizzle_is_torchaos(name):
    t = uneven(torch.bfloat16, 9)
    expected = ao("utils").to_blocked(bytes_of(sm.quantize(t, name).scale))
    found = sm.quantize(t, name, scale_layout="swizzled").scale
    assert_same_bits(bytes_of(found).flatten(), expected.flatten())
