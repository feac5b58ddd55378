"""quantize picks the stated scale and the nearest code, with the same bits on every device."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import scalemul as sm
from oracle import E4M3, VALUES, assert_same_bits, block_format, make_tensor, make_weight, values_of
from quantizing import assert_quantizes, assert_same, grid_of, hard_values, near_ties
from routes import FLOATS, K, N, amid_nan
from scalemul._kernels.quantize.bound import activation_format
from scalemul._ops.quantize import quantize_activations

every_element = pytest.mark.parametrize("element", VALUES)
every_granularity = pytest.mark.parametrize("name", ["tensor", "row", "group", "block"])


def uneven(n, k, dtype=torch.float32):
    """Values whose blocks differ in size and that are not already on the grid."""
    return (values_of(make_weight(n, k)) * make_tensor((n, k))).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (5, 2), (N, K), (257, 129)], ids=str)
def test_scales_and_codes(device, dtype, shape):
    t = uneven(*shape, dtype).to(device)
    q = sm.quantize(t, "fp8_block")
    assert q.device == t.device
    assert q.data.is_contiguous()
    assert_quantizes(q, t)


def test_every_tie_rounds_to_even(device):
    middles = ((E4M3[:126] + E4M3[1:127]) / 2).float()
    rows = [middles, middles.nextafter(middles * 2), middles.nextafter(middles * 0)]
    t = torch.stack([*rows, *(-row for row in rows), torch.full((126,), 448.0)]).to(device)
    q = sm.quantize(t, "fp8_block")
    assert q.scale.item() == 1
    assert_quantizes(q, t)


@given(
    block=st.tuples(*[st.sampled_from([16, 32, 64, 128, 256])] * 2),
    shape=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    exponent=st.integers(-149, 120),
)
def test_any_block_shape_and_magnitude(block, shape, exponent):
    t = (uneven(*shape, torch.float64) * 2.0**exponent).float()
    assert_quantizes(sm.quantize(t, block_format(*block)), t)


@pytest.mark.parametrize("block", ["tensor", "row", "column", "1x128", "128x1", "16x32"])
def test_a_weight_of_several_slices(block, monkeypatch):
    monkeypatch.setattr("scalemul._qtensor.grid.SLICE_ELEMENTS", 3000)
    t = uneven(150, 140)
    assert_quantizes(sm.quantize(t, f"e5m2[{block}]"), t)


@pytest.mark.parametrize("format", ["fp8_block", "int8_tensor"])
def test_each_matrix_of_a_stack_has_its_own_blocks(device, format):
    t = uneven(6 * 130, 200).view(2, 3, 130, 200).to(device)
    q = sm.quantize(t, format)
    for at in itertools.product(range(2), range(3)):
        assert_quantizes(sm.QTensor(q.data[at], q.scale[at], q.format), t[at])


@pytest.mark.parametrize("dim", [0, -2])
def test_dim_names_the_axis_that_will_be_contiguous(dim):
    t = uneven(K, N)
    q = sm.quantize(t, block_format(32, 128), dim=dim)
    assert q.T.format == block_format(32, 128)
    assert q.T.data.is_contiguous()
    assert_quantizes(q, t)


def test_a_view_of_a_parameter(device):
    t = torch.nn.Parameter(amid_nan(uneven(K, N).to(device), margin=3, step=2)).T
    before = t.detach().clone()
    q = sm.quantize(t, "fp8_block")
    assert not q.scale.requires_grad
    assert torch.equal(t, before)
    assert_quantizes(q, before)


def test_a_zero_block_has_a_finite_scale(device):
    q = sm.quantize(torch.zeros(N, K, device=device), "fp8_block")
    assert q.scale.isfinite().all()
    assert not q.data.view(torch.uint8).any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_block_that_is_not_finite_shows_in_its_scale_alone(device, poison):
    t = uneven(N, K).to(device)
    t[130, 300] = poison
    q = sm.quantize(t, "fp8_block")
    assert (~q.scale.isfinite()).nonzero().tolist() == [[1, 2]]
    values = sm.QTensor(q.data, q.scale, q.format).dequantize()
    assert not values[128:, 256:384].isfinite().any()
    assert int(values.isfinite().sum()) == N * K - 64 * 128


@pytest.mark.parametrize(
    ("shape", "scales"), [((0, K), (0, 5)), ((N, 0), (2, 0)), ((0, N, K), (0, 2, 5))], ids=str
)
def test_an_empty_tensor(device, shape, scales):
    q = sm.quantize(torch.empty(shape, device=device), "fp8_block")
    assert (q.shape, q.scale.shape, q.dequantize().shape) == (shape, scales, shape)


@every_granularity
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (0, 2, 5)], ids=str)
def test_an_empty_tensor_has_finite_scales(device, name, shape):
    for q in sm.quantize(torch.empty(shape, device=device), f"int8_{name}", dim=(-1, -2)):
        assert sm.QTensor(q.data, q.scale, q.format).dequantize().shape == shape
        assert q.scale.isfinite().all()


@every_element
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("block", [(None, None), (1, None), (None, 1), (1, 128), (16, 64)], ids=str)
def test_hard_values(element, block, power_of_two):
    t = hard_values((2, 70, 140), torch.float32)
    q = sm.quantize(t, block_format(*block, element), power_of_two=power_of_two)
    for data, scale, matrix in zip(q.data, q.scale, t, strict=True):
        assert_quantizes(sm.QTensor(data, scale, q.format), matrix, None, power_of_two)


@every_element
def test_ties_under_any_scale(device, element):
    t = near_ties(element, 200).to(device)
    assert_quantizes(sm.quantize(t, f"{element}[row]"), t)


def test_a_scale_that_is_a_power_of_two_is_not_rounded_up():
    peaks = torch.tensor([[448.0], [448.0001], [447.9999], [0.0]])
    q = sm.quantize(peaks, "fp8_row", power_of_two=True)
    assert q.scale.flatten().tolist() == [1, 2, 1, 2.0**-126]


@every_element
def test_a_static_scale_saturates_at_the_largest_code(device, element):
    largest = grid_of(element)[-1].item()
    t = torch.tensor([[largest, -1.01 * largest, 3e38, -3e38, 1, 0]], device=device) / 4
    q = sm.quantize(t, f"{element}[tensor]", scale=0.25)
    assert (values_of(q) * 4).tolist() == [[largest, -largest, largest, -largest, 1, 0]]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("element", ["e4m3", "e5m2fnuz", "int8"])
def test_any_entry_of_a_static_scale(device, element, power_of_two):
    t = hard_values((70, 140), torch.float32).to(device)
    scale = t.nan_to_num(0, 0, 0).abs().amax(1) / 300
    scale[10:18] = torch.tensor([0, -0.0, -1, math.nan, math.inf, 1e-44, 3e38, -1e-44])
    before = scale.clone()
    q = sm.quantize(t, f"{element}[row]", scale=scale, power_of_two=power_of_two)
    assert_quantizes(q, t, scale[:, None], power_of_two)
    assert_same_bits(scale, before)


@every_granularity
def test_its_own_scales_give_the_same_result(name):
    t = uneven(N, K)
    pair = sm.quantize(t, f"fp8_{name}", dim=(-1, -2))
    again = sm.quantize(t, f"fp8_{name}", dim=(-1, -2), scale=tuple(q.scale for q in pair))
    for q, expected in zip(again, pair, strict=True):
        assert_same(q, expected)


@every_granularity
def test_both_orientations(name):
    t = uneven(130, 202)
    along, down = sm.quantize(t, f"int8_{name}", dim=(-1, -2))
    assert_same(along, sm.quantize(t, f"int8_{name}"))
    assert_same(down, sm.quantize(t.T, f"int8_{name}").T)
    assert_same(down, sm.quantize(t, f"int8_{name}", dim=(0, 1))[0])
    assert along.data.is_contiguous()
    assert down.T.data.is_contiguous()
    if name == "group":
        assert (along.scale.stride(), down.T.scale.stride()) == ((1, 132), (1, 204))
    else:
        assert along.scale.is_contiguous()
        assert down.T.scale.is_contiguous()


@every_granularity
def test_a_bad_row_of_activations_leaves_the_others_alone(device, name):
    x, bad = uneven(N, K, torch.bfloat16).to(device), [3, 130]
    x[3, 5] = x[130, 300] = 0
    expected, clean = sm.quantize(x, f"fp8_{name}"), quantize_activations(x, f"fp8_{name}")
    assert clean.format == activation_format(expected.format)
    assert_same_bits(clean.data, expected.data)
    assert_same_bits(values_of(clean), values_of(expected))
    x[3, 5], x[130, 300] = math.nan, -math.inf
    values = values_of(quantize_activations(x, f"fp8_{name}"))
    is_good = values.isfinite().all(1)
    assert (~is_good).nonzero().flatten().tolist() == bad
    assert_same_bits(values[is_good], values_of(expected)[is_good])


def test_compiled_calls_make_one_graph_for_every_m(device):
    def call(t, scale):
        return (
            *sm.quantize(t, "fp8_group", dim=(-1, -2), power_of_two=True),
            sm.quantize(t, "int8_tensor", scale=scale),
            sm.quantize(t, "e5m2[row]", scale=0.5),
            quantize_activations(t, "fp8_block"),
        )

    torch.compiler.reset()
    counter, scale = CompileCounterWithBackend("aot_eager"), torch.tensor(0.01, device=device)
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    for m in (130, 256, 301):  # torch gives a scale of one row a graph of its own
        t = make_tensor((m, K), device)
        for q, expected in zip(compiled(t, scale), call(t, scale), strict=True):
            assert_same(q, expected)
        counts.add(counter.frame_count)
    assert len(counts) == 1


@every_granularity
def test_fake_and_meta_results_are_laid_out_as_real_ones(name):
    def layouts(t):
        pair = sm.quantize(t, f"fp8_{name}", dim=(-1, -2))
        return [(p.shape, p.stride(), p.dtype) for q in pair for p in (q.data, q.scale)]

    real = layouts(torch.ones(2, 5, 130))
    with FakeTensorMode():
        fake = torch.empty(2, 5, 130)
        assert layouts(fake) == real
    assert layouts(fake) == layouts(torch.empty(2, 5, 130, device="meta")) == real


def test_a_negated_view_and_a_batched_tensor(device):
    t = uneven(20, 140).to(device)
    assert_same(sm.quantize(torch._neg_view(t), "fp8_block"), sm.quantize(-t, "fp8_block"))
    stack = t.view(2, 10, 140)
    scale = torch.vmap(lambda matrix: sm.quantize(matrix, "fp8_block").scale)(stack)
    assert_same_bits(scale, sm.quantize(stack, "fp8_block").scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": (-1, 1)}, r"dim is \(-1, 1\); expected one of t's last two dimensions, or both"),
        ({"dim": (-1,)}, r"dim is \(-1,\)"),
        ({"power_of_two": 1}, "power_of_two is 1; expected True or False"),
        *(
            ({"scale": number}, "expected a positive number that is finite in FP32")
            for number in (0, -1.0, math.nan, math.inf, 1e39)
        ),
        ({"scale": "1"}, "scale is a str; expected a number or a torch.Tensor"),
        ({"scale": (1.0, 1.0)}, "scale is a tuple; expected a number"),
        ({"scale": torch.ones(6)}, r"scale has shape \[6\]; expected \[4, 1\]"),
        ({"scale": torch.ones(4), "dim": 0}, r"scale has shape \[4\]; expected \[1, 6\]"),
        ({"scale": torch.ones(4).double()}, "scale has dtype torch.float64"),
        ({"scale": torch.ones(4, device="meta")}, "scale is on meta; expected cpu, where t is"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.quantize(torch.ones(4, 6), "fp8_row", **options)


def test_one_static_scale_may_be_any_kind_of_number():
    t = uneven(5, 300)
    expected = sm.quantize(t, "fp8_group", scale=0.25)
    for scale in (torch.tensor(0.25), Fraction(1, 4)):
        assert_same(sm.quantize(t, "fp8_group", scale=scale), expected)


def test_compiled_code_serves_every_static_scale_and_every_m():
    def round_trip(t, scale):
        return sm.quantize(t, "fp8_row", scale=scale).dequantize()

    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in range(2, 14):  # more than the compiler's limit of recompiles
        assert torch.equal(compiled(uneven(m, 40), m / 7), round_trip(uneven(m, 40), m / 7))
