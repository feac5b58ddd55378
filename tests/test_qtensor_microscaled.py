"""QTensor with one-byte scales and 4-bit data, in each of its layouts."""

import copy
import io
import pickle
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import scalemul as sm
from oracle import MICROSCALED, assert_product, assert_same_bits, make_tensor, values_of
from preparing import assert_same_parts, is_prepared, laid_out, make_stored

every_format = pytest.mark.parametrize("name", MICROSCALED)
MX, NV = make_stored(6, 70, "mxfp4"), make_stored(6, 70, "nvfp4")
E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn


def rewrapped(q, **changes):
    parts = {"data": q.data, "scale": q.scale, "format": q.format, "global_scale": q.global_scale}
    return sm.QTensor(**parts | changes)


def stacked(matrices):
    data, scale = (
        torch.stack([getattr(q, part).view(torch.uint8) for q in matrices])
        for part in ("data", "scale")
    )
    q = matrices[0]
    each = q.global_scale and torch.stack([matrix.global_scale for matrix in matrices])
    parts = {"data": data.view(q.data.dtype), "scale": scale.view(q.scale.dtype)}
    return rewrapped(q, **parts, global_scale=each)


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, E8M0, torch.uint8])
def test_every_type_of_scale_gives_the_same_tensor(name, dtype):
    w = make_stored(6, 70, name)
    exponents = torch.randint(120, 134, w.scale.shape, dtype=torch.uint8)
    scale = 2.0 ** (exponents.float() - 127)
    if name == "nvfp4" and dtype == torch.uint8:
        with pytest.raises(sm.FormatError, match=r"pass scale\.view"):
            rewrapped(w, scale=exponents)
        return
    q = rewrapped(w, scale=exponents if dtype == torch.uint8 else scale.to(dtype))
    assert_same_parts(q, rewrapped(w, scale=scale.to(w.scale.dtype)))


def test_torchs_own_4_bit_type_is_wrapped_without_a_copy():
    q = rewrapped(MX, data=MX.data.view(torch.float4_e2m1fn_x2))
    assert_same_parts(q, MX)
    assert (q.data.data_ptr(), q.shape, q.nbytes) == (MX.data.data_ptr(), (6, 70), 6 * (35 + 3))


@pytest.mark.parametrize(
    ("q", "changes", "message"),
    [
        (NV, {"global_scale": None}, "global_scale is None; expected the number or tensor"),
        (NV, {"global_scale": float("nan")}, "global_scale is nan"),
        (NV, {"global_scale": 1e-60}, "global_scale is 1e-60"),
        (NV, {"global_scale": "1"}, "global_scale is a str"),
        (NV, {"global_scale": torch.ones(6)}, "global_scale has shape [6]; expected []"),
        (NV, {"global_scale": torch.ones(()).double()}, "global_scale has dtype torch.float64"),
        (NV, {"global_scale": torch.ones((), device="meta")}, "global_scale is on meta"),
        (NV, {"scale": -NV.scale.float()}, "scale has a minus sign in 30 of"),
        (NV, {"scale": torch.full((6, 5), 1000.0)}, "expected values that e4m3 holds"),
        (MX, {"global_scale": 1.0}, "global_scale is given; expected None for mxfp4"),
        (MX, {"scale": torch.full((6, 3), 1.25)}, "expected powers of two"),
        (MX, {"scale": torch.zeros(6, 3)}, "expected powers of two"),
        (MX, {"scale": -torch.ones(6, 3)}, "expected powers of two"),
        (MX, {"scale": torch.full((6, 3), torch.inf)}, "expected powers of two"),
        (MX, {"scale": torch.ones(6, 3).to(E4M3)}, "scale has dtype torch.float8_e4m3fn"),
        (MX, {"scale": torch.ones(6, 2)}, "scale has shape [6, 2]; expected [6, 3]"),
        (MX, {"scale": None}, "scale is a NoneType"),
        (MX, {"data": MX.data.view(torch.int8)}, "data has dtype torch.int8; expected torch.uint8"),
        (MX, {"data": MX.data[0]}, "data has shape [35]"),
        (MX, {"scale_layout": "tiled"}, "scale_layout is 'tiled'"),
        (MX, {"scale_layout": "swizzled"}, "scale has shape [6, 3]; expected [128, 4]"),
        (make_stored(6, 70, "int8_row"), {"scale_layout": "swizzled"}, "whose scales are FP32"),
    ],
)
def test_bad_parts(q, changes, message):
    with pytest.raises(sm.FormatError, match=re.escape(message)):
        rewrapped(q, **changes)


def test_a_nan_code_is_refused_unless_its_scale_is_nan():
    w = make_stored(6, 70, "mxfp8")
    w.data.view(torch.uint8)[2, 40] = 0x7F
    with pytest.raises(sm.FormatError, match="data holds NaN in 1 of"):
        rewrapped(w)
    w.scale.view(torch.uint8)[2, 1] = 0xFF
    assert rewrapped(w).dequantize().isnan().nonzero().tolist() == [[2, k] for k in range(32, 64)]


def test_a_view_cannot_split_a_byte_or_swizzle_from_inside_a_block():
    for view in (lambda: MX.narrow(1, 1, 2), lambda: MX.T.narrow(0, 2, 3)):
        with pytest.raises(sm.FormatError, match="packs two values in a byte"):
            view()
    with pytest.raises(sm.FormatError, match="starts 2 into a block"):
        MX.narrow(1, 2, 8).with_scale_layout("swizzled")


