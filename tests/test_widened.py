"""The cuda_widened kernel. On a CPU its passes run under g++, around a stand-in BF16 product."""

import dataclasses
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from host_cuda import run_passes_on_the_host
from oracle import (
    MICROSCALED,
    assert_product,
    assert_same_bits,
    finite_codes,
    make_microscaled,
    make_tensor,
    values_of,
)
from routes import amid_nan, assert_only_nan_around
from scalemul._kernels.cuda import widened, widened_passes
from scalemul._ops.matmul_problem import problem_of
from scalemul._qtensor.repacked import prepared
from scalemul._selection.plan import consider
from scalemul._targets import as_target
from scalemul._targets.table import GPUS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAME = widened.SPEC.name


def with_parts(q, data=None, scale=None):
    data, scale = q.data if data is None else data, q.scale if scale is None else scale
    return sm.QTensor(data, scale, q.format, global_scale=q.global_scale)


def turned(q, margin=16):
    """Contiguous down its rows, as an operand of a backward product is."""
    return with_parts(q, amid_nan(q.data.T, margin).T, amid_nan(q.scale.T, 1).T)


LAYOUTS = {
    "plain": lambda q: with_parts(q, amid_nan(q.data), amid_nan(q.scale, 1, 2)),
    "strided": lambda q: with_parts(q, amid_nan(q.data, 1, 3)),
    "swizzled": lambda q: q.with_scale_layout("swizzled"),
    "turned": turned,
    "turned_odd": lambda q: turned(q, 1),
    "prepared": prepared,
}


def target_of(device):
    return as_target("sm_90" if device == "cpu" else torch.device(device))


def stand_in(problem, config, device):
    """As bad as the real product may be: a row that has a value out of its range is wrong."""

    def multiply(x, w, bias, y, x_global_scale=None, x_unit=1):
        x = x[: problem.m].double()
        assert x.shape[1] == w.shape[1] == problem.k
        assert w._packing == "prepared" or w.data.stride(1) == 1
        is_far = ((x != 0) & (x.abs() < 2.0**-72) | (x.abs() > 2.0**80)).any(1, keepdim=True)
        exact = (
            x
            * x_unit
            @ values_of(w._standard()).T
            * (1 if x_global_scale is None else x_global_scale)
        )
        y.copy_((exact + (0 if bias is None else bias)).masked_fill(is_far, 12345))

    return multiply


@pytest.fixture
def linear(device, monkeypatch):
    def on_the_host(a, b, bias, out):
        problem = problem_of(a, b, bias, out, out.dtype, target_of(device))
        plan = consider(widened.SPEC, problem)
        assert (plan.problem, plan.restored) == (problem, ())
        config = dataclasses.replace(plan.config, kernel="stand_in")
        widened.SPEC.build(problem, config, out.device)(a, b, bias, out)
        return out

    def on_the_card(a, b, bias, out):
        if target_of(device).name != "sm_90":
            plain = {"a": a.format, "b": b.format, "m": len(out), "kernel": NAME}
            if not (support := sm.supports("matmul", target=device, **plain)):
                pytest.skip(support.reason)
        return sm.linear(a, b, bias, out=out, kernel=NAME)

    if device == "cpu":
        run_passes_on_the_host(monkeypatch)
        spec = dataclasses.replace(widened.SPEC, build=stand_in)
        monkeypatch.setitem(widened._PRODUCTS, "stand_in", spec)

    def run(a, b, bias=None, dtype=BF16):
        out = torch.full((a.shape[0], b.shape[0]), torch.nan, dtype=dtype, device=device)
        return (on_the_host if device == "cpu" else on_the_card)(a, b, bias, amid_nan(out))

    return run


