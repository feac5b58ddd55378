"""MX and NVFP4 products of any shape, shard and view, and the input that they refuse."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import scalemul as sm
from microscaling import (
    BATCH,
    BF16,
    CPU,
    DECODE,
    LAYOUTS,
    PAIRS,
    PLAIN,
    PREPARED,
    READERS,
    STORED,
    SWIZZLED,
    TRITON,
    WEIGHT_ONLY,
    K,
    N,
    in_layout,
    is_a_sample,
    is_as_stored,
    over,
    rebuilt,
)
from oracle import MICROSCALED, assert_product, make_microscaled, make_tensor, values_of
from routes import amid_nan, assert_only_nan_around

EVERY = WEIGHT_ONLY + PAIRS
samples = over(EVERY, is_a_sample)
stored_samples = over(EVERY, lambda case: is_a_sample(case) and is_as_stored(case))
every_format = pytest.mark.parametrize("name", MICROSCALED)


@over(EVERY)
def test_a_product_without_a_bias_and_with_one_of_any_dtype(case):
    x, w = case.x(), case.w()
    case.check(x, w)
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    for dtype in dtypes if case.is_tuned or is_a_sample(case) else ():  # Triton compiles for each
        case.check(x, w, make_tensor(N, case.device, dtype, seed=2))


@over(EVERY, lambda case: case.layout == (PREPARED if case.is_tuned else STORED) and case.m > 1)
def test_the_result_has_the_dtype_of_x(case):
    y = case.check(case.x(), case.w(), make_tensor(N, case.device, seed=2), out_dtype=None)
    assert y.dtype == (BF16 if case.is_pair else case.act)
    assert y.is_contiguous()


@over(EVERY, lambda case: is_a_sample(case) or (case in READERS and case.is_tuned))
def test_k_of_any_number_of_whole_blocks(case):
    for k in (32, 96, 2880):
        case.check(case.x(k), case.w(k=k))


@samples
def test_k_that_does_not_split_evenly(case):
    for k in (128, 640, 4160):
        case.check(case.x(k), case.w(k=k))


@over(
    EVERY,
    lambda case: case.act in (BF16, case.name) and is_as_stored(case) and case.route != BATCH,
)
def test_a_partial_last_block(case):
    is_8_bit = MICROSCALED[case.name][0] != "e2m1"
    for k in (2, 48, 570 + is_8_bit) if is_a_sample(case) else (570,):
        case.check_unless_refused(case.x(k), case.w(k=k))


@over(EVERY, lambda case: is_a_sample(case) and case.layout != PREPARED)
def test_n_that_is_no_multiple_of_16(case):
    for n in (1, 5, N - 7) if is_as_stored(case) else (N - 7,):
        out = amid_nan(torch.full((case.m, n), torch.nan, device=case.device), margin=3)
        case.check(case.x(), case.w(n), make_tensor(n, case.device, seed=2), out=out)
        assert_only_nan_around(out)


@every_format
def test_the_smallest_products(device, name):
    for m, n, k in ((1, 1, 2 if "fp4" in name else 1), (3, 5, 2)):
        x, w = make_tensor((m, k), device), make_microscaled(n, k, name, device)
        assert_product(sm.linear(x, w, out_dtype=torch.float32), x, w)


@samples
def test_nothing_to_do(case):
    w = case.w()
    assert case.linear(case.x(m=0), w).shape == (0, N)
    if not case.is_pair:
        assert case.linear(case.x(m=0).view(2, 0, K), w).shape == (2, 0, N)
    if case.layout != PREPARED:
        assert case.linear(case.x(), case.w(0)).shape == (case.m, 0)


@every_format
def test_nothing_to_sum(device, name):
    x, bias = make_tensor((3, 0), device), make_tensor(N, device)
    assert torch.equal(sm.linear(x, make_microscaled(N, 0, name, device), bias), bias.expand(3, N))


@over(EVERY, lambda case: is_as_stored(case) and (case.is_pair or case.act == BF16))
def test_a_shard_of_whole_blocks_with_nan_beside_it(case):
    """Its scales start at an odd address."""

    def shard(q, rows):
        scales = torch.full_like(q.scale.view(torch.uint8), 0xFF)
        whole = rebuilt(q, scales=scales).narrow(0, 5, rows).narrow(1, 96, K)
        part = q.narrow(0, 5, rows).narrow(1, 96, K)
        whole.scale.view(torch.uint8).copy_(part.scale.view(torch.uint8))
        return whole, values_of(q)[5 : 5 + rows, 96 : 96 + K]

    w, weights = shard(case.w(N + 30, K + 160), N)
    x, inputs = shard(case.x(K + 160, case.m + 9), case.m) if case.is_pair else [case.x()] * 2
    assert_product(case.linear(x, w), inputs, weights)


@stored_samples
def test_a_shard_that_starts_inside_a_block(case):
    x, w = case.x(K + 64), case.w(k=K + 64)
    apart = 48 if case.route == TRITON else 40  # it needs starts that are a multiple of 16 apart
    for x_start, w_start in ((16, 16), (6, 6), (0, apart)):
        case.check_unless_refused(x.narrow(1, x_start, K), w.narrow(1, w_start, K))


@every_format
@pytest.mark.parametrize("layout", [SWIZZLED, PREPARED])
def test_a_shard_of_a_repacked_weight(device, name, layout):
    x, w = make_tensor((70, K), device), make_microscaled(N + 48, K + 64, name, device)
    shard = in_layout(w, layout).narrow(0, 19, N).narrow(1, 32, K)
    y = sm.linear(x, shard, out_dtype=torch.float32)
    assert_product(y, x, values_of(w)[19 : 19 + N, 32 : 32 + K])


SCALE_VIEWS = [
    lambda t: amid_nan(t, margin=3),
    lambda t: amid_nan(t, margin=1, step=2),
    lambda t: amid_nan(t.T.contiguous(), margin=5).T,
    lambda t: t[:1].expand(t.shape),
    lambda t: t[:, :1].expand(t.shape),
]


def viewed(t, of_data=lambda t: t, of_scale=lambda t: t):
    if isinstance(t, torch.Tensor):
        return of_data(t)
    return rebuilt(t, of_data(t.data.view(torch.uint8)), of_scale(t.scale.view(torch.uint8)))


@over(EVERY, lambda case: is_as_stored(case) and (case.is_tuned or is_a_sample(case)))
def test_any_view_of_the_scales_with_nan_around_everything(case):
    x, w, bias = case.x(), case.w(), amid_nan(make_tensor(N, case.device, seed=2), 1, 2)
    for view in SCALE_VIEWS:
        out = amid_nan(torch.full((case.m, N), torch.nan, device=case.device))
        case.check(viewed(x, amid_nan, view), viewed(w, amid_nan, view), bias, out=out)
        assert_only_nan_around(out)


@stored_samples
def test_any_view_of_x_and_of_the_codes(case):
    x, w = case.x(), case.w()
    views = [
        lambda t: amid_nan(t, margin=3, step=2),
        lambda t: t.T.contiguous().T,
        lambda t: t[:1].expand(t.shape),
    ]
    for view, next_view in zip(views, views[1:] + views[:1], strict=True):
        case.check_unless_refused(viewed(x, view), viewed(w, next_view))


@over(WEIGHT_ONLY, lambda case: case.route in (CPU, PLAIN) and case.act == BF16)
def test_blocks_that_lie_across_the_sum(case):
    """As when a gradient goes back through a weight."""
    x, w = case.x(N), case.w()
    y = sm.matmul(x, in_layout(w, case.layout), out_dtype=torch.float32)
    assert_product(y, x, values_of(w).T)


@over(WEIGHT_ONLY, is_a_sample)
def test_leading_dimensions(case):
    case.check(case.x().view(1, case.m, 1, K), case.w())


@samples
def test_nan_in_freed_memory(case):
    x, w = case.x(4160), case.w(k=4160)
    held = case.laid_out(x, w)
    freed = [torch.full((2**size,), -1, device=case.device) for size in range(6, 20)]
    del freed
    assert_product(case.call(*held), x, w)


@samples
def test_any_shape(case):
    n_unit = 16 if case.layout == PREPARED else 1
    k_unit = 32 if case.layout == PREPARED or case.is_tuned else 2
    compiles_each = case.route not in (CPU, DECODE)

    @settings(max_examples=3 if compiles_each else 8, phases=[Phase.generate])
    @given(
        m=st.integers(1, 16 if case.route == DECODE else 300),
        n=st.integers(1, 400 // n_unit).map(lambda units: units * n_unit),
        k=st.integers(1, 1300 // k_unit).map(lambda units: units * k_unit),
        has_bias=st.booleans(),
    )
    def check(m, n, k, has_bias):
        bias = make_tensor(n, case.device, seed=2) if has_bias else None
        out = amid_nan(torch.full((m, n), torch.nan, device=case.device))
        case.check(case.x(k, m), case.w(n, k), bias, out=out)
        assert_only_nan_around(out)

    check()


@over(READERS, lambda case: case.is_tuned)
def test_a_tuned_kernel_reads_the_weight_where_it_lies(case):
    x, w = case.laid_out(case.x(), case.w())
    case.call(x, w)
    assert sm.select_kernel("matmul", a=x, b=w.T, kernel=case.route.kernel).restored == ()
    assert sm.select_kernel("matmul", a=x, b=w.T).kernel.startswith("cuda_")


@every_format
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_that_do_not_fit_are_named(name, layout):
    x, w = make_tensor((3, K)), in_layout(make_microscaled(N, K, name), layout)
    with pytest.raises(sm.FormatError, match=rf"x .*{K // 2}.*{K}"):  # the bytes of a 4-bit row
        sm.linear(x[:, : K // 2], w)
    with pytest.raises(sm.FormatError, match=rf"x .*{K + 32}.*{K}"):
        sm.linear(make_microscaled(3, K + 32, name), w)
    with pytest.raises(sm.FormatError, match=r"is on (meta|cpu); expected (cpu|meta)"):
        sm.linear(x.to("meta"), w)
    with pytest.raises(sm.FormatError, match=rf"bias .*{N - 1}.*{N}"):
        sm.linear(x, w, x.new_zeros(N - 1))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_an_odd_k_of_4_bit_data_is_refused_with_the_cause(name):
    w = make_microscaled(N, 34, name)
    with pytest.raises(sm.FormatError, match=r"33.*even.*byte"):
        w.narrow(1, 0, 33)
    with pytest.raises(sm.FormatError, match=r"33.*even.*byte"):
        sm.linear(make_tensor((3, 33)), sm.quantize(make_tensor((N, 33)), name))
    with pytest.raises(sm.FormatError, match=r"33.*even.*byte"):
        sm.linear(make_tensor((3, 33)), make_microscaled(N, 33, "mxfp8"), act=name)


def test_nvfp4_needs_its_global_scale():
    w = make_microscaled(N, K, "nvfp4")
    with pytest.raises(sm.FormatError, match="global_scale is None; expected"):
        sm.QTensor(w.data, w.scale, "nvfp4")
    with pytest.raises(sm.FormatError, match=r"w\.global_scale"):
        sm.linear(make_tensor((3, K)), w._with_parts(w.data, w.scale))
