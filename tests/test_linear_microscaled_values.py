"""Dense activations by an MX or NVFP4 weight: every code and scale, zeros, extremes and NaN."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from microscaling import (
    BF16,
    CPU,
    FP16,
    NAN_BYTES,
    READERS,
    WEIGHT_ONLY,
    K,
    N,
    block_patterns,
    block_side,
    code_bytes,
    over,
    rebuilt,
    scale_bytes,
    with_zero_blocks,
)
from oracle import assert_product, assert_same_bits, finite_codes, values_of

every_reader = over(READERS)
every_mx_reader = over(READERS, lambda case: case.name != "nvfp4")
every_nvfp4_reader = over(READERS, lambda case: case.name == "nvfp4")
# What brings a product with e8m0's least scale, and with its greatest, well inside FP32.
RAISING, LOWERING = {BF16: 2.0**100, FP16: 2.0**13}, {BF16: 2.0**-100, FP16: 2.0**-20}


def every_code_and_scale(like):
    """Each column has every code, and each column of blocks every finite scale."""
    rows, element = torch.arange(N)[:, None], like.format.element
    if element == "e2m1":
        nibbles = (rows + 3 * torch.arange(K) + torch.arange(K) // 32) % 16
        codes = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
    else:
        finite = finite_codes(element)
        codes = finite[(rows + 3 * torch.arange(K)) % len(finite)]
    count = 255 if like.global_scale is None else 127
    scales = (rows * 101 + 37 * torch.arange(like.scale.shape[1])) % count
    return rebuilt(like, codes, scales.to(torch.uint8), global_scale=0.25)


@over(WEIGHT_ONLY)
def test_every_code_in_every_position_and_every_scale_is_exact(case):
    """Each token picks out one column, with a gain under which some scales fit in FP32."""
    w = every_code_and_scale(case.w())
    values, (_, held) = values_of(w).T, case.laid_out(None, w)
    columns = torch.arange(0, -(-K // case.m) * case.m, device=case.device) * 41 % K
    if case.route == CPU:  # which treats every column alike
        columns = columns[: case.m]
    one_hot, fp32 = torch.eye(K, dtype=case.act, device=case.device)[columns], torch.finfo()
    for gain in (1, 2.0**40, 2.0**-40) if case.act == BF16 else (1, 2.0**15, 2.0**-24):
        y = torch.cat([case.call(x * gain, held) for x in one_hot.split(case.m)])
        exact = values[columns] * gain
        fits = (exact == 0) | ((exact.abs() >= fp32.tiny) & (exact.abs() <= fp32.max))
        wrong = (fits & (y != exact)).nonzero().tolist()
        for token, row in wrong[:1]:
            pytest.fail(
                f"{len(wrong)} are wrong. w[{row}, {columns[token]}] times {gain} is "
                f"{y[token, row]}; expected {exact[token, row]}"
            )


@every_reader
def test_zero_blocks_under_scale_byte_zero(case):
    """That is what a quantizer writes for them, and it is far from its neighbours."""
    x, w = case.x(), case.w()
    for pattern in block_patterns(w):
        case.check(x, with_zero_blocks(w, pattern, byte=0))


@every_reader
def test_zero_rows_give_exact_zeros(case):
    x, is_zero = case.x(), (torch.arange(N) % 5 == 0) | (torch.arange(N) >= 128)
    x[1::2] = 0
    for byte in (0, None, 126 if case.name == "nvfp4" else 254):
        y = case.check(x, with_zero_blocks(case.w(), is_zero[:, None], byte))
        assert not y[1::2].any()
        assert not y[:, is_zero].any()


@every_mx_reader
def test_rows_of_tiny_or_huge_scales_beside_ordinary_ones(case):
    x, w = case.x(), case.w()
    for bytes_, gain in (
        ((97, 147), 1),  # 2^-30 and 2^20
        ((27, 227), 1),
        ((0, 1), RAISING[case.act]),
        ((254, 253), LOWERING[case.act]),
    ):
        scales = scale_bytes(w)
        scales[3::7], scales[5::7] = bytes_
        scales[128:144], scales[144:160] = bytes_
        case.check(x * gain, rebuilt(w, scales=scales))


@every_reader
def test_small_scales_count_in_full_beside_large_ones(case):
    """With zeros against the large scales of a row, its result rests on the small."""
    x, w = case.x(), case.w()
    ranges = [(97, 147, 1), (27, 227, 1), (0, 254, RAISING[case.act]), (0, 127, RAISING[case.act])]
    for small, large, gain in [(1, 126, 1), (7, 120, 1)] if case.name == "nvfp4" else ranges:
        for is_small in block_patterns(w)[:: 3 if case.route == CPU else 1]:
            scales = torch.where(is_small, small, large).to(torch.uint8).repeat(N, 1)
            picks = is_small.repeat_interleave(block_side(w)).to(case.device)
            case.check(x * picks * gain, rebuilt(w, scales=scales))


@every_mx_reader
def test_both_ends_of_e8m0_in_one_row(case):
    x, w = case.x() * LOWERING[case.act], case.w()
    for is_least in block_patterns(w)[:: 3 if case.route == CPU else 1]:
        scales = torch.where(is_least, 0, 254).to(torch.uint8).repeat(N, 1)
        case.check(x, rebuilt(w, scales=scales))


@over(READERS, lambda case: case.name != "nvfp4" and case.act == BF16)
def test_extreme_scales_that_the_activations_undo(case):
    """Every block counts as much as any other."""
    x, w = case.x(), case.w()
    for cycle in ([20, -30, 0], [110, -110, 3, -60, 60]):
        exponents = torch.tensor(cycle).repeat(K)[: K // 32]
        gains = (2.0**-exponents).repeat_interleave(32).to(case.device)
        scales = (scale_bytes(w) + exponents).to(torch.uint8)
        case.check((x * gains).to(BF16), rebuilt(w, scales=scales))


@every_nvfp4_reader
def test_zero_and_subnormal_e4m3_scales(case):
    x, w = case.x(), case.w()
    subnormal = scale_bytes(w) % 8
    subnormal[::3] = 0
    assert not case.check(x, rebuilt(w, scales=subnormal))[:, ::3].any()
    for pattern in block_patterns(w)[:5]:
        case.check(x, rebuilt(w, scales=torch.where(pattern, subnormal, scale_bytes(w))))


@every_nvfp4_reader
def test_any_global_scale(case):
    x, w = case.x(), case.w()
    for global_scale in (1.25, -3.0, 0.0, 2.0**-30, 2.0**20, 1.1 * 2.0**-100, 1.1 * 2.0**100):
        case.check(x, rebuilt(w, global_scale=global_scale))
    for global_scale, gain in ((2.0**126, LOWERING), (2.0**-126, RAISING)):
        case.check(
            x * gain[case.act], rebuilt(w, scales=scale_bytes(w) - 32, global_scale=global_scale)
        )


@over(WEIGHT_ONLY)
def test_a_nan_scale_spoils_its_own_output_column_and_no_other(case):
    x, w = case.x(), case.w()
    rows, is_nan = [0, 9, 130, 135, N - 1], torch.zeros(w.scale.shape, dtype=torch.bool)
    is_nan[rows, [0, 1, 7, -2, -1]] = True
    others = ~is_nan.any(1)
    for byte in NAN_BYTES[case.name]:
        over_numbers = rebuilt(w, scales=scale_bytes(w).masked_fill(is_nan, byte))
        over_zeros = with_zero_blocks(w, is_nan, byte)
        for tokens, weight in ((x, over_numbers), (x, over_zeros), (x * 0, over_numbers)):
            y = case.linear(tokens, weight)
            assert y[:, rows].isnan().all()
            assert_product(y[:, others], tokens, values_of(w)[others])


@every_reader
def test_a_token_that_is_not_finite_leaves_the_others_alone(case):
    x, w = case.x(), case.w()
    clean = case.linear(x, w)
    places = (0, 0), (case.m // 2, 300), (case.m - 1, K - 1)
    for (row, column), poison in zip(places, (torch.nan, torch.inf, -torch.inf), strict=True):
        poisoned = x.clone()
        poisoned[row, column] = poison
        y = case.linear(poisoned, w)
        assert not y[row].isfinite().any()
        y[row] = clean[row]
        assert_same_bits(y, clean)


def uniform_weight(case, k, code, scale, global_scale=None):
    like = case.w(k=k)
    if like.format.element == "e2m1":
        codes = torch.full_like(code_bytes(like), 0x11 * [0, 0.5, 1, 1.5, 2, 3, 4, 6].index(code))
    else:
        codes = torch.full((N, k), float(code)).to(like.data.dtype)
    scales = torch.full(like.scale.shape, float(scale), device=case.device)
    return sm.QTensor(codes.to(case.device), scales, case.name, global_scale=global_scale)


@over(READERS, lambda case: case.act == FP16 and case.m != 33)
def test_fp16_does_not_overflow_or_vanish_on_the_way(case):
    """The sums, or the scaled weights, are beyond FP16. The result is not."""
    mx = [(2**-22, 4, 2**20), (2**15, 0.5, 2**-14)]
    nvfp4 = [(1, 6, 448, 1 / 2688), (2**15, 4, 256, 2**-25), (2**-24, 0.5, 2**-9, 2**34)]
    for value, *weight in nvfp4 if case.name == "nvfp4" else mx:
        x = torch.full((case.m, 4096), value, dtype=FP16, device=case.device)
        y = case.linear(x, uniform_weight(case, 4096, *weight), out_dtype=None)
        assert y.dtype == FP16
        assert y.float().unique().tolist() == [4096]


@every_nvfp4_reader
def test_a_scale_that_is_no_power_of_two(case):
    x = torch.zeros(case.m, K, dtype=case.act, device=case.device)
    x[:, :128] = 1
    for scales in ((1.25, 1.0), (1.0, 1.25)):
        assert case.linear(x, uniform_weight(case, K, 1, *scales)).unique().tolist() == [160]


@over(READERS, lambda case: case.route == CPU and case.act == BF16)
def test_the_type_of_a_scale_does_not_matter(case):
    x, w = case.x(), case.w()
    expected, scale = case.check(x, w), w.scale.float()
    as_bytes = [w.scale.view(torch.uint8)] * (case.name != "nvfp4")
    for given_scale in (scale, scale.bfloat16(), scale.half(), *as_bytes):
        same = sm.QTensor(w.data, given_scale, case.name, global_scale=w.global_scale)
        assert_same_bits(case.linear(x, same), expected)


@every_reader
def test_any_codes_under_any_scales(case):
    like = case.w()
    is_nvfp4, element = case.name == "nvfp4", like.format.element
    allowed = torch.arange(256, dtype=torch.uint8) if element == "e2m1" else finite_codes(element)
    a_byte = st.integers(0, 126) if is_nvfp4 else st.integers(40, 220)

    @settings(max_examples=4 if case.route == CPU else 10)
    @given(st.lists(a_byte, min_size=2, max_size=6), st.integers(0, 999))
    def check(bytes_, seed):
        generator = torch.Generator().manual_seed(seed)
        codes, scales = (
            among[torch.randint(len(among), part.shape, generator=generator)]
            for among, part in ((allowed, like.data), (torch.tensor(bytes_).byte(), like.scale))
        )
        case.check(case.x(seed=seed), rebuilt(like, codes, scales))

    check()