@given(
    name=st.sampled_from(list(MICROSCALED)),
    layout=st.sampled_from(["linear", "swizzled"]),
    cuts=st.lists(st.tuples(st.integers(-3, 2), st.floats(0, 1), st.floats(0, 1)), max_size=3),
    is_turned=st.booleans(),
)
def test_views_of_a_stack_have_the_values_of_the_whole(name, layout, cuts, is_turned):
    stack = stacked([make_stored(10, 70, name, seed=seed) for seed in range(4)])
    q, values = stack.with_scale_layout(layout), values_of(stack)
    if is_turned:
        q, values = q.T, values.mT
    for dim, first, share in cuts:
        pairs = q.shape[dim] // 2
        start = int(first * pairs)
        span = dim, 2 * start, 2 * int(share * (pairs - start))
        q, values = q.narrow(*span), values.narrow(*span)
    assert torch.equal(q.dequantize(torch.float64), values)
    w = make_tensor((3, q.shape[-1]), dtype=torch.float32)
    assert_product(sm.linear(q, w), values, w)


@every_format
@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 0)])
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_empty_tensors(name, shape, layout):
    q = make_stored(*shape, name).with_scale_layout(layout)
    assert rewrapped(q, scale_layout=layout).dequantize().shape == q.T.shape[::-1] == shape
    assert torch.equal(sm.linear(torch.ones(2, shape[1]), q), torch.zeros(2, shape[0]))


@every_format
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_dequantizing_under_every_scale_rounds_the_exact_value(device, name, dtype):
    count = 128 if name == "nvfp4" else 256
    w = make_stored(count, MICROSCALED[name][1], name, device)
    scale = torch.arange(count, device=device).to(torch.uint8)[:, None].view(w.scale.dtype)
    q = rewrapped(w, scale=scale, global_scale=2.0**-20 if name == "nvfp4" else None)
    expected = values_of(q).to(dtype)
    torch.testing.assert_close(q.dequantize(dtype), expected, rtol=0, atol=0, equal_nan=True)


def through_torch_save(q):
    torch.save(q, file := io.BytesIO())
    with torch.serialization.safe_globals([sm.QTensor, sm.TensorFormat, sm.ScaleFormat]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("layout", ["linear", "swizzled", "prepared"])
def test_copies_and_pytrees_keep_the_layout_but_no_file_holds_a_prepared_one(name, layout):
    q = laid_out(make_stored(16, 64, name), layout).T
    assert len(tree_leaves(q)) == 2 + (name == "nvfp4")
    for same in (copy.copy(q), copy.deepcopy(q), tree_map(torch.clone, q)):
        assert repr(same) == repr(q)
        assert_same_parts(same, q)
    for loaded in (through_torch_save(q), pickle.loads(pickle.dumps(q))):
        assert (is_prepared(loaded), loaded.scale_layout) == (False, q.scale_layout)
        assert_same_parts(loaded, q)
        assert_same_bits(loaded.dequantize(), q.dequantize())


def test_a_pickle_that_holds_8_bit_floats_themselves_still_loads():
    q, loaded = make_stored(16, 64, "e4m3_row"), object.__new__(sm.QTensor)
    loaded.__setstate__({"data": q.data, "scale": q.scale, "format": q.format, "_offset": (0, 0)})
    assert_same_parts(loaded, q)


@pytest.mark.parametrize("layout", ["linear", "swizzled", "prepared"])
@pytest.mark.parametrize("part", range(3))
def test_a_product_refuses_parts_that_a_pytree_map_has_spoiled(layout, part):
    q = laid_out(make_stored(16, 64, "nvfp4"), layout)
    leaf = tree_leaves(q)[part]
    spoiled = tree_map(lambda t: torch.zeros(t.shape).half() if t is leaf else t, q)
    with pytest.raises(sm.FormatError, match=r"w\.(data|scale|global_scale) has dtype"):
        sm.linear(torch.ones(2, 64), spoiled)


@pytest.mark.parametrize(
    ("shape", "options", "packing"),
    [
        ((1, 6, 64), {}, "standard"),
        ((1, 1, 6, 64), {"scale_layout": "swizzled"}, "standard"),
        ((2, 128, 96), {"scale_layout": "swizzled", "global_scale": 0.01}, "swizzled"),
    ],
)
def test_a_stack_with_one_global_scale_stays_nvfp4(shape, options, packing):
    q, w = sm.quantize(make_tensor(shape), "nvfp4", **options), make_stored(8, shape[-1], "nvfp4")
    problem = sm.explain("matmul", a=q, b=w.T).problem
    assert (problem.signature["a"], problem.a.packing) == (q.format, packing)
    assert_product(sm.linear(q, w), values_of(q.with_scale_layout("linear")), w)


def test_a_numpy_global_scale_and_a_dtype_for_a_format_with_no_twin():
    q = sm.QTensor(NV.data, NV.scale, "nvfp4", global_scale=np.float32(0.5))
    assert (q.global_scale.dtype, q.global_scale.item()) == (torch.float32, 0.5)
    with pytest.raises(sm.FormatError, match="expected None, since nvfp4 has no twin"):
        q.to(torch.bfloat16)
