"""Both operands in an MX or NVFP4 format: codes, scales that undo each other, NaN and training."""

import torch

import scalemul as sm
from microscaling import (
    CPU,
    NAN_BYTES,
    PAIRS,
    K,
    N,
    block_patterns,
    code_bytes,
    is_as_stored,
    over,
    rebuilt,
    scale_bytes,
    with_zero_blocks,
)
from oracle import assert_product, assert_same_bits, finite_codes, make_tensor, values_of

as_stored = over(PAIRS, is_as_stored)
plain_calls = over(PAIRS, lambda case: is_as_stored(case) and case.route.kernel is None)
mx_as_stored = over(PAIRS, lambda case: is_as_stored(case) and case.name != "nvfp4")


def with_every_code(q):
    """Any 16 columns of one row have every 4-bit code, and any 256 every 8-bit one."""
    rows, columns = torch.arange(q.shape[0])[:, None], torch.arange(K)
    if q.format.element == "e2m1":
        nibbles = (rows + 3 * columns + columns // 32) % 16
        return rebuilt(q, (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte(), global_scale=0.25)
    finite = finite_codes(q.format.element)
    return rebuilt(q, finite[(rows + 3 * columns) % len(finite)])


def one_hot(like, columns):
    """Each row has a code of -1.5 in its column, and zeros elsewhere."""
    is_hot = torch.arange(K) == columns[:, None]
    if like.format.element == "e2m1":
        codes = (is_hot[:, ::2] * 0x0B + is_hot[:, 1::2] * 0xB0).byte()
    else:
        codes = (is_hot * -1.5).to(like.data.dtype)
    return rebuilt(like, codes, global_scale=2.0)


@over(PAIRS)
def test_every_code_is_exact_on_either_side(case):
    x, w = case.x(), case.w()
    full_x, full_w = with_every_code(x), with_every_code(w)
    starts = range(0, 1 if case.device == "cpu" else K, case.m)
    operands = [(one_hot(x, (start + torch.arange(case.m)) * 41 % K), full_w) for start in starts]
    for a, b in [*operands, (full_x, one_hot(w, torch.arange(N) * 41 % K))]:
        assert torch.equal(case.linear(a, b).double(), values_of(a) @ values_of(b).T)


@as_stored
def test_every_scale_is_exact_on_either_side(case):
    """In a block of MX scales, one operand's byte is 254 less the other's."""
    x, w = case.x(), case.w()
    tokens, blocks = torch.arange(case.m), w.scale.shape[1]
    count = 127 if case.name == "nvfp4" else 255
    for start in range(0, count, blocks):
        bytes_ = ((start + torch.arange(blocks) * 7 % blocks) % count).byte()
        a = rebuilt(
            one_hot(x, (start + tokens) * 41 % K), scales=(count - 1 - bytes_).repeat(case.m, 1)
        )
        b = rebuilt(w, scales=bytes_.repeat(N, 1), global_scale=0.25)
        assert torch.equal(case.linear(a, b).double(), values_of(a) @ values_of(b).T), start


@over(PAIRS)
def test_zero_blocks_under_scale_byte_zero(case):
    x, w = case.x(), case.w()
    for pattern in block_patterns(w)[:: 1 if is_as_stored(case) else 4]:
        case.check(with_zero_blocks(x, pattern, 0), with_zero_blocks(w, pattern.roll(2), 0))


@as_stored
def test_zero_rows_give_exact_zeros(case):
    tokens, rows = (torch.arange(size) % 3 == 0 for size in (case.m, N))
    for byte in (0, None, 126 if case.name == "nvfp4" else 254):
        x = with_zero_blocks(case.x(), tokens[:, None], byte)
        y = case.check(x, with_zero_blocks(case.w(), rows[:, None], byte))
        assert not y[tokens].any()
        assert not y[:, rows].any()


@over(PAIRS, lambda case: case.name != "nvfp4")
def test_one_operands_scales_undo_the_others(case):
    x, w = case.x(), case.w()
    throughout = torch.ones(K // 32, dtype=torch.bool)
    patterns = [throughout, ~throughout, *block_patterns(w)[: 3 if is_as_stored(case) else 1]]
    for small, large in ((0, 254), (97, 147)):
        for pattern in patterns:
            a = rebuilt(x, scales=torch.where(pattern, small, large).byte().repeat(case.m, 1))
            b = rebuilt(w, scales=torch.where(pattern, large, small).byte().repeat(N, 1))
            case.check(a, b)


@mx_as_stored
def test_rows_of_tiny_or_huge_scales_beside_ordinary_ones(case):
    def with_rows(q, *bytes_):
        scales = scale_bytes(q)
        scales[3::7], scales[5::7] = bytes_
        return rebuilt(q, scales=scales)

    def shifted(q, by):
        return rebuilt(q, scales=(scale_bytes(q).int() + by).byte())

    x, w = case.x(), case.w()
    case.check(with_rows(x, 97, 147), with_rows(w, 97, 147))
    for bytes_, by in (((0, 1), 60), ((254, 253), -60)):
        case.check(with_rows(x, *bytes_), shifted(w, by))
        case.check(shifted(x, by), with_rows(w, *bytes_))


@as_stored
def test_small_scales_count_in_full_beside_large_ones(case):
    """The other operand has zeros against the large scales."""
    x, w = case.x(), case.w()

    def far_apart(q, is_small, small, large):
        return rebuilt(q, scales=torch.where(is_small, small, large).byte().repeat(q.shape[0], 1))

    def picking(q, is_small, byte):
        return with_zero_blocks(far_apart(q, is_small, byte, byte), ~is_small)

    mx = [(97, 147, 127), (0, 254, 200)]
    for small, large, other in [(1, 126, 3)] if case.name == "nvfp4" else mx:
        for is_small in block_patterns(w)[:: 4 if case.device == "cpu" else 1]:
            case.check(picking(x, is_small, other), far_apart(w, is_small, small, large))
            case.check(far_apart(x, is_small, small, large), picking(w, is_small, other))


@over(PAIRS, lambda case: is_as_stored(case) and case.name == "nvfp4")
def test_subnormal_scales_and_any_global_scales(case):
    x, w = case.x(), case.w()
    case.check(rebuilt(x, scales=scale_bytes(x) % 8), rebuilt(w, scales=scale_bytes(w) % 8))
    for first, second in ((1.25, -3.0), (0.0, 1.0), (2.0**120, 2.0**-120), (2.0**-126, 2.0**126)):
        case.check(rebuilt(x, global_scale=first), rebuilt(w, global_scale=second))
    # The two global scales' product is far below FP32's normal numbers, and the result is not.
    x, w = (rebuilt(q, scales=scale_bytes(q) % 4 + 120) for q in (x, w))
    case.check(rebuilt(x, global_scale=7e-22), rebuilt(w, global_scale=3e-22))


@over(PAIRS, lambda case: is_as_stored(case) and case.name == "nvfp4")
def test_fp16_does_not_overflow_on_the_way(case):
    def ones(q):
        codes, scales = (
            torch.full_like(code_bytes(q), 0x77),
            torch.full_like(scale_bytes(q), 0x7E),
        )
        return rebuilt(q, codes, scales, global_scale=1 / 2688)  # 6 times 448

    y = case.linear(ones(case.x(4096)), ones(case.w(k=4096)), out_dtype=torch.float16)
    assert y.float().unique().tolist() == [4096]


@over(PAIRS)
def test_a_nan_scale_spoils_its_own_row_or_column_and_no_other(case):
    x, w = case.x(), case.w()
    in_x, in_w = (torch.zeros(q.scale.shape, dtype=torch.bool) for q in (x, w))
    in_x[[0, 9, -1], [-1, 0, 7]] = in_w[[1, 130, -1], [0, 6, -1]] = True
    tokens, rows = ~in_x.any(1), ~in_w.any(1)
    for byte in NAN_BYTES[case.name]:
        over_numbers = [
            rebuilt(q, scales=scale_bytes(q).masked_fill(is_nan, byte))
            for q, is_nan in ((x, in_x), (w, in_w))
        ]
        over_zeros = with_zero_blocks(x, in_x, byte), with_zero_blocks(w, in_w, byte)
        for operands in (over_numbers, over_zeros):
            y = case.linear(*operands)
            assert torch.equal(y.isnan().cpu(), ~(tokens[:, None] & rows))
            assert_product(y[tokens][:, rows], values_of(x)[tokens], values_of(w)[rows])


def stored_by_columns(q):
    """The same values and blocks, as a quantizer leaves them when it works down the columns."""
    return rebuilt(q, *(part.view(torch.uint8).T.contiguous().T for part in (q.data, q.scale)))


@over(PAIRS, lambda case: case.name == "mxfp8" and (is_as_stored(case) or case.route == CPU))
def test_the_three_layouts_of_training(case):
    """Forward, for the input's gradient and for the weight's, which sums over the tokens."""
    x, w = case.x(), case.w()
    case.check(x, w)
    case.check_unless_refused(x, stored_by_columns(w))
    for tokens in (1, 17, K) if case.route.kernel != "triton" else (K,):
        gradient, inputs = (stored_by_columns(q) for q in (case.x(tokens), case.w(k=tokens)))
        case.check_unless_refused(gradient, inputs)


@plain_calls
def test_act_quantizes_and_then_multiplies(case):
    x, w = make_tensor((case.m, K), case.device), case.w()
    y = case.call(x, w, act=case.act)
    assert_same_bits(y, case.check(sm.quantize(x, case.act), w))


@plain_calls
def test_matmul_of_the_transpose_is_linear(case):
    x, w = case.x(), case.w()
    assert_same_bits(sm.matmul(x, w.T, out_dtype=torch.float32), case.check(x, w))
