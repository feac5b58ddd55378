"""The portable kernels on quantized operands: which one is chosen, and that each step is right."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from oracle import (
    CODE_DTYPES,
    VALUES,
    assert_product,
    assert_same_bits,
    block_format,
    finite_codes,
    make_tensor,
    make_weight,
)
from preshuffling import preshuffled
from routes import amid_nan, assert_only_nan_around, with_parts
from scalemul._formats.tensor_format import BLOCKS
from scalemul._kernels.triton import arithmetic, matmul, variants
from scalemul._ops.matmul_problem import problem_of
from scalemul._selection.layout_names import described_problem
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import Layout
from scalemul._targets import as_target
from scalemul._targets.table import GPUS

gpu = pytest.mark.gpu
DENSE = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
M, N, K = 70, 208, 592  # each ends inside a tile


def portable_plan(problem):
    """Exactly one of the two kernels takes any problem."""
    verdicts = (consider(spec, problem) for spec in (matmul.SPEC, matmul.DEQUANT_SPEC))
    (plan,) = (verdict for verdict in verdicts if isinstance(verdict, Plan))
    return plan


@st.composite
def formats_and_offsets(draw):
    block = draw(st.sampled_from(BLOCKS))
    column = draw(st.integers(0, 255) | st.integers(0, 15).map(lambda count: 16 * count))
    format = block_format(*block, draw(st.sampled_from(list(CODE_DTYPES))))
    return format, (0, column % (block[1] or 1))


@settings(max_examples=200)
@given(formats_and_offsets(), formats_and_offsets(), st.sampled_from(list(GPUS)))
def test_every_column_gets_its_own_block_s_scale(a, b, target):
    problem = described_problem("matmul", sm.Target(target), a=a[0], b=b[0], m=M, n=N, k=K)
    layouts = {role: Layout((K, 1), block_offset=at) for role, (_, at) in {"a": a, "b": b}.items()}
    plan = portable_plan(problem := dataclasses.replace(problem, **layouts))
    columns, tile_k = torch.arange(K), plan.config.tile_k
    tiles = (columns + arithmetic.lead_in(problem, tile_k)) // tile_k
    for role, (format, offset) in {"a": a, "b": b}.items():
        if side := format.scale.block[1]:
            *_, start, shift = variants.scale_indexing(problem, plan.config, role)
            at = columns if arithmetic.scaled_at(problem, role) == "element" else tiles
            assert torch.equal((at + start) >> shift, (columns + offset[1]) // side)


@pytest.mark.parametrize(
    ("target", "a", "b", "expected"),
    [
        ("sm_80", "fp8_group", "fp8_block", "mma 16x8x16 f16 x f16"),
        ("sm_80", "int8_row", "int8_row", "mma 16x8x32 s8 x s8"),
        ("sm_89", "e5m2[row]", "fp8_row", "mma 16x8x32 e4m3 x e5m2"),
        ("sm_89", "e4m3[1x16]", "fp8_row", "mma 16x8x16 f16 x f16"),
        ("sm_90", "e4m3fnuz[row]", "e4m3fnuz[row]", "wgmma 64x128x16 f16 x f16"),
        ("sm_90", "int8_row", "fp8_row", "wgmma 64x128x16 f16 x f16"),
        ("sm_100", "int8_row", "int8_row", "tcgen05 64x128x32 s8 x s8"),
        (sm.Target("sm_100", triton="3.6"), "int8_row", "int8_row", "mma 16x8x32 s8 x s8"),
        ("sm_103", "int8_row", "int8_row", "mma 16x8x32 s8 x s8"),
        ("gfx942", "fp8_group", "fp8_block", "mfma 32x32x16 fp8 x fp8"),
        ("gfx942", "e5m2fnuz[row]", "fp8_row", "mfma 32x32x16 fp8 x bf8"),
        (sm.Target("gfx942", triton="3.6"), "e5m2fnuz[row]", "fp8_row", "mfma 32x32x8 f16 x f16"),
        ("gfx950", "e5m2[1x128]", "fp8_block", "mfma 32x32x64 fp8 x bf8"),
        ("gfx950", "int8_group", "int8_block", "mfma 32x32x32 i8 x i8"),
    ],
    ids=str,
)
def test_a_pair_is_native_wherever_it_can_be(target, a, b, expected):
    choice = sm.explain("matmul", target=target, a=a, b=b, m=512, n=512, k=512, kernel="triton")
    assert str(choice.instruction) == expected


def test_explain_shows_the_slower_kernel_and_why():
    x, w = make_tensor((M, N)), make_weight(N, K, block=(1, 128))
    choice = sm.explain("matmul", target="sm_90", a=x, b=w)
    assert choice.kernel == "triton_dequant"
    assert choice.rejected["triton"] == "the scale blocks of b do not run along the summed axis"
    choice = sm.explain("matmul", target="sm_90", a=w.narrow(1, 5, 64), b=w.narrow(1, 16, 64).T)
    assert choice.kernel == "triton_dequant"
    assert choice.rejected["triton"].startswith("a and b start 5 and 16 columns into their")
    choice = sm.explain("matmul", target="sm_80", a=w.narrow(1, 5, 64), b=w.narrow(1, 37, 64).T)
    assert choice.kernel == "triton"
    assert choice.rejected["triton_dequant"].startswith("is not needed")


def operand(name, rows, k, seed, *, offset=(0, 0), along_k=True):
    """Amid NaN, so that a read past an edge shows."""
    if name in DENSE:
        t = make_tensor((rows, k), "cuda", DENSE[name], seed + 1)
        return amid_nan(t) if along_k else amid_nan(t.T).T
    format = sm.format_signature(a=name)["a"]
    shape, block = (rows + offset[0], k + offset[1]), format.scale.block
    q = make_weight(*shape, "cuda", block=block, seed=seed, element=format.element)
    q = with_parts(q, scale=amid_nan(q.scale, step=2))
    data = amid_nan(q.data) if along_k else amid_nan(q.data.T).T
    return with_parts(q, data).narrow(0, offset[0], rows).narrow(1, offset[1], k)


def operands(pair, m=M, n=N, k=K):
    a, b = pair.split()
    return operand(a, m, k, 1), operand(b, n, k, 0)


def multiply(x, w, bias=None, dtype=torch.float32, *, kernel=None, **changes):
    """`x @ w.T` by a portable kernel, which must be `kernel` if that is given."""
    y = amid_nan(torch.full((x.shape[0], w.shape[0]), torch.nan, dtype=dtype, device="cuda"))
    plan = portable_plan(problem_of(x, w, bias, y, dtype, as_target(x.device)))
    assert kernel in (None, plan.kernel)
    plan.spec.build(plan.problem, dataclasses.replace(plan.config, **changes), x.device)(
        x, w, bias, y
    )
    return y


def check(x, w, dtype=torch.float32, **options):
    bias = make_tensor(w.shape[0], "cuda", torch.float32, seed=3)
    y = multiply(x, w, bias, dtype, **options)
    assert_product(y, x, w, bias)
    assert_only_nan_around(y)


@gpu
@pytest.mark.parametrize(
    ("pair", "m", "dtype"),
    [
        ("fp8_group fp8_block", 300, "bf16"),
        ("e5m2[1x128] fp8_group", M, "fp32"),
        ("fp8_row e5m2[row]", 1, "fp16"),
        ("e5m2[tensor] e5m2[tensor]", 33, "bf16"),
        ("fp8_row e4m3[256x32]", M, "fp32"),
        ("int8_group int8_block", 300, "fp32"),
        ("int8_row int8_tensor", 5, "bf16"),
        ("e4m3fnuz[1x128] e5m2fnuz[row]", M, "fp32"),
        ("int8_row fp8_block", 5, "fp32"),
        ("e4m3[16x16] fp8_group", M, "fp16"),
        ("bf16 int8_row", M, "bf16"),
        ("fp16 int8_group", 5, "fp32"),
        ("fp32 int8_tensor", 5, "fp32"),
        ("fp8_group bf16", M, "fp32"),
        ("int8_row fp16", 5, "fp16"),
        ("e5m2[64x64] fp32", 5, "fp32"),
    ],
)
def test_each_step(pair, m, dtype):
    check(*operands(pair, m), DENSE[dtype], kernel="triton")


@gpu
@pytest.mark.parametrize(
    ("pair", "m", "k", "dtype"),
    [
        ("bf16 e4m3[column]", 300, K, "bf16"),
        ("bf16 int8[128x1]", 5, K, "fp32"),
        ("fp16 e5m2[16x1]", M, K, "fp16"),
        ("fp16 e4m3[1x1]", 5, 2, "fp32"),
        ("fp32 e4m3[column]", 5, K, "fp32"),
        ("e4m3[128x1] bf16", M, K, "fp32"),
        ("int8[column] fp8_block", M, K, "fp32"),
        ("fp8_row e5m2fnuz[128x1]", 5, K, "fp32"),
        ("e4m3[128x1] e4m3[128x1]", M, 17, "fp32"),
    ],
)
def test_scales_that_change_along_the_summed_axis(pair, m, k, dtype):
    check(*operands(pair, m, k=k), DENSE[dtype], kernel="triton_dequant")


@gpu
@pytest.mark.parametrize("along_k", [(True, False), (False, True), (False, False)], ids=str)
@pytest.mark.parametrize(
    "pair", ["fp8_group e5m2[128x128]", "int8_row int8_row", "int8_block bf16", "bf16 e4m3[128x1]"]
)
def test_every_transposition(pair, along_k):
    a, b = pair.split()
    check(operand(a, 80, K, 1, along_k=along_k[0]), operand(b, N, K, 0, along_k=along_k[1]))


@gpu
@pytest.mark.parametrize(
    ("pair", "x_offset", "w_offset", "kernel"),
    [
        ("fp8_block fp8_block", (100, 7), (3, 7), "triton"),
        ("fp8_group e4m3[64x256]", (0, 16), (48, 144), "triton"),
        ("int8_group int8_block", (0, 96), (64, 64), "triton"),
        ("fp8_group fp8_block", (0, 21), (0, 37), "triton"),
        ("int8_row int8_group", (1, 9), (0, 115), "triton"),
        ("fp8_group fp8_block", (0, 5), (3, 16), "triton_dequant"),
        ("e4m3[32x1] int8_block", (9, 5), (3, 70), "triton_dequant"),
    ],
    ids=str,
)
def test_both_operands_start_inside_a_block(pair, x_offset, w_offset, kernel):
    a, b = pair.split()
    check(operand(a, M, K, 1, offset=x_offset), operand(b, N, K, 0, offset=w_offset), kernel=kernel)


@gpu
@pytest.mark.parametrize(
    ("a", "b", "m", "offset"),
    [
        ("bf16", "fp8_block", M, (0, 0)),
        ("fp16", "int8[32x64]", 1, (3, 7)),
        ("fp8_group", "fp8_block", M, (0, 0)),
        ("bf16", "e4m3[128x1]", 5, (0, 0)),
    ],
    ids=str,
)
def test_a_preshuffled_weight(a, b, m, offset):
    x, w = operand(a, m, K, 1), operand(b, N, K, 0, offset=offset)
    assert_product(multiply(x, preshuffled(w)), x, w)


@gpu
@pytest.mark.parametrize("pair", ["fp8_group fp8_block", "int8_row int8_row", "bf16 e4m3[column]"])
def test_splits_that_run_past_k(pair):
    x, w = operands(pair, 5, k=272)
    check(x, w, splits=8)
    assert_same_bits(multiply(x, w, splits=8), multiply(x, w, splits=8))


def positive(t):
    if isinstance(t, torch.Tensor):
        return t.abs()
    return with_parts(t, (t.data.view(torch.uint8) & 0x7F).view(t.format.dtype))


@gpu
@pytest.mark.parametrize(
    "pair", ["fp8_tensor fp8_tensor", "e5m2[1x128] fp8_block", "fp16 e4m3[column]"]
)
def test_a_long_sum_of_one_sign_does_not_drift(pair):
    x, w = map(positive, operands(pair, k=16384))
    assert_product(multiply(x, w, splits=1), x, w)


@gpu
def test_an_int8_sum_may_pass_int32():
    k = 2**17 + 128
    data = torch.full((16, k), -128, dtype=torch.int8, device="cuda")
    q = sm.QTensor(data, torch.ones(1, 1, device="cuda"), "int8_tensor")
    assert multiply(q, q, splits=1).unique().tolist() == [128.0 * 128 * k]


@gpu
@pytest.mark.parametrize("element", CODE_DTYPES)
def test_every_code_of_the_activations_is_exact(element):
    finite = finite_codes(element)
    codes = finite[(torch.arange(M)[:, None] * 37 + torch.arange(256)) % len(finite)]
    scale = torch.ones(M, 1, device="cuda")
    x = sm.QTensor(
        codes.view(CODE_DTYPES[element]).to("cuda"), scale, block_format(1, None, element)
    )
    for dtype in [torch.float16, *[torch.bfloat16] * (element == "int8")]:
        y = multiply(x, torch.eye(256, dtype=dtype, device="cuda"))
        assert torch.equal(y.double().cpu(), VALUES[element][codes.long()])


@gpu
@pytest.mark.parametrize("pair", ["fp8_row fp8_row", "fp8_row fp8_block"])
def test_scales_at_opposite_ends_of_fp32(pair):
    x, w = operands(pair)
    x, w = (
        with_parts(q, scale=torch.full_like(q.scale, 2.0**power))
        for q, power in ((x, -126), (w, 127))
    )
    assert_product(multiply(x, w), x, w)


@gpu
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_cut_into_pieces_spoils_only_its_row(value):
    x, w = operands("fp16 e4m3[column]")
    clean = multiply(x, w)
    x[3, 100] = value
    y, others = multiply(x, w), torch.arange(M, device="cuda") != 3
    assert not y[3].isfinite().any()
    assert_same_bits(y[others], clean[others])


@gpu
def test_operands_of_over_2_31_elements():
    rows, k = 2**19 + 16, 4096
    if torch.cuda.mem_get_info()[0] < 3 * rows * k:
        pytest.skip("needs 6 GiB")
    few = make_weight(16, k, "cuda", block=(1, 128), element="int8")
    data = torch.zeros(rows, k, dtype=torch.int8, device="cuda")
    scale = torch.ones(rows, k // 128, device="cuda")
    data[-16:], scale[-16:] = few.data, few.scale
    many = sm.QTensor(data, scale, few.format)
    assert_product(multiply(many, few)[-16:], few, few)
    assert_product(multiply(few, preshuffled(many))[:, -16:], few, few)
