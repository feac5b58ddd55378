"""QTensor: wrapping, views, copies and dequantizing."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import scalemul as sm
from oracle import (
    E4M3,
    FINITE_CODES,
    assert_product,
    assert_same_bits,
    block_format,
    make_tensor,
    make_weight,
    values_of,
)
from routes import FLOATS, K, N, amid_nan


def test_wrapping_copies_nothing():
    data, scale = torch.zeros(N, K).to(torch.float8_e4m3fn), torch.ones(2, 5)
    w = sm.QTensor(data, torch.nn.Parameter(scale), "fp8_block")
    assert (w.data.data_ptr(), w.scale.data_ptr()) == (data.data_ptr(), scale.data_ptr())
    assert not w.scale.requires_grad
    assert (w.shape, w.device, w.nbytes) == ((N, K), data.device, N * K + 40)
    assert (w.format.name, w.global_scale) == ("fp8_block", None)
    assert repr(w) == "QTensor(fp8_block, shape=[192, 576], device=cpu)"


def test_it_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        make_weight(N, K).scale = torch.ones(1)


def test_every_finite_code_dequantizes_exactly(device):
    data = FINITE_CODES.view(2, 127).view(torch.float8_e4m3fn).to(device)
    w = sm.QTensor(data, torch.ones(1, 1, device=device), "fp8_block")
    for dtype in (*FLOATS, torch.float64):
        assert_same_bits(w.dequantize(dtype).flatten(), E4M3[FINITE_CODES.long()].to(dtype))


@pytest.mark.parametrize("shape", [(N, K), (2100, 2100)], ids=["one slice", "two slices"])
def test_dequantize_matches_the_oracle(device, shape):
    w = make_weight(*shape, device)
    assert_same_bits(w.dequantize(torch.float64), values_of(w))
    assert_same_bits(w.dequantize(), values_of(w).float())
    assert_same_bits(w.dequantize(torch.bfloat16), values_of(w).float().bfloat16())


def test_the_transpose_is_a_view_with_its_blocks_turned():
    w = make_weight(N, K, block=(32, 128)).narrow(0, 5, 100).narrow(1, 70, 300)
    assert (w.T.format, w.T.data.data_ptr()) == (block_format(128, 32), w.data.data_ptr())
    assert torch.equal(w.T.dequantize(), w.dequantize().T)
    assert torch.equal(w.T.T.dequantize(), w.dequantize())


@given(st.data())
def test_any_chain_of_views_of_a_stack(data):
    block = data.draw(st.sampled_from([(32, 64), (32, 64), (1, 128), (1, None), (None, None)]))
    matrices = [make_weight(96, 200, block=block, seed=seed) for seed in range(3)]
    parts = (torch.stack(each) for each in zip(*map(tree_leaves, matrices), strict=True))
    w, values = sm.QTensor(*parts, matrices[0].format), torch.stack([*map(values_of, matrices)])
    for _ in range(4):
        dim = data.draw(st.integers(-3, 2))
        size = values.shape[dim]
        start = data.draw(st.integers(-size, size))
        length = data.draw(st.integers(0, -start if start < 0 else size - start))
        w, values = w.narrow(dim, start, length), values.narrow(dim, start, length)
        if data.draw(st.booleans()):
            w, values = w.T, values.mT
        assert torch.equal(w.dequantize(torch.float64), values)


@pytest.mark.parametrize(
    ("format", "shape", "given", "held"),
    [
        ("int8_tensor", (3, 5), (), (1, 1)),
        ("int8_tensor", (3, 5), (1,), (1, 1)),
        ("int8_tensor", (2, 3, 5), (), (2, 1, 1)),
        ("int8_tensor", (2, 3, 5), (2,), (2, 1, 1)),
        ("int8_tensor", (0, 5), (), (1, 1)),
        ("int8_row", (3, 5), (3,), (3, 1)),
        ("int8_row", (2, 3, 5), (2, 3), (2, 3, 1)),
        ("int8_row", (3, 0), (3, 1), (3, 1)),
        ("int8[column]", (3, 5), (5,), (1, 5)),
    ],
    ids=str,
)
def test_a_scale_may_leave_out_an_axis_that_it_spans(format, shape, given, held):
    data, scale = torch.randint(-128, 128, shape, dtype=torch.int8), torch.rand(given)
    w = sm.QTensor(data, scale, format)
    assert w.scale.shape == held
    assert torch.equal(w.dequantize(), data * (scale.view(held) if given else scale))


@pytest.mark.parametrize("block", [(None, None), (1, None), (1, 128)], ids=str)
def test_any_granularity_moves_to_its_twin_and_int8_is_its_own(block):
    w = make_weight(N, K, block=block).narrow(0, 5, 100).narrow(1, 70, 300)
    assert torch.equal(values_of(w.to(torch.float8_e4m3fnuz)), values_of(w))
    w = make_weight(N, K, block=block, element="int8")
    assert w.to(torch.int8) is w
    with pytest.raises(sm.FormatError, match=r"float8_e4m3fn; expected torch\.int8"):
        w.to(torch.float8_e4m3fn)


def test_compiled_views_of_blocks_that_span_an_axis():
    def work(w):
        return w.T.narrow(0, 70, 300).narrow(1, 5, 100).dequantize()

    torch.compiler.reset()
    w = make_weight(N, K, block=(1, None))
    assert_same_bits(torch.compile(work, fullgraph=True, dynamic=True, backend="eager")(w), work(w))


def test_pickles_name_the_class_as_earlier_releases_did():
    assert b"scalemul._qtensor\nQTensor" in pickle.dumps(sm.QTensor, protocol=2)


def test_to_keeps_a_shard_as_it_is(device):
    shard = make_weight(384, 768).narrow(0, 112, N).narrow(1, 80, K)
    moved = shard.to(device)
    assert moved.device.type == moved.scale.device.type == device
    assert_same_bits(moved.dequantize(torch.float64), values_of(shard))


def saved_and_loaded(w):
    file = io.BytesIO()
    torch.save(w, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved_and_loaded, lambda w: tree_map(torch.clone, w)],
    ids=["deepcopy", "torch.save", "pytree"],
)
def test_a_copy_of_a_shard_has_its_values_and_its_own_plan(duplicate):
    x, shard = make_tensor((3, 300)), make_weight(N, K).narrow(0, 70, 100).narrow(1, 5, 300)
    sm.linear(x, shard)
    twin = duplicate(shard)
    assert twin.data.data_ptr() != shard.data.data_ptr()
    assert "_key" not in vars(twin)
    assert_product(sm.linear(x, twin), x, shard)


def test_its_pytree_leaves_are_the_codes_and_the_scales():
    w = make_weight(N, K)
    assert list(map(id, tree_leaves({"w": w}))) == [id(w.data), id(w.scale)]


def test_weights_that_a_kernel_could_tell_apart_have_different_keys():
    w = make_weight(N, K)
    variants = [
        w,
        w.to("meta"),
        make_weight(N, K, block=(128, 64)),
        sm.QTensor(amid_nan(w.data), w.scale, w.format),
        sm.QTensor(w.data, w.scale.T.contiguous().T, w.format),
        *(w.narrow(0, start, 32) for start in (0, 16)),
        *(w.narrow(1, start, 32) for start in (0, 1, 16)),
    ]
    assert len({variant._key for variant in variants}) == len(variants)
    assert w._key == make_weight(N, K, seed=1)._key


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_code_is_refused_unless_its_scale_is_not_finite(device, code):
    w = make_weight(N, K, device)
    w.data.view(torch.uint8)[-1, -1] = code
    with pytest.raises(
        sm.FormatError, match="data holds NaN in 1 of its elements; expected finite"
    ):
        sm.QTensor(w.data, w.scale, w.format)
    w.scale[-1, -1] = torch.inf
    assert sm.QTensor(w.data, w.scale, w.format).dequantize()[-1, -1].isnan()
