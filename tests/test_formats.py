"""Formats, signatures and the arithmetic of blocks."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from oracle import GRANULARITIES, block_format
from scalemul._formats.blocks import block_count, block_indices, block_spans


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
