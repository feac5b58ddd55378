"""quantize gives MX and NVFP4 the stated scales and the nearest codes."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import scalemul as sm
from oracle import MICROSCALED, assert_same_bits, make_tensor, values_of
from quantizing import assert_microscales, assert_same, hard_values, nvfp4_ties, ties_in_blocks
from routes import FLOATS, amid_nan
from scalemul._kernels.quantize.bound import activation_format
from scalemul._ops.quantize import quantize_activations

BOTH, RULES = (-1, -2), ("round_up", "floor", "even")
every_format = pytest.mark.parametrize("name", MICROSCALED)
every_mx_format = pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp4"])


def uneven(*shape):
    """Neighbouring blocks differ in size, along either axis."""
    down, across = (torch.arange(size) // 16 for size in shape[-2:])
    return make_tensor(shape, dtype=torch.float32) * 2.0 ** ((2 * down[:, None] + 3 * across) % 11)


def matrix_of(q, at):
    whole = None if q.global_scale is None else q.global_scale[at]
    return sm.QTensor(q.data[at], q.scale[at], q.format, global_scale=whole)


@every_mx_format
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_mx_on_hard_values(name, rule, dtype):
    t = hard_values((70, 138), dtype)
    t[3, 40], t[4, 70] = torch.finfo(dtype).max, torch.finfo(dtype).min
    assert_microscales(sm.quantize(t, name, scale_rule=rule), t, rule)


@pytest.mark.parametrize("whole", [None, 1.0, 3e-4, 1e-38, 1e-44, 3e38])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nvfp4_on_hard_values(whole, dtype):
    t = hard_values((70, 138), dtype)
    t[3, 40] = torch.finfo(dtype).min
    assert_microscales(sm.quantize(t, "nvfp4", global_scale=whole), t, given=whole)


@given(
    name=st.sampled_from(list(MICROSCALED)),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    exponent=st.integers(-155, 114),
)
def test_any_shape_and_magnitude_along_both_axes(name, shape, exponent):
    t = (uneven(2 * shape[0], 2 * shape[1]).double() * 2.0**exponent).float()
    along, down = sm.quantize(t, name, dim=BOTH)
    assert_microscales(along, t)
    assert_microscales(down.T, t.T)
    assert all(part.is_contiguous() for q in (along, down.T) for part in q._parts)


@pytest.mark.parametrize(
    ("name", "peaks", "scales"),
    [
        (
            "mxfp4",
            [4, 6, 6.000001, 6.999999, 7, 8],
            ([1, 1, 2, 2, 2, 2], [1] * 5 + [2], [1, 1, 1, 1, 2, 2]),
        ),
        ("mxfp8", [448, 448.0001, 495.9999, 496], ([1, 2, 2, 2], [1] * 4, [1, 1, 1, 2])),
        ("mxfp8_e5m2", [57344, 57344.01, 61439.99, 61440], ([1, 2, 2, 2], [1] * 4, [1, 1, 1, 2])),
    ],
)
def test_where_each_rule_steps_up(name, peaks, scales):
    t = torch.tensor(peaks)[:, None].expand(-1, 2)
    for rule, expected in zip(RULES, scales, strict=True):
        assert sm.quantize(t, name, scale_rule=rule).scale.float().flatten().tolist() == expected
    assert_same(sm.quantize(t, name), sm.quantize(t, name, scale_rule="round_up"))


@every_mx_format
def test_mx_ties_under_any_scale(device, name):
    t = ties_in_blocks(*MICROSCALED[name], 2.0 ** torch.arange(-135.0, 112, 3).double()).to(device)
    assert_microscales(sm.quantize(t, name), t)


def test_nvfp4_ties_of_codes_and_of_scales(device):
    for whole in (1.0, 2 - 2.0**-23, 1 / 2688, 1.7e-3, 1.3e-38, 1.1e35):
        t = nvfp4_ties(whole).to(device)
        assert_microscales(sm.quantize(t, "nvfp4", global_scale=whole), t, given=whole)


@every_format
def test_zeros_stay_zeros_under_finite_scales(name):
    t = uneven(2, 4, 70)
    t[0], t[1, 2, :32] = 0, 0
    values = values_of(sm.quantize(t, name))
    assert values.isfinite().all()
    assert not values[t == 0].any()


@every_format
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(name, poison):
    x, side = uneven(5, 96), MICROSCALED[name][1]
    x[3, 33] = 0
    expected = sm.quantize(x, name)
    assert activation_format(name) == expected.format
    assert_same(quantize_activations(x, name), expected)
    x[3, 33], expected = poison, values_of(expected)
    expected[3, 32 : 32 + side] = math.nan
    for q in (sm.quantize(x, name), quantize_activations(x, name)):
        torch.testing.assert_close(values_of(q), expected, rtol=0, atol=0, equal_nan=True)


@every_format
def test_a_stack_in_several_slices(name, monkeypatch):
    monkeypatch.setattr("scalemul._qtensor.grid.SLICE_ELEMENTS", 3000)
    t = uneven(2, 3, 70, 38) * torch.arange(1, 7).view(2, 3, 1, 1)
    along, down = sm.quantize(t, name, dim=BOTH)
    for at in itertools.product(range(2), range(3)):
        assert_microscales(matrix_of(along, at), t[at])
        assert_microscales(matrix_of(down.T, at), t[at].T)


@every_format
def test_a_view_of_a_parameter_and_a_format_whose_blocks_run_down(name):
    t = torch.nn.Parameter(amid_nan(uneven(38, 70), margin=3, step=2)).T
    q = sm.quantize(t, name)
    assert not any(part.requires_grad for part in q._parts)
    assert_microscales(q, t)
    assert_microscales(sm.quantize(t, q.T.format).T, t.T)


def test_a_global_scale_for_all_matrices_or_for_each():
    t, each = uneven(3, 4, 32), torch.tensor([0.5, 0.01, 3.0])
    for whole in (0.5, torch.tensor(0.5), torch.tensor([0.5], dtype=torch.bfloat16)):
        q = sm.quantize(t, "nvfp4", global_scale=whole)
        assert (q.global_scale.shape, q.global_scale.item()) == ((), 0.5)
        assert_same_bits(
            q.data.flatten(0, 1), sm.quantize(t.flatten(0, 1), "nvfp4", global_scale=0.5).data
        )
    along, down = sm.quantize(t, "nvfp4", dim=BOTH, global_scale=each)
    for at, whole in enumerate(each.tolist()):
        each[at] = 0  # the results hold a copy
        assert_microscales(matrix_of(along, at), t[at], given=whole)
        assert_microscales(matrix_of(down.T, at), t[at].T, given=whole)


def test_any_entry_of_a_global_scale(device):
    entries = torch.tensor([0, -0.0, -1, math.nan, math.inf], device=device)
    q = sm.quantize(uneven(5, 4, 32).to(device), "nvfp4", global_scale=entries)
    assert q.global_scale[:2].tolist() == [2.0**-126] * 2
    assert q.dequantize()[:2].isfinite().all()
    assert q.global_scale[2:].isnan().all()
    assert (q.scale[2:].view(torch.uint8) == 0x7F).all()
    assert not q.data[2:].any()


@every_format
@pytest.mark.parametrize("shape", [(2, 2), (128, 128), (2, 130, 262)], ids=str)
def test_swizzled_scales_follow_the_formula(name, shape):
    t = uneven(*shape)
    pairs = sm.quantize(t, name, dim=BOTH), sm.quantize(t, name, dim=BOTH, scale_layout="swizzled")
    for dim, linear, swizzled in zip(BOTH, *pairs, strict=True):
        scales = (linear if dim == -1 else linear.T).scale.view(torch.uint8)
        *stack, rows, columns = scales.shape
        r, c, tiles = torch.arange(rows)[:, None], torch.arange(columns), math.ceil(columns / 4)
        offsets = 512 * (r // 128 * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
        expected = scales.new_zeros(*stack, math.ceil(rows / 128) * tiles * 512)
        expected[..., offsets] = scales
        assert swizzled.scale_layout == "swizzled"
        assert_same_bits(swizzled.scale.view(torch.uint8).flatten(-2), expected)
        assert_same_bits(swizzled.dequantize(), linear.dequantize())


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
@pytest.mark.parametrize("shape", [(0, 6), (6, 0), (0, 2, 6)], ids=str)
def test_an_empty_tensor(device, name, layout, shape):
    for q in sm.quantize(torch.empty(shape, device=device), name, dim=BOTH, scale_layout=layout):
        assert q.dequantize().shape == shape
        assert q.global_scale is None or q.global_scale.isfinite().all()


def test_compiled_calls_make_one_graph_for_every_m(device):
    def call(t, whole):
        return (
            *sm.quantize(t, "mxfp8", dim=BOTH, scale_layout="swizzled"),
            sm.quantize(t, "mxfp4", scale_rule="even"),
            sm.quantize(t.expand(2, -1, -1), "nvfp4", global_scale=whole),
            sm.quantize(t, "nvfp4", global_scale=0.5),
            quantize_activations(t, "nvfp4"),
        )

    torch.compiler.reset()
    counter, whole = CompileCounterWithBackend("aot_eager"), torch.tensor(0.01, device=device)
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    for m in (130, 256, 301):
        t = make_tensor((m, 144), device)
        for q, expected in zip(compiled(t, whole), call(t, whole), strict=True):
            assert_same(q, expected)
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_a_program_that_was_exported_with_fewer_arguments_still_runs():
    t = uneven(4, 200)
    data, scale = torch.ops.scalemul._quantize(t, [], "e4m3", [1, 128], [-1], False, False)
    assert_same(sm.QTensor(data, scale, "fp8_group"), sm.quantize(t, "fp8_group"))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_fake_meta_and_batched_results_are_as_real_ones(name, layout):
    def parts(t):
        return [p for q in sm.quantize(t, name, dim=BOTH, scale_layout=layout) for p in q._parts]

    def layouts(t):
        return [(p.shape, p.stride(), p.dtype) for p in parts(t)]

    t = uneven(2, 6, 130)
    with FakeTensorMode():
        fake = torch.empty(t.shape)
    assert layouts(fake) == layouts(t.to("meta")) == layouts(t)
    for batched, expected in zip(torch.vmap(parts)(t), parts(t), strict=True):
        assert_same_bits(batched, expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mxfp4", {"dim": -2}, "t has 5 values along its blocks; .* packs two in a byte"),
        ("nvfp4", {"dim": BOTH}, "t has 5 values along its blocks; expected an even number"),
        ("mxfp8", {"scale_rule": "ceil"}, "scale_rule is 'ceil'; expected one of round_up, floor"),
        ("nvfp4", {"scale_rule": "floor"}, "scale_rule is 'floor'; expected None for nvfp4"),
        ("fp8_row", {"scale_rule": "round_up"}, "expected None for fp8_row, whose scales are not"),
        ("mxfp8", {"scale": 1.0}, "scale is given; expected None for mxfp8, .* scale_rule"),
        ("nvfp4", {"scale": 1.0}, "scale is given; expected None for nvfp4, .* global_scale"),
        ("nvfp4", {"power_of_two": True}, "power_of_two is True; expected False for nvfp4"),
        ("mxfp4", {"global_scale": 1.0}, "global_scale is given; expected None for mxfp4"),
        ("fp8_row", {"global_scale": 1.0}, "global_scale is given; expected None for fp8_row"),
        ("nvfp4", {"global_scale": 0}, "global_scale is 0; expected a positive number"),
        ("nvfp4", {"global_scale": math.nan}, "global_scale is nan; expected a positive number"),
        ("nvfp4", {"global_scale": (1, 1)}, "global_scale is a tuple; expected a number or"),
        ("nvfp4", {"global_scale": torch.ones(3)}, r"has shape \[3\]; expected \[\] or \[2\]"),
        ("nvfp4", {"global_scale": torch.ones(2).double()}, "global_scale has dtype torch.float64"),
        ("nvfp4", {"global_scale": torch.ones(2, device="meta")}, "is on meta; expected cpu"),
        ("mxfp8", {"scale_layout": "tiled"}, "expected 'linear' or 'swizzled'"),
        ("fp8_row", {"scale_layout": "swizzled"}, "expected 'linear' for fp8_row"),
    ],
)
def test_a_bad_option(name, options, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.quantize(torch.ones(2, 5, 6), name, **options)


def test_activations_that_a_format_cannot_hold():
    with pytest.raises(sm.FormatError, match="x has 7 values along its blocks"):
        quantize_activations(torch.ones(2, 7), "mxfp4")
    with pytest.raises(sm.FormatError, match="whose blocks run across rows; expected them along K"):
        quantize_activations(torch.ones(2, 8), "e4m3[32x1:e8m0]")
