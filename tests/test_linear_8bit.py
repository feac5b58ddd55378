"""Every kernel that multiplies quantized activations, on the inputs that break such kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from oracle import (
    CODE_DTYPES,
    VALUES,
    assert_product,
    assert_same_bits,
    finite_codes,
    make_tensor,
    values_of,
)
from routes import (
    K,
    N,
    amid_nan,
    assert_only_nan_around,
    basic_pairs,
    every_kernel_8,
    every_route_8,
    make_quantized,
    with_parts,
)

PAIRS = [
    "e4m3_group x e4m3_block",
    "e4m3_group x e4m3_group",
    "e4m3_row x e4m3_row",
    "e4m3_tensor x e4m3_tensor",
    "e5m2_group x e4m3_block",
    "e4m3_group x e5m2_group",
    "e5m2_row x e5m2_tensor",
    "e4m3_row x e4m3_block",
    "e4m3_block x e4m3_row",
    "int8_group x int8_block",
    "int8_group x int8_group",
    "int8_row x int8_row",
    "int8_tensor x int8_tensor",
]
MIXED_PAIRS = [
    "e4m3fnuz_group x e4m3fnuz_block",
    "e5m2fnuz_row x e4m3_row",
    "int8_row x e4m3_block",
]


@every_kernel_8
@pytest.mark.parametrize("pair", PAIRS)
def test_every_pair_of_formats(route, pair):
    (x, w), bias = route.quantized(pair), make_tensor(N, route.device, seed=2)
    y = route.linear(x, w, bias)
    assert y.dtype == torch.bfloat16
    assert_product(y, x, w, bias)


@every_kernel_8
@pytest.mark.parametrize("pair", MIXED_PAIRS)
def test_elements_that_the_card_may_not_multiply(route, pair):
    x, w = route.quantized(pair)
    assert_product(route.linear_or_skip(x, w), x, w)


@every_kernel_8
@pytest.mark.parametrize("element", ["e4m3", "e5m2", "int8"])
def test_every_code_is_exact_on_either_side(route, element):
    finite, ones = finite_codes(element), torch.tensor(1.0).to(CODE_DTYPES[element])
    x, w = route.quantized(f"{element}_group x {element}_block", n=256)

    def of_codes(like, codes):
        data = codes.view(CODE_DTYPES[element]).to(route.device)
        return with_parts(like, data, torch.ones_like(like.scale))

    for every, picker in ((w, x), (x, w)):
        rows, columns = torch.arange(every.shape[0]), torch.arange(picker.shape[0]) * 41 % K
        codes = finite[(rows[:, None] + 3 * torch.arange(K)) % len(finite)]
        one_hot = torch.eye(K, dtype=torch.uint8)[columns] * ones.view(torch.uint8)
        operands = of_codes(every, codes), of_codes(picker, one_hot)
        y = route.linear(*operands).T if every is x else route.linear(*reversed(operands))
        assert torch.equal(y.double().cpu(), VALUES[element][codes[:, columns].long()].T)


@every_kernel_8
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("pair", [*PAIRS[:4], "int8_row x int8_row"])
def test_a_long_sum_of_positive_terms_does_not_drift(route, pair, dtype):
    """Tensor cores truncate their FP8 sums, so over all of K the errors would add up."""
    largest = 127 if "int8" in pair else 448
    x, w = (
        with_parts(q, q.data.float().abs().clamp_max(largest).to(q.data.dtype))
        for q in route.quantized(pair, n=64, k=16384)
    )
    assert_product(route.linear(x, w, out_dtype=dtype), x, w)


@every_kernel_8
def test_int8_sums_that_overflow_32_bits(route):
    k = 2**17 + 128
    x, w = (
        sm.QTensor(
            torch.full((rows, k), -128, dtype=torch.int8, device=route.device),
            torch.ones(rows, device=route.device),
            "int8_row",
        )
        for rows in (route.m, 16)
    )
    assert route.linear_or_skip(x, w, out_dtype=torch.float32).unique().tolist() == [k * 2**14]


@every_kernel_8
@pytest.mark.parametrize("pair", PAIRS[1:3])
@pytest.mark.parametrize(("n", "k"), [(1, 16), (131, 128), (136, 640)])
def test_ragged_edges_with_nan_in_freed_memory_and_around_out(route, pair, n, k):
    x, w = route.quantized(pair, n, k)
    freed = [torch.full((8 * route.m, n), torch.nan, device=route.device) for _ in range(4)]
    del freed
    out = amid_nan(torch.full((route.m, n), torch.nan, device=route.device))
    assert route.linear(x, w, out=out) is out
    assert_product(out, x, w)
    assert_only_nan_around(out)


@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[-2]])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 2)], ids=str)
def test_the_smallest_products(device, pair, shape):
    (m, n, k), (a, b) = shape, pair.split(" x ")
    x, w = make_quantized(m, k, a, device, 1), make_quantized(n, k, b, device)
    assert_product(sm.linear(x, w, out_dtype=torch.float16), x, w)


@every_kernel_8
@basic_pairs
def test_aligned_views_and_scales_of_any_strides(route, pair):
    x, w = route.quantized(pair)
    expected = route.linear(x, w)
    for view in (lambda s: amid_nan(s, 3), lambda s: amid_nan(s.T, step=2).T):
        y = route.linear(*(with_parts(q, amid_nan(q.data), view(q.scale)) for q in (x, w)))
        assert_product(y, x, w)
        if route.kernel is not None:  # which the plain call may choose by the strides
            assert_same_bits(y, expected)


@every_kernel_8
@pytest.mark.parametrize(
    "view",
    [lambda t: amid_nan(t, 3), lambda t: amid_nan(t, step=2), lambda t: t[:1].expand(t.shape)],
    ids=["odd offset", "column step", "expanded row"],
)
def test_any_view_of_the_codes(route, view):
    x, w = route.quantized(PAIRS[0])
    x = with_parts(x, view(x.data))
    assert_product(route.linear_or_skip(x, w), x, w)


@every_kernel_8
@pytest.mark.parametrize("pair", [PAIRS[0], "e4m3_block x e4m3_group", "int8_row x int8_row"])
@pytest.mark.parametrize("starts", [(80, 80), (16, 208)], ids=["alike", "apart"])
def test_shards_that_start_inside_blocks(route, pair, starts):
    a, b = pair.split(" x ")
    x = make_quantized(route.m + 112, 800, a, route.device, 1).narrow(0, 112, route.m)
    w = make_quantized(N + 208, 800, b, route.device).narrow(0, 208, N)
    x, w = x.narrow(1, starts[0], K), w.narrow(1, starts[1], K)
    assert_product(route.linear_or_skip(x, w), x, w)


@every_kernel_8
@basic_pairs
def test_zero_rows_and_scales_give_exact_zeros(route, pair):
    x, w = route.quantized(pair)
    x.data.view(torch.uint8)[1::2] = w.data.view(torch.uint8)[5] = 0
    x.scale[2] = 0
    w.scale[-1] *= -1
    y = route.linear(x, w)
    assert not any(part.any() for part in (y[1::2], y[2], y[:, 5]))
    assert_product(y, x, w)


@every_kernel_8
@basic_pairs
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_scale_that_is_not_finite_spoils_only_its_row(route, pair, poison):
    x, w = route.quantized(pair)
    clean = route.linear(x, w)
    for row, column in ((0, 0), (route.m - 1, -1)):
        scale = x.scale.clone()
        scale[row, column] = poison
        y = route.linear(with_parts(x, scale=scale), w)
        assert not y[row].isfinite().any()
        y[row] = clean[row]
        assert_same_bits(y, clean)


@every_kernel_8
@basic_pairs
def test_extreme_scales(route, pair):
    x, w = route.quantized(pair)

    def times(q, exponents):
        cycle = torch.arange(q.scale.numel()).view_as(q.scale) % len(exponents)
        return with_parts(q, scale=q.scale * (2.0 ** torch.tensor(exponents))[cycle].to(q.device))

    for left, right in (([-30], [-30]), ([20], [20]), ([20, -30], [-30, 0, 20]), ([90], [-90])):
        a, b = times(x, left), times(w, right)
        assert_product(route.linear(a, b), a, b)


@every_kernel_8
@pytest.mark.parametrize(
    "pair", [*PAIRS[0:3:2], "e4m3_row x e4m3_block", "e4m3_group x e4m3_tensor"]
)
@pytest.mark.parametrize("exponents", [(254, 0), (0, 254)], ids=str)
def test_the_ends_of_e8m0_cancel(route, pair, exponents):
    x, w = (
        with_parts(q, scale=torch.full_like(q.scale, exponent, dtype=torch.uint8))
        for q, exponent in zip(route.quantized(pair), exponents, strict=True)
    )
    assert_product(route.linear(x, w), x, w)


@every_kernel_8
def test_the_type_of_a_scale_does_not_matter(route):
    x, w = route.quantized(PAIRS[0])
    exponents = x.scale.log2().round()
    expected = route.linear(with_parts(x, scale=2**exponents), w)
    as_bytes = (exponents + 127).to(torch.uint8)
    for scale in ((2**exponents).bfloat16(), as_bytes, as_bytes.view(torch.float8_e8m0fnu)):
        assert_same_bits(route.linear(with_parts(x, scale=scale), w), expected)


@every_kernel_8
@basic_pairs
def test_fp16_does_not_overflow_on_the_way(route, pair):
    """Nor is a scale rounded to a power of two: the result is 4096 * 1.25."""
    x, w = (
        with_parts(q, torch.full_like(q.data, 64), torch.full_like(q.scale, scale / 64))
        for q, scale in zip(route.quantized(pair, k=4096), (1, 1.25), strict=True)
    )
    assert route.linear(x, w, out_dtype=torch.float16).unique().tolist() == [5120]


@every_route_8
@basic_pairs
def test_the_same_call_gives_the_same_bits(route, pair):
    x, w = route.quantized(pair, k=4160)
    first, *others = [route.linear(x, w) for _ in range(20 if route.device == "cuda" else 2)]
    assert_product(first, x, w)
    for y in others:
        assert_same_bits(y, first)


@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[1], "int8_row x int8_row"])
@pytest.mark.parametrize("turned", ["a", "b", "ab"])
def test_every_transposition_of_whole_operands(device, pair, turned):
    """The scales turn with the codes, so groups and rows no longer run along the summed axis."""
    a, b = (
        make_quantized(K, rows, name, device, rows).T
        if role in turned
        else make_quantized(rows, K, name, device, rows)
        for role, rows, name in zip("ab", (70, N), pair.split(" x "), strict=True)
    )
    assert_product(sm.matmul(a, b.T), a, b)


@pytest.mark.parametrize("turned", ["a", "b", "ab"])
def test_every_transposition_of_the_codes_alone(device, turned):
    a, b = (
        with_parts(q, q.data.T.contiguous().T) if role in turned else q
        for role, q in zip(
            "ab",
            (
                make_quantized(70, K, "e5m2_group", device, 1),
                make_quantized(N, K, "e4m3_block", device),
            ),
            strict=True,
        )
    )
    assert_product(sm.matmul(a, b.T), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_dense_b_sets_the_dtype_and_gets_its_gradient(device, dtype):
    a = make_quantized(70, K, "e4m3_group", device)
    b, bias = (make_tensor(shape, device, dtype).requires_grad_() for shape in ((K, N), N))
    y, grad = sm.matmul(a, b, bias=bias), make_tensor((70, N), device, dtype, seed=2)
    assert y.dtype == dtype
    assert_product(y.detach(), a, b.T, bias)
    y.backward(grad)
    assert_product(b.grad.T, grad.T, values_of(a).T)
    assert_product(bias.grad, grad.new_ones(70), grad.T)


def stack_of(name, rows, device="cpu"):
    matrices = [make_quantized(rows, K, name, seed=seed) for seed in range(4)]
    parts = (torch.stack([getattr(q, part) for q in matrices]) for part in ("data", "scale"))
    return sm.QTensor(*(part.unflatten(0, (2, 2)) for part in parts), matrices[0].format).to(device)


@pytest.mark.parametrize("name", ["e4m3_tensor", "e4m3_row", "e4m3_group", "e4m3_block"])
@pytest.mark.parametrize("rows", [5, 128])
def test_x_may_be_a_stack(device, name, rows):
    x, w = stack_of(name, rows, device), make_quantized(N, K, "e4m3_block", device)
    for view in (x, x.narrow(1, 1, 1).narrow(2, 2, 3)):
        assert_product(sm.linear(view, w), view, w)
    assert sm.select_kernel("matmul", a=x, b=w.T).problem.m == 4 * rows


@given(
    names=st.tuples(
        *[st.sampled_from(["e4m3_tensor", "e5m2_row", "int8_group", "e4m3_block"])] * 2
    ),
    is_turned=st.booleans(),
    rows=st.tuples(st.integers(0, 130), st.integers(0, 20)),
    starts=st.tuples(st.integers(0, 130), st.integers(0, 130)),
    k=st.integers(0, 20) | st.just(20),
)
def test_any_view_of_a_stack(names, is_turned, rows, starts, k):
    x, w = STACKS[names[0]], make_quantized(5, 150, names[1])
    x = (x.T if is_turned else x).narrow(-2, *rows).narrow(-1, starts[0], k)
    w = w.narrow(1, starts[1], k)
    assert_product(sm.linear(x, w, out_dtype=torch.float32), x, w)


STACKS = {
    name: stack_of(name, 150) for name in ("e4m3_tensor", "e5m2_row", "int8_group", "e4m3_block")
}


@pytest.mark.parametrize("part", ["data", "scale"])
def test_out_may_overlap_a_part_of_x(scratch_registry, part):
    def launch(a, b, bias, out):
        out.fill_(torch.nan)  # ruins any input that it overlaps
        out.copy_(values_of(a) @ values_of(b).T)

    signatures = [sm.format_signature(a="fp8_row", b="fp8_row")]
    sm.register_kernel(name="hasty", op="matmul", signatures=signatures)(launch)
    x, w = make_quantized(3, 4, "e4m3_row", seed=1), make_quantized(1, 4, "e4m3_row")
    before = values_of(x)
    assert_product(sm.linear(x, w, out=getattr(x, part).view(torch.float32)), before, w)


def test_a_dense_x_and_its_codes_do_not_share_a_plan():
    x, w = make_quantized(3, K, "e4m3_row", seed=1), make_quantized(N, K, "e4m3_row")
    sm.linear(x, w)
    with pytest.raises(sm.FormatError, match="wrap 8-bit data and its scales in a QTensor"):
        sm.linear(x.data, w)


def test_a_compiled_call_makes_one_graph_for_every_stack():
    torch.compiler.reset()
    compiled = torch.compile(sm.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    x, w = STACKS["e4m3_tensor"], make_quantized(N, K, "e4m3_row")
    for rows, stance in ((17, "default"), (70, "fail_on_recompile")):
        view = with_parts(x, *(t[..., :rows, :].clone() for t in (x.data, x.scale)))
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(view, w), sm.linear(view, w))


def test_autocast_sets_the_dtype_of_the_result(device):
    x, w = (
        make_quantized(70, K, "e4m3_group", device, 1),
        make_quantized(N, K, "e4m3_block", device),
    )
    with torch.autocast(device, torch.float16):
        results = sm.linear(x, w), sm.linear(x, w.dequantize())
    assert [y.dtype for y in results] == [torch.float16] * 2
    assert_product(results[0], x, w)
    assert_product(results[1], x, w.dequantize(torch.float16))