def widen(a, device, monkeypatch):
    """The BF16 tokens, and which of them are flagged."""
    if device == "cpu":
        run_passes_on_the_host(monkeypatch)
    (m, k), padded = a.shape, a.shape[1] + -a.shape[1] % 32
    problem = problem_of(a, a, None, None, BF16, target_of(device))
    x, flags_at = widened_passes.build_widen(problem, padded, a.device)(a)
    spans = -(-k // 256)
    flags = x.view(torch.uint8).flatten().narrow(0, flags_at - x.data_ptr(), spans * m)
    assert not x[:m, k:].any()
    unit = 2.0**-widened_passes.LIFT if a.global_scale is None else 1
    return x[:m, :k].double() * unit, flags.view(spans, m).any(0)


@pytest.mark.parametrize("name", MICROSCALED)
def test_every_code_widens_exactly_under_every_scale(name, device, monkeypatch):
    element, side = MICROSCALED[name]
    codes = torch.arange(256).byte() if element == "e2m1" else finite_codes(element)
    scales = torch.arange(128 if name == "nvfp4" else 256).byte()
    q = make_microscaled(len(scales), 512, name)
    data = codes[torch.arange(q.data.shape[1]) % len(codes)].repeat(len(scales), 1)
    scale = scales[:, None].repeat(1, 512 // side).view(q.scale.dtype)
    a = sm.QTensor(data.view(q.data.dtype), scale, name, global_scale=1 if side == 16 else None)
    x, flags = widen(a.to(device), device, monkeypatch)
    exponents, is_nan = torch.arange(len(scales)) - 127, scales == scales[-1]
    is_far = ((exponents < -104) | (exponents > 16)) & ~is_nan & (name != "nvfp4")
    assert name == "nvfp4" or torch.equal(flags.cpu(), is_far)
    assert x.cpu()[is_nan].isnan().all()
    assert torch.equal(x.cpu().double()[~is_far & ~is_nan], values_of(a)[~is_far & ~is_nan])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(("mxfp8", layout) for layout in LAYOUTS if layout != "prepared"),
        ("mxfp4", "strided"),
        ("mxfp4", "turned"),
        ("nvfp4", "swizzled"),
        ("nvfp4", "turned_odd"),
    ],
)
def test_tokens_in_any_layout(name, layout, device, monkeypatch):
    for m, k in [
        (132, 288),
        (4, 1312),
        (8, 48),
        *[(3, 18)] * (layout in ("strided", "turned_odd")),
    ]:
        a = make_microscaled(m, k, name, device)
        x, flags = widen(LAYOUTS[layout](a), device, monkeypatch)
        global_scale = 1 if a.global_scale is None else a.global_scale.double()
        assert torch.equal(x.double() * global_scale, values_of(a))
        assert name == "nvfp4" or not flags.any()


@settings(max_examples=20)
@given(
    m=st.integers(1, 140),
    k=st.integers(1, 600),
    layout=st.sampled_from(["plain", "strided", "turned", "turned_odd"]),
)
def test_tokens_of_any_shape(m, k, layout, device, monkeypatch):
    a = make_microscaled(m, k, "mxfp8", device)
    x, flags = widen(LAYOUTS[layout](a), device, monkeypatch)
    assert torch.equal(x.double(), values_of(a))
    assert not flags.any()


@pytest.mark.parametrize("layout", ["plain", "turned"])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_only_a_far_block_that_is_not_zero_flags_its_token(name, layout, device, monkeypatch):
    a = make_microscaled(36, 544, name)
    data, scale = a.data.view(torch.uint8).view(36, 17, -1), a.scale.view(torch.uint8)
    minus_zero = 0x80 if name == "mxfp8" else 0x88
    data[:, 1], data[:, 16], scale[:, 1], scale[:, 16] = 0, minus_zero, 0, 254
    data[2, 1, -1], data[35, 16, 0], data[20, 16, 5] = 0x10, 1, 1
    _, flags = widen(LAYOUTS[layout](a.to(device)), device, monkeypatch)
    assert flags.nonzero().flatten().tolist() == [2, 20, 35]


