"""quantize picks the stated scale and the nearest code, with the same bits on every device."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from oracle import E4M3, assert_same_bits, block_format, make_tensor, make_weight, values_of
from routes import FLOATS, K, N, amid_nan

TINY = torch.finfo(torch.float32).tiny


def nearest_codes(values):
    """By search in the oracle's table. A tie goes to the even code."""
    table, size = E4M3[:127], values.double().abs().clamp_max(448).contiguous()
    above = torch.searchsorted(table, size).clamp_min(1)
    middle = (table[above - 1] + table[above]) / 2
    rounds_down = (size < middle) | (size == middle) & (above % 2 == 1)
    return (above - rounds_down.long() + 128 * values.signbit()).to(torch.uint8)


def assert_quantizes(q, t):
    t, codes, (rows, columns) = (
        t.float().cpu(),
        q.data.view(torch.uint8).cpu(),
        q.format.scale.block,
    )
    scale = q.scale.cpu()
    assert (q.shape, scale.dtype) == (t.shape, torch.float32)
    for i, j in itertools.product(*map(range, scale.shape)):
        block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        assert scale[i, j] == (t[block].abs().max().double() / 448).float().clamp_min(TINY)
        assert torch.equal(codes[block], nearest_codes((t[block].double() / scale[i, j]).float()))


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
    t = torch.stack([*rows, *(-row for row in rows), torch.full((126,), 448.0)])
    q = sm.quantize(t.to(device), "fp8_block")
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


def test_a_weight_of_several_slices():
    t = uneven(2200, 2100)
    assert_quantizes(sm.quantize(t, "fp8_block"), t)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_gpu_gives_the_bits_of_the_cpu(dtype):
    rows = 2.0 ** torch.linspace(-140, 10, 2200)  # down to subnormals and zeros in every dtype
    t = (make_tensor((2200, 2100), dtype=torch.float32) * rows[:, None]).to(dtype)
    on_gpu, on_cpu = sm.quantize(t.cuda(), "fp8_block"), sm.quantize(t, "fp8_block")
    assert_same_bits(on_gpu.scale, on_cpu.scale)
    assert_same_bits(on_gpu.data, on_cpu.data)


def test_each_matrix_of_a_stack_has_its_own_blocks(device):
    t = uneven(6 * 130, 200).view(2, 3, 130, 200).to(device)
    q = sm.quantize(t, "fp8_block")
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
