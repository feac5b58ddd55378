"""Formats, signatures, the arithmetic of blocks, and the microscaled codecs."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from oracle import FP8_DTYPES, GRANULARITIES, MICROSCALED, assert_same_bits, block_format
from scalemul._formats import microscaling
from scalemul._formats.blocks import block_count, block_indices, block_spans
from scalemul._formats.swizzle import swizzle, unswizzle
from scalemul._formats.tensor_format import as_format, transposed


def test_a_name_and_the_format_built_by_hand_are_the_same():
    by_hand = sm.TensorFormat("e4m3", sm.ScaleFormat([128, 128]))
    by_name = sm.format_signature(b="fp8_block")["b"]
    assert {by_hand, by_name, pickle.loads(pickle.dumps(by_name))} == {by_hand}
    assert (by_hand.name, by_hand.dtype) == ("fp8_block", torch.float8_e4m3fn)


def test_a_format_with_no_name_describes_itself():
    assert str(block_format(32, 64)) == "e4m3[32x64]"
    assert block_format(32, 64) != block_format(64, 32)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(("family", "element"), [("fp8", "e4m3"), ("int8", "int8")])
def test_a_name_is_a_family_and_a_granularity(family, element, granularity):
    name, by_hand = f"{family}_{granularity}", block_format(*GRANULARITIES[granularity], element)
    assert (sm.format_signature(b=name)["b"], by_hand.name) == (by_hand, name)


@pytest.mark.parametrize(
    ("name", "block"), [("row", (1, None)), ("column", (None, 1)), ("tensor", (None, None))]
)
def test_a_block_that_spans_an_axis_is_spelled_as_a_word(name, block):
    format = sm.format_signature(b=f"e5m2[{name}]")["b"]
    assert (format.scale.block, str(format)) == (block, f"e5m2[{name}]")


def test_dense_formats_have_no_scale():
    formats = [sm.TensorFormat(name) for name in ("bf16", "fp16", "fp32")]
    assert [(format.name, format.dtype, format.scale) for format in formats] == [
        ("bf16", torch.bfloat16, None),
        ("fp16", torch.float16, None),
        ("fp32", torch.float32, None),
    ]


def test_a_signature_goes_by_role_and_not_by_order():
    signature = sm.format_signature(b=block_format(128, 128), a="bf16")
    assert {signature, sm.format_signature(a="bf16", b="fp8_block")} == {signature}
    assert signature != sm.format_signature(a="fp8_block", b="bf16")
    assert signature["a"] == sm.TensorFormat("bf16")
    assert str(signature) == "a=bf16, b=fp8_block"


@given(size=st.integers(1, 600), side=st.sampled_from([16, 128]), offset=st.integers(0, 127))
def test_spans_counts_and_indices_agree(size, side, offset):
    offset %= side
    spans = list(block_spans(size, side, offset))
    expected = [(element + offset) // side for element in range(size)]
    assert [i for i, span in enumerate(spans) for _ in range(span.start, span.stop)] == expected
    assert block_indices(slice(0, size), side, offset, "cpu").tolist() == expected
    assert block_count(size, side, offset) == len(spans)


@pytest.mark.parametrize("name", MICROSCALED)
def test_a_microscaled_name_is_an_element_a_line_and_a_scale_type(name):
    element, side = MICROSCALED[name]
    scale = "e4m3" if name == "nvfp4" else "e8m0"
    along, across = (
        sm.TensorFormat(element, sm.ScaleFormat(block, scale)) for block in ((1, side), (side, 1))
    )
    assert as_format(name) == as_format(f"{element}[1x{side}:{scale}]") == along
    assert (along.name, across.name) == (name, f"{element}[{side}x1:{scale}]")
    assert as_format(across.name) == transposed(along) == pickle.loads(pickle.dumps(across))
    assert along.dtype == FP8_DTYPES.get(element, torch.uint8)
    assert along.scale.dtype == (torch.float8_e4m3fn if name == "nvfp4" else torch.float8_e8m0fnu)


def test_mxfp8_is_not_the_same_blocks_under_fp32_scales():
    assert as_format("mxfp8") != block_format(1, 32)
    assert (block_format(1, 32).name, block_format(1, 32).scale.element) == ("e4m3[1x32]", "fp32")


@pytest.mark.parametrize(
    ("element", "block", "scale", "message"),
    [
        ("e4m3", (1, 16), "e8m0", r"block is \(1, 16\); expected \(1, 32\) or \(32, 1\) for e8m0"),
        ("e2m1", (16, 16), "e4m3", r"expected \(1, 16\) or \(16, 1\) for e4m3"),
        ("e4m3", (1, 32), "e5m2", "element is 'e5m2'; expected one of fp32, e8m0, e4m3"),
        ("e2m1", (1, 32), "fp32", "expected e8m0 or e4m3 scales for e2m1"),
        ("e4m3", (1, 16), "e4m3", "expected fp32 or e8m0 scales for e4m3"),
        ("int8", (1, 32), "e8m0", "expected fp32 scales for int8"),
        ("e4m3fnuz", (1, 32), "e8m0", "expected fp32 scales for e4m3fnuz"),
    ],
)
def test_a_format_that_no_standard_has_is_refused(element, block, scale, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.TensorFormat(element, sm.ScaleFormat(block, scale))


def test_an_unknown_name_lists_the_microscaled_ones():
    with pytest.raises(sm.FormatError, match=r"'mxfp6'; .* mxfp8, mxfp8_e5m2, mxfp4, nvfp4"):
        sm.format_signature(b="mxfp6")


def as_ml_dtypes(codes, name):
    values = codes.numpy().view(getattr(pytest.importorskip("ml_dtypes"), name))
    return torch.from_numpy(values.astype("float32"))


def test_every_e2m1_code_decodes_as_in_ml_dtypes():
    codes = torch.arange(16, dtype=torch.uint8)
    assert_same_bits(microscaling.decode_e2m1(codes), as_ml_dtypes(codes, "float4_e2m1fn"))


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float8_e4m3fn"])
def test_every_scale_byte_decodes_as_in_ml_dtypes(name):
    codes = torch.arange(256, dtype=torch.uint8)
    found = microscaling.scale_values(codes.view(getattr(torch, name)))
    torch.testing.assert_close(found, as_ml_dtypes(codes, name), rtol=0, atol=0, equal_nan=True)


def test_e2m1_rounds_as_in_ml_dtypes_on_every_bf16_and_beside_each_tie():
    e2m1 = pytest.importorskip("ml_dtypes").float4_e2m1fn
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    every = every[every.isfinite()]
    values = torch.cat([every, every.nextafter(2 * every), every.nextafter(every / 2)])
    expected = values.clamp(-6, 6).numpy().astype(e2m1).view("uint8")
    assert_same_bits(microscaling.encode_e2m1(values), torch.from_numpy(expected))


@pytest.mark.parametrize("dim", [-1, -2])
def test_the_even_code_is_the_low_nibble(dim):
    codes = torch.tensor([[1, 2, 15, 0]], dtype=torch.uint8).movedim(1, dim)
    packed = microscaling.pack_nibbles(codes, dim)
    assert packed.flatten().tolist() == [0x21, 0x0F]
    assert_same_bits(microscaling.unpack_nibbles(packed, dim), codes)


@given(rows=st.integers(1, 300), columns=st.integers(1, 11))
def test_the_swizzle_follows_its_formula_and_has_an_inverse(rows, columns):
    scale = torch.randint(1, 256, (rows, columns), dtype=torch.uint8)
    r, c, across = torch.arange(rows)[:, None], torch.arange(columns), -(-columns // 4)
    offsets = 512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    expected = torch.zeros(512 * across * -(-rows // 128), dtype=torch.uint8)
    expected[offsets] = scale
    assert_same_bits(swizzle(scale).flatten(), expected)
    assert_same_bits(unswizzle(swizzle(scale), rows, columns), scale)