def with_far_scales(a, b, tokens):
    """Those tokens' blocks have the extreme scales, and b's undo them or a's are zeros."""
    a_scale, b_scale = a.scale.view(torch.uint8), b.scale.view(torch.uint8)
    if b.global_scale is not None:
        a_scale[tokens] = a_scale[tokens] - 60
        return
    others = torch.ones(len(a_scale), dtype=torch.bool, device=a.device)
    others[tokens] = False
    width = 32 * a.data.shape[1] // a.shape[1]
    a.data.view(torch.uint8)[others, : 2 * width] = 0
    a_scale[:, 0], a_scale[:, 1], b_scale[:, 0], b_scale[:, 1] = 0, 240, 240, 0


@pytest.mark.parametrize(
    ("a_name", "a_layout", "b_name", "b_layout", "m", "k", "dtype"),
    [
        ("mxfp8", "plain", "mxfp8", "plain", 3, 576, BF16),
        ("mxfp8", "swizzled", "mxfp4", "prepared", 35, 288, FP32),
        ("mxfp4", "strided", "nvfp4", "prepared", 2, 288, FP32),
        ("mxfp8_e5m2", "plain", "mxfp8", "prepared", 16, 96, BF16),
        ("mxfp8", "turned", "mxfp8_e5m2", "turned", 132, 273, FP32),
        ("mxfp4", "turned", "mxfp4", "turned_odd", 128, 290, BF16),
    ],
)
def test_far_scales(a_name, a_layout, b_name, b_layout, m, k, dtype, linear, device):
    a, b = make_microscaled(m, k, a_name, device, 1), make_microscaled(272, k, b_name, device)
    with_far_scales(a, b, [0, m - 1])
    bias = None if b_name == "nvfp4" else amid_nan(make_tensor(272, device, dtype), 1, 2)
    y = linear(LAYOUTS[a_layout](a), LAYOUTS[b_layout](b), bias, dtype)
    assert_product(y, a, b, bias)
    assert_only_nan_around(y)


def test_nan_scales_reach_only_their_outputs(linear, device):
    a, b = (make_microscaled(rows, 96, "mxfp8", device, rows) for rows in (5, 48))
    with_far_scales(a, b, [0, 1])
    for q, row in ((a, 1), (a, 3), (b, 7)):
        q.data.view(torch.uint8)[row, 64:], q.scale.view(torch.uint8)[row, 2] = 0, 0xFF
    is_nan = torch.zeros(5, 48, dtype=torch.bool)
    is_nan[[1, 3]] = is_nan[:, 7] = True
    assert torch.equal(linear(a, b).isnan().cpu(), is_nan)


@pytest.mark.parametrize("m", [1, 17])
def test_nvfp4_s_global_scales(m, linear, device):
    a, b = (make_microscaled(rows, 288, "nvfp4", device, rows) for rows in (m, 48))
    bias = make_tensor(48, device)
    assert_product(linear(a.with_scale_layout("swizzled"), b, bias), a, b, bias)


def plan_on(target, **changes):
    call = {"a": "mxfp8", "b": "mxfp8", "m": 4096, "n": 4096, "k": 4096} | changes
    return sm.select_kernel("matmul", target=target, kernel=NAME, **call)


@pytest.mark.parametrize(("m", "targets"), [(16, "sm_80 sm_86 sm_89 sm_90"), (17, "sm_90")])
@pytest.mark.parametrize("pair", ["mxfp8 mxfp8", "mxfp8 mxfp4", "mxfp4 mxfp4", "nvfp4 nvfp4"])
def test_the_cards_on_which_it_is_chosen(pair, m, targets):
    call = dict(zip("ab", pair.split(), strict=True), m=m)
    chosen = [name for name in GPUS if sm.supports("matmul", target=name, **call).kernel == NAME]
    assert chosen == targets.split()


