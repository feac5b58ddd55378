"""`grouped_linear` in every format, on any grouping of the rows, and on values that are hard."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from expert_oracle import assert_grouped, make_offsets, make_stack
from expert_routes import (
    CPU,
    DECODE,
    FORCED,
    PAIRS,
    QUANTIZING,
    QUANTIZING_KERNELS,
    REPACKED,
    TILED,
    TILED8,
    TRITON,
    UNUSED,
    WEIGHT_ONLY,
    WEIGHTS,
    E,
    K,
    N,
    every_gpu_kernel,
    every_kernel,
    nan_in_new_memory,
    over,
    rebuilt,
)
from oracle import assert_same_bits, block_format, make_tensor
from routes import amid_nan, assert_only_nan_around


@over(WEIGHT_ONLY + QUANTIZING + REPACKED)
def test_every_format(route):
    x, w, offsets = route.operands()
    assert route.check_grouped(x, w, offsets).dtype == x.dtype


@over([*QUANTIZING_KERNELS, CPU.but("mxfp4", "mxfp8"), CPU.but("nvfp4", "nvfp4")])
def test_x_that_is_quantized_already_gives_the_bits_of_act(route):
    x, w, offsets = route.operands(unused=0)
    y = route.check_grouped(sm.quantize(x, route.act), w, offsets, act=None)
    assert_same_bits(y, route.grouped(x, w, offsets))


@over(FORCED)
def test_fp16_with_a_bias_that_unused_rows_do_not_get(route):
    x, w, offsets = route.operands(dtype=torch.float16)
    bias = amid_nan(make_tensor((E, N), route.device, torch.float16, seed=2) * 8, step=2)
    assert route.check_grouped(x, w, offsets, bias).dtype == torch.float16


@over([CPU, TRITON, DECODE])
def test_an_fp32_result(route):
    assert route.check_grouped(*route.operands(), out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("name", ["fp32", "e5m2_row", "e4m3fnuz_block", "mxfp8_e5m2"])
def test_the_rarer_formats_that_linear_takes(name):
    route = CPU.but(name)
    route.check_grouped(*route.operands(dtype=torch.float32))


GROUPINGS = {
    "all in the first": lambda rows: [rows, 0, 0, 0, 0],
    "all in the last": lambda rows: [0, 0, 0, 0, rows],
    "none in any": lambda rows: [0] * 5,
    "one each": lambda rows: [1] * 5,
    "even": lambda rows: [rows // 5] * 5,
    "around a tile": lambda rows: [128, 64, 1, 63, 33] if rows > 100 else [8, 1, 7, 0, 9],
}


@every_kernel
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_every_row_is_written_and_no_unused_one_is_read(route, grouping):
    x, w, _ = route.operands()
    counts = GROUPINGS[grouping](len(x))
    x[sum(counts) :] = torch.nan
    with nan_in_new_memory():
        y = route.grouped(x, w, offsets := make_offsets(counts, route.device))
    assert_grouped(y, x, w, offsets, act=route.act)


@over(
    [
        *(CPU.but(name, name) for name in ("fp8_tensor", "int8_block", "nvfp4")),
        TILED8.but("fp8_tensor", "fp8_tensor"),
    ]
)
def test_unused_rows_sway_no_scale_that_rows_share(route):
    x, w, offsets = route.operands()
    x[-1], x[-2] = 1e30, torch.nan
    route.check_grouped(x, w, offsets)


@every_kernel
@pytest.mark.parametrize("experts", [1, 33, 300])
def test_any_number_of_experts(route, experts):
    rows = sum(route.counts) if experts > 1 or route.is_prefill else 5
    counts = torch.randint(experts, (rows,)).bincount(minlength=experts).tolist()
    route.check_grouped(*route.operands(counts, n=32, k=128))


@over([CPU, TRITON])
@pytest.mark.parametrize(("counts", "n", "k"), [([1], 1, 1), ([1, 0, 2], 5, 2), ([9, 4], 131, 259)])
def test_sizes_that_fit_no_tile(route, counts, n, k):
    route.check_grouped(*route.operands(counts, n=n, k=k, unused=0), out_dtype=torch.float32)


@every_kernel
@pytest.mark.parametrize("k", [128, 640, 4160])
def test_a_k_that_no_split_divides(route, k):
    route.check_grouped(*route.operands(n=64, k=k))


@over([CPU, TRITON])
@pytest.mark.parametrize("block", [(32, 32), (64, 256)], ids=str)
def test_blocks_that_are_not_a_tile(route, block):
    x, w, offsets = route.operands()
    route.check_grouped(x, sm.quantize(w.dequantize(), block_format(*block)), offsets)


@over([CPU, CPU.but("fp8_block", "fp8_group"), TRITON, TILED])
def test_nothing_to_do(route):
    x, w, offsets = route.operands()
    bias = make_tensor((E, N), route.device)
    assert route.grouped(x[:0], w, offsets * 0, bias).shape == (0, N)
    assert route.grouped(x, w.narrow(1, 0, 0), offsets).shape == (len(x), 0)
    with nan_in_new_memory():
        no_experts = route.grouped(x, w.narrow(0, 0, 0), offsets[:0])
        no_sum = route.grouped(x[:, :0], w.narrow(2, 0, 0), offsets, bias)
    assert_same_bits(no_experts, x.new_zeros(len(x), N))
    rows = bias.repeat_interleave(torch.tensor(route.counts, device=route.device), 0)
    assert torch.equal(no_sum, torch.cat([rows, x.new_zeros(UNUSED, N)]))


@every_kernel
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_leaves_the_others_alone(route, poison):
    x, w, offsets = route.operands()
    clean = route.grouped(x, w, offsets)
    for row, column in ((0, 0), (4, K - 1), (5, 200), (len(x) - UNUSED - 1, K - 1)):
        poisoned = x.clone()
        poisoned[row, column] = poison
        y = route.grouped(poisoned, w, offsets)
        assert not y[row].isfinite().any()
        y[row] = clean[row]
        assert_same_bits(y, clean)


@every_kernel
def test_nan_scales_of_an_expert_spoil_only_its_rows(route):
    x, w, offsets = route.operands()
    clean, scale = route.grouped(x, w, offsets), w.scale.clone()
    scale[[1, 3, 4]] = torch.nan  # only the middle one has rows
    y, rows = route.grouped(x, rebuilt(w, scale=scale), offsets), slice(*offsets[2:4].tolist())
    assert y[rows].isnan().all()
    y[rows] = clean[rows]
    assert_same_bits(y, clean)


@every_kernel
def test_zeros_are_exact(route):
    x, w, offsets = route.operands()
    dense = w.dequantize()
    x[6::2] = dense[0] = dense[2, 128:256] = dense[2, :, 128:256] = 0
    y = route.check_grouped(x, sm.quantize(dense, route.name), offsets)
    assert not any(part.any() for part in (y[:5], y[6::2], y[5:24, 128:256]))


@every_kernel
def test_experts_whose_scales_are_far_apart(route):
    x, w, offsets = route.operands()
    factors = 2.0 ** torch.tensor([30, 0, -20, 30, 0], device=route.device)
    route.check_grouped(x, rebuilt(w, scale=w.scale * factors[:, None, None]), offsets)


@over(route.but("mxfp4") for route in (CPU, TRITON, DECODE, TILED))
def test_the_least_and_the_greatest_mx_scale(route):
    x, w, offsets = route.operands()
    scale = w.scale.view(torch.uint8).clone()
    scale[0], scale[2, :, 3], scale[3, ::2] = 0, 0, 254
    x[:5] *= 2.0**60
    x[int(offsets[2]) :] *= 2.0**-30
    route.check_grouped(x, rebuilt(w, scale=scale), offsets)


@over(route.but("nvfp4") for route in (CPU, TRITON, DECODE, TILED))
def test_fp16_does_not_overflow_on_the_way(route):
    x, w, offsets = route.operands(n=64, k=4096, dtype=torch.float16)
    sizes = 2.0 ** torch.arange(E, device=route.device)
    scale = torch.full(w.scale.shape, 448.0, device=route.device)
    w = rebuilt(w, data=w.data.fill_(0x77), scale=scale, global_scale=1 / 2688 / sizes)  # codes 6
    y = route.grouped(x.fill_(1), w, offsets)
    expected = (4096 / sizes).repeat_interleave(torch.tensor(route.counts, device=route.device))
    assert (y[:-UNUSED] == expected[:, None]).all()


@every_kernel
def test_the_type_of_a_scale_does_not_matter(route):
    x, w, offsets = route.operands()
    exponents = w.scale.log2().floor()
    scales = [(2**exponents).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    expected = route.check_grouped(x, rebuilt(w, scale=(exponents + 127).byte()), offsets)
    for scale in scales:
        assert_same_bits(route.grouped(x, rebuilt(w, scale=scale), offsets), expected)


@every_gpu_kernel
@pytest.mark.parametrize(
    "ends",
    [[9, 4, 20, 2, 22], [-5, -(2**31), 7, 7, -1], [3, 2**31 - 1, 5, 2**30, 0], [10**6] * 5],
    ids=["falling", "negative", "wild", "past the end"],
)
def test_a_gpu_clamps_bad_offsets(route, ends):
    x, w, offsets = route.operands()
    out = amid_nan(x.new_full((len(x), N), torch.nan))
    route.check_grouped(amid_nan(x), w, offsets.new_tensor(ends), out=out)
    assert_only_nan_around(out)


@every_kernel
def test_any_offsets(route):
    x, w, _ = route.operands()

    @given(st.lists(st.integers(0, len(x)), min_size=E, max_size=E).map(sorted))
    def check(ends):
        offsets = torch.tensor(ends, dtype=torch.int32, device=route.device)
        route.check_grouped(x, w, offsets, out=x.new_full((len(x), N), torch.nan))

    check()


@given(
    name=st.sampled_from(WEIGHTS),
    counts=st.lists(st.integers(0, 9), min_size=1, max_size=6),
    unused=st.integers(0, 3),
    n=st.integers(1, 140),
    k=st.integers(1, 140).map(lambda half: 2 * half),
    quantizes=st.booleans(),
    has_bias=st.booleans(),
)
def test_any_shape_in_any_format(name, counts, unused, n, k, quantizes, has_bias):
    x, w = make_tensor((sum(counts) + unused, k)), make_stack(len(counts), n, k, name)
    bias = make_tensor((len(counts), n), seed=2) if has_bias else None
    route = CPU.but(name, PAIRS.get(name) if quantizes else None)
    route.check_grouped(x, w, make_offsets(counts), bias, out_dtype=torch.float32)
