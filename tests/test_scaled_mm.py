"""The torch_scaled_mm kernel: its gates, what it hands to torch, and its results on a GPU."""

import pytest
import torch

import scalemul as sm
from oracle import (
    GRANULARITIES,
    assert_product,
    assert_same_bits,
    block_format,
    make_tensor,
    make_weight,
    values_of,
)
from routes import amid_nan, assert_only_nan_around, with_parts
from scalemul._kernels.cublas_fp8 import SPEC
from scalemul._ops.matmul_problem import problem_of
from scalemul._selection.plan import consider

KINDS = ["tensor-tensor", "row-row", "row-tensor", "tensor-row", "group-group", "group-block"]
every_kind = pytest.mark.parametrize("kind", KINDS)
M, N, K = 36, 208, 464  # N and K end inside a block
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def operands(kind, device="cpu", m=M, n=N, k=K, elements=("e4m3", "e4m3")):
    return [
        make_weight(rows, k, device, block=GRANULARITIES[name], seed=rows, element=element)
        for rows, name, element in zip((m, n), kind.split("-"), elements, strict=True)
    ]


def reason(kind, target="sm_90", *, a=None, b=None, bias=None, out=None, dtype=BF16, **sizes):
    x, w = operands(kind, **sizes)
    target = sm.Target(target) if isinstance(target, str) else target
    problem = problem_of(a(x) if a else x, b(w) if b else w, bias, out, dtype, target)
    verdict = consider(SPEC, problem)
    return verdict if isinstance(verdict, str) else None


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("tensor", "sm_89 sm_90 sm_100 sm_103 sm_120 sm_121 gfx942"),
        ("row", "sm_89 sm_90 sm_100 gfx942"),
        ("group", "sm_90"),
    ],
)
def test_the_cards_that_it_takes(kind, targets):
    names = "cpu sm_80 sm_86 sm_89 sm_90 sm_100 sm_103 sm_120 sm_121 gfx942 gfx950"
    call = {"a": f"fp8_{kind}", "b": f"fp8_{kind}", "kernel": SPEC.name}
    found = [name for name in names.split() if sm.supports("matmul", target=name, **call)]
    assert found == targets.split()


@pytest.mark.parametrize(
    ("kind", "name", "library", "old", "enough", "expected"),
    [
        ("tensor-tensor", "sm_89", "cublaslt", "12.1.2", "12.1.3", "needs cuBLASLt 12.1.3 or"),
        ("group-block", "sm_90", "cuda", "12.8", "12.9", "needs CUDA 12.9 or later, not 12.8"),
        ("group-group", "sm_90", "cublaslt", "12.8.4", "13.0", "needs cuBLASLt 12.9 or"),
        ("row-row", "sm_90", "cuda", "12.8", "12.9", "b is e5m2, and it needs e4m3"),
    ],
)
def test_both_sides_of_a_version(kind, name, library, old, enough, expected):
    mixed = "e4m3", "e5m2"
    assert reason(kind, sm.Target(name, **{library: enough}), elements=mixed) is None
    assert reason(kind, sm.Target(name, **{library: old}), elements=mixed).startswith(expected)


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("tensor-tensor", {"elements": ("e5m2", "e5m2")}, "does not take"),
        ("tensor-tensor", {"elements": ("e4m3fnuz",) * 2}, "needs e4m3fnuz, which sm_90 lacks"),
        ("tensor-tensor", {"k": 72}, "K is 72"),
        ("tensor-tensor", {"n": 24}, "N is 24"),
        ("group-group", {"m": 6}, "M is 6"),
        ("group-block", {"k": 640}, "K is 640, which is 5 scale blocks"),
        ("group-block", {"b": lambda w: w.narrow(0, 16, 32)}, "b starts at (16, 0)"),
        ("row-row", {"a": lambda x: with_parts(x, amid_nan(x.data, 8))}, "a's rows are 8-byte"),
        ("row-row", {"b": lambda w: with_parts(w, w.data.T.contiguous().T)}, "b has a stride of"),
        ("row-row", {"b": lambda w: with_parts(w, w.data[:1].expand(N, K))}, "b's rows overlap"),
        ("row-row", {"out": torch.empty(M, N + 4, dtype=BF16)[:, :N]}, "out's rows are 8-byte"),
        ("row-row", {"out": torch.empty(M, 2**26, device="meta")[:, :N]}, "out spans"),
        ("row-row", {"bias": torch.empty(N)}, "the bias is torch.float32"),
        ("row-row", {"bias": torch.empty(N), "dtype": FP32}, "the output is torch.float32"),
        ("tensor-tensor", {"dtype": FP16}, "its sums on sm_90 can be off by 1e-3"),
        ("row-row", {"target": "sm_100", "dtype": FP16}, "the output is torch.float16"),
        ("row-row", {"target": "sm_89", "elements": ("e4m3", "e5m2")}, "b is e5m2"),
        ("row-row", {"target": "sm_89", "b": lambda w: with_parts(w, amid_nan(w.data))}, "there"),
    ],
)
def test_what_torch_refuses_or_misreads_is_rejected(kind, changes, expected):
    assert reason(kind) is None
    assert reason(kind, **changes).startswith(expected)