@pytest.mark.parametrize(
    ("target", "changes", "reason"),
    [
        ("sm_100", {"m": 1}, "is for cards with no block-scaled instruction, and sm_100 has one"),
        ("sm_89", {}, r"neither cuda_decode \(M is 4096.*nor cuda_tiled \(needs tma and wgmma"),
        ("sm_90", {"k": 48}, "K is 48"),
        ("sm_90", {"a": "nvfp4"}, "does not take a=nvfp4, b=mxfp8"),
        ("sm_90", {"layout": "input_gradient", "m": 127}, "128 or more to repay a transposing"),
    ],
)
def test_reasons(target, changes, reason):
    with pytest.raises(sm.NoKernelFoundError, match=reason):
        plan_on(target, **changes)


def test_a_token_that_starts_inside_a_block_is_refused():
    a, b = make_microscaled(4, 96, "mxfp8").narrow(1, 16, 64), make_microscaled(16, 64, "mxfp8")
    rejected = sm.explain("matmul", target="sm_90", a=a, b=b.T).rejected
    assert rejected[NAME].startswith("a starts at (0, 16)")


def test_the_config_names_each_step():
    assert str(plan_on("sm_90", m=1).config).startswith("a widened to BF16, then cuda_decode with")
    backward = plan_on("sm_90", layout="weight_gradient", k=17)
    assert "and b transposed into a copy, then cuda_tiled with tiles" in str(backward.config)
    assert (backward.instruction.family, backward.instruction.a) == ("wgmma", "bf16")
    assert backward.config in set(widened.SPEC.candidates(backward.problem))


def test_packed_operands_are_read_as_they_lie():
    a, b = (make_microscaled(rows, 64, "mxfp8") for rows in (16, 32))
    swizzled = [q.with_scale_layout("swizzled") for q in (a, b)]
    assert plan_on("sm_90", layout="prepared").restored == ()
    call = {"target": "sm_90", "kernel": NAME}
    assert sm.select_kernel("matmul", a=swizzled[0], b=swizzled[1].T, **call).restored == ("b",)
    assert sm.select_kernel("matmul", a=prepared(a), b=prepared(b).T, **call).restored == ("a",)


on_the_card = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@on_the_card
@pytest.mark.parametrize("layout", ["plain", "turned"])
def test_a_product_of_many_tiles(layout, linear):
    a, b = (make_microscaled(rows, 4128, "mxfp8", "cuda", rows) for rows in (2052, 4112))
    with_far_scales(a, b, [5, 1000, 2051])
    y = linear(*map(LAYOUTS[layout], (a, b)))
    assert_product(y, a, b)
    assert_same_bits(linear(*map(LAYOUTS[layout], (a, b))), y)


@on_the_card
def test_fp16_output_and_bias(linear):
    a, b = (make_microscaled(rows, 96, "mxfp4", "cuda", rows) for rows in (3, 48))
    with_far_scales(a, b, [1])
    bias = make_tensor(48, "cuda", FP16)
    assert_product(linear(a, b, bias, FP16), a, b, bias)


@on_the_card
@pytest.mark.parametrize("m", [3, 132])
def test_a_graph_flags_each_replay_afresh(m, linear):
    a, b = (make_microscaled(rows, 576, "mxfp8", "cuda", rows) for rows in (m, 272))
    linear(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [sm.linear(a, b, kernel=NAME) for _ in range(3)]  # they share one temporary
    for seed, tokens in enumerate([[0], [m - 1], []]):
        for part, new in zip(
            a._parts, make_microscaled(m, 576, "mxfp8", seed=seed)._parts, strict=True
        ):
            part.view(torch.uint8).copy_(new.view(torch.uint8))
        with_far_scales(a, b, tokens)
        graph.replay()
        for y in results:
            assert_product(y, a, b)


@on_the_card
def test_threads_on_their_own_streams(linear):
    b = make_microscaled(272, 576, "mxfp8", "cuda")
    tokens = [make_microscaled(3, 576, "mxfp8", "cuda", seed) for seed in range(3)]
    for index, a in enumerate(tokens):
        with_far_scales(a, b, [index])
    expected, results = [linear(a, b) for a in tokens], {}
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = [sm.linear(tokens[index], b, kernel=NAME) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    for index, y in enumerate(expected):
        assert_same_bits(torch.stack(results[index]), y.expand(50, -1, -1))