def by_address(x, w, x_scale, w_scale, bias, *, out_dtype, use_fast_accum, out):
    """Reads the scales and the bias as cuBLASLt does: from an aligned address, with no strides."""
    assert not use_fast_accum
    assert all(t is None or t.data_ptr() % 16 == 0 for t in (x_scale, w_scale, bias))
    assert x.stride(0) >= x.shape[1]
    assert out.stride(0) >= out.shape[1]
    values = []
    for data, scale in ((x, x_scale), (w.T, w_scale.T)):
        rows, columns = scale.shape
        is_by_row = rows == len(data)
        strides = (1, rows) if is_by_row else (-(-columns // 4) * 4, 1)
        assert scale.numel() == 1 or scale.stride() == strides
        block = (1 if is_by_row else 128 if columns > 1 else None, 128 if columns > 1 else None)
        read = scale.as_strided(scale.shape, strides)
        values.append(values_of(sm.QTensor(data, read, block_format(*block))))
    assert x_scale.numel() == w_scale.numel() == 1 or len(x_scale) == len(x)
    out.copy_(values[0] @ values[1].T + (0 if bias is None else bias.as_strided((N,), (1,))))


def launch(x, w, bias, out):
    problem = problem_of(x, w, bias, out, out.dtype, sm.Target("sm_90"))
    SPEC.build(problem, None, out.device)(x, w, bias, out)
    return out


@every_kind
@pytest.mark.parametrize("margin", [0, 1])
def test_scales_and_bias_reach_torch_as_it_reads_them(kind, margin, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", by_address)
    x, w = (with_parts(q, scale=amid_nan(q.scale, margin, 1 + margin)) for q in operands(kind))
    bias = amid_nan(make_tensor(N), margin, 1 + margin)
    assert_product(launch(x, w, bias, torch.empty(M, N, dtype=BF16)), x, w, bias)


def test_a_lone_row_gets_its_leading_dimension(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", by_address)
    x, w = operands("row-row", m=1)
    x = with_parts(x, x.data.view(K, 1).T)
    assert_product(launch(x, w, None, torch.empty(N, 1).T), x, w)


@pytest.mark.parametrize("kind", ["tensor-tensor", "row-row", "group-group", "group-block"])
def test_scales_that_lie_right_are_not_copied(kind, monkeypatch):
    passed = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *arguments, **_: passed.extend(arguments))
    x, w = (
        q if name == "block" else with_parts(q, scale=q.scale.T.contiguous().T)
        for q, name in zip(operands(kind), kind.split("-"), strict=True)
    )
    launch(x, w, None, torch.empty(M, N))
    assert [t.data_ptr() for t in passed[2:4]] == [x.scale.data_ptr(), w.scale.data_ptr()]


def linear(x, w, bias=None, **options):
    try:
        return sm.linear(x, w, bias, kernel=SPEC.name, **options)
    except sm.NoKernelFoundError as error:
        if torch.cuda.get_device_capability() == (9, 0) and "or later" not in str(error):
            raise
        pytest.skip(error.rejected[SPEC.name])


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize(
    "elements", [("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3")], ids=str
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_claim(kind, elements, has_bias):
    x, w = operands(kind, "cuda", elements=elements)
    bias = make_tensor(N, "cuda") if has_bias else None
    assert_product(linear(x, w, bias), x, w, bias)


@pytest.mark.gpu
@every_kind
def test_shapes(kind):
    shapes = [(4, 16, 400), (300, 4096, 1024), (8, 144, 4096)]
    shapes += [(1, 16, 16), (3, 48, 80), (129, 272, 640)] * (not kind.startswith("group"))
    shapes += [(4, 16, 16), (12, 48, 128), (132, 272, 656)] * (kind == "group-group")
    for m, n, k in shapes:
        x, w = operands(kind, "cuda", m, n, k)
        assert_product(linear(x, w), x, w)


@pytest.mark.gpu
@every_kind
def test_views(kind):
    x, w = (
        with_parts(q, amid_nan(q.data), amid_nan(q.scale, 1, 2)) for q in operands(kind, "cuda")
    )
    bias, out = amid_nan(make_tensor(N, "cuda"), 1, 2), amid_nan(make_tensor((M, N), "cuda"))
    assert_product(linear(x, w, bias, out=out), x, w, bias)
    assert_only_nan_around(out)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("m", [4, 256])
def test_a_long_positive_sum_does_not_drift(kind, m):
    x, w = (
        with_parts(q, (q.data.view(torch.uint8) & 0x7F).view(q.data.dtype))
        for q in operands(kind, "cuda", m, 256, 16384)
    )
    y = linear(x, w)
    assert_product(y, x, w)
    assert_same_bits(linear(x, w), y)


@pytest.mark.gpu
@every_kind
def test_a_bias_is_added_before_rounding(kind):
    x, w = (
        with_parts(q, torch.ones_like(q.data, dtype=BF16).to(q.data.dtype), q.scale * 0 + scale)
        for q, scale in zip(operands(kind, "cuda", k=512), (1, 1 + 2**-9), strict=True)
    )
    y = linear(x, w, torch.full((N,), -512, dtype=BF16, device="cuda"))
    assert y.unique().tolist() == [1]  # BF16 has no 513


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["row-row", "row-tensor", "group-group", "group-block"])
def test_a_nan_stays_in_its_row(kind):
    x, w = operands(kind, "cuda")
    data, scale = x.data.clone(), x.scale.clone()
    data.view(torch.uint8)[5, 0], scale[5, 0] = 0x7F, torch.nan
    y, others = linear(with_parts(x, data, scale), w), torch.arange(M) != 5
    assert not y[5].isfinite().any()
    assert_same_bits(y[others], linear(x, w)[others])
