"""The torch_scaled_mm_mx kernel: its gates, what it hands to torch, and its results on a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import scalemul as sm
from host_cuda import run_passes_on_the_host
from oracle import assert_product, make_microscaled, make_tensor, values_of
from routes import amid_nan, with_parts
from scalemul._kernels.cublas_mx import SPEC
from scalemul._ops.matmul_problem import problem_of
from scalemul._selection.layout_names import LAYOUTS
from scalemul._selection.plan import consider
from scalemul._targets.table import GPUS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
M, N, K = 132, 144, 160  # each ends inside a tile of scales
CALL = {"a": "mxfp8", "b": "mxfp8", "m": 256, "n": 256, "k": 256}
SCALED_MM = torch._scaled_mm


def operands(layout="forward", device="cpu", m=M, n=N, k=K, names=("mxfp8", "mxfp8")):
    made = (
        make_microscaled(rows, k, name, device, rows)
        for rows, name in zip((m, n), names, strict=True)
    )
    return [
        q if along_k else with_parts(q, q.data.T.contiguous().T, q.scale.T.contiguous().T)
        for q, along_k in zip(made, LAYOUTS[layout], strict=True)
    ]


def supports(target, **changes):
    return sm.supports("matmul", target=target, kernel=SPEC.name, **CALL | changes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cards_on_which_it_is_chosen(layout):
    names = ["cpu", "sm_130", *GPUS]
    kernels = [sm.explain("matmul", target=name, layout=layout, **CALL).kernel for name in names]
    chosen = [name for name, kernel in zip(names, kernels, strict=True) if kernel == SPEC.name]
    assert chosen == ["sm_100", "sm_103", "sm_120", "sm_121"]
    assert supports("sm_90", layout=layout).reason.endswith("for MXFP8, not sm_90")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["sm_100", "sm_103", "sm_120", "sm_121"])
@pytest.mark.parametrize("old", ["12.9.1.4", "13.6", "13.6.0.1"])
def test_both_sides_of_the_backward_gate(old, name, layout):
    for enough in ("13.6.0.2", "13.6.1", "13.10"):
        assert supports(sm.Target(name, cublaslt=enough), layout=layout)
    explained = sm.explain("matmul", target=sm.Target(name, cublaslt=old), layout=layout, **CALL)
    if layout == "forward" or name in ("sm_100", "sm_103"):
        assert explained.kernel == SPEC.name
    else:
        where = f"for the {layout.replace('_', ' ')} layout on {name}"
        assert f"needs cuBLASLt 13.6.0.2 or later, not {old}, {where}" in str(explained)


@pytest.mark.parametrize(
    ("name", "library", "old", "enough", "reason"),
    [
        ("sm_100", "cublaslt", "12.6.4", "12.8.0", "needs cuBLASLt 12.8 or later, not 12.6.4"),
        ("sm_120", "cublaslt", "0", "12.8.4", "cuBLASLt is not installed"),
        ("sm_100", "cuda", "12.6", "12.8", "needs CUDA 12.8 or later, not 12.6"),
        ("sm_121", "cuda", "12.8", "12.9", "needs CUDA 12.9 or later, not 12.8"),
    ],
)
def test_both_sides_of_the_first_versions(name, library, old, enough, reason):
    assert supports(sm.Target(name, **{library: enough}))
    assert supports(sm.Target(name, **{library: old})).reason == f"{SPEC.name}: {reason}"


def verdict(*, a=None, b=None, bias=None, out=None, dtype=BF16, **described):
    x, w = operands(**described)
    x, w = a(x) if a else x, b(w) if b else w
    return consider(SPEC, problem_of(x, w, bias, out, dtype, sm.Target("sm_100")))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"names": ("mxfp8_e5m2",) * 2}, "does not take"),
        ({"names": ("mxfp4",) * 2}, "does not take"),
        ({"names": ("nvfp4",) * 2}, "does not take"),
        ({"k": 48}, "K is 48"),
        ({"k": 17, "layout": "weight_gradient"}, "K is 17"),
        ({"n": 24}, "N is 24"),
        ({"m": 127, "layout": "input_gradient"}, "b is contiguous along N, and M is 127"),
        (dict.fromkeys("ab", lambda q: q.narrow(1, 16, 64)), "a starts at (0, 16)"),
        ({"a": lambda x: with_parts(x, amid_nan(x.data, 8))}, "a's rows are 8-byte"),
        ({"b": lambda w: with_parts(w, amid_nan(w.data, step=2))}, "b has a stride of 2"),
        ({"b": lambda w: with_parts(w, w.data[:1].expand(N, K))}, "b's rows overlap"),
        ({"out": torch.empty(N, M, dtype=BF16).T}, "out has a stride of"),
        ({"bias": torch.empty(N)}, "the bias is torch.float32"),
        ({"bias": torch.empty(N), "dtype": FP32}, "the output is torch.float32"),
    ],
)
def test_what_torch_refuses_or_misreads_is_rejected(changes, expected):
    assert verdict(**changes).startswith(expected)


def as_cublas_would(x, w, x_scale, w_scale, bias, *, out_dtype, use_fast_accum, out):
    """Runs torch's own checks for a CUDA device, and then reads the scales by their address."""
    given = x, w, x_scale, w_scale, bias
    with FakeTensorMode():
        fakes = [
            t
            if t is None
            else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")
            for t in given
        ]
        assert SCALED_MM(*fakes, out_dtype=out_dtype).shape == out.shape
    assert not use_fast_accum
    assert all(t is None or t.data_ptr() % 16 == 0 for t in given)
    values = []
    for data, scale in ((x, x_scale), (w.T, w_scale)):
        r, c = torch.arange(len(data))[:, None], torch.arange(data.shape[1] // 32)
        at = 512 * (r // 128 * -(-len(c) // 4) + c // 4) + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        linear = scale.view(torch.uint8).as_strided((scale.numel(),), (1,))[at]
        name = "mxfp8_e5m2" if data.dtype == torch.float8_e5m2 else "mxfp8"
        values.append(values_of(sm.QTensor(data, linear, name)))
    out.copy_(values[0] @ values[1].T + (0 if bias is None else bias.as_strided((N,), (1,))))


def test_torch_s_checks_refuse_a_backward_layout():
    """Which is why such an operand is copied."""
    x, w = (q.with_scale_layout("swizzled") for q in operands("input_gradient"))
    options = {"out_dtype": BF16, "use_fast_accum": False, "out": None}
    with pytest.raises(RuntimeError, match="col_major"):
        as_cublas_would(x.data, w.data.T, x.scale, w.scale, None, **options)


def launch(x, w, bias, out):
    plan = consider(SPEC, problem_of(x, w, bias, out, out.dtype, sm.Target("sm_120")))
    assert plan.restored == ()
    SPEC.build(plan.problem, plan.config, out.device)(x, w, bias, out)
    return plan


@pytest.mark.parametrize("scale_layout", ["linear", "swizzled"])
@pytest.mark.parametrize(
    ("layout", "m"), [("forward", 1), ("forward", 17), *((layout, M) for layout in LAYOUTS)]
)
def test_the_arguments_are_those_that_torch_takes(layout, m, scale_layout, monkeypatch):
    if layout != "forward":
        run_passes_on_the_host(monkeypatch)
    monkeypatch.setattr(torch, "_scaled_mm", as_cublas_would)
    x, w = operands(layout, m=m, names=("mxfp8_e5m2" if m == 17 else "mxfp8", "mxfp8"))
    bias, out = amid_nan(make_tensor(N), 1, 2), torch.empty(m, N, dtype=BF16)
    launch(x.with_scale_layout(scale_layout), w.with_scale_layout(scale_layout), bias, out)
    assert_product(out, x, w, bias)


def test_only_linear_scales_are_copied(monkeypatch):
    passed = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *arguments, **_: passed.extend(arguments))
    x, w = operands()
    w = w.with_scale_layout("swizzled")
    plan = launch(x, w, None, torch.empty(M, N))
    assert str(plan.config) == "a's scales swizzled into a copy"
    assert [passed[i].data_ptr() for i in (0, 1, 3)] == [t.data_ptr() for t in (x.data, *w._held)]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("names", ["mxfp8 mxfp8", "mxfp8 mxfp8_e5m2", "mxfp8_e5m2 mxfp8"])
def test_every_claim(names, layout):
    if not (support := supports("cuda", layout=layout)):
        pytest.skip(support.reason)
    for m in [M, *[1, 17] * (layout == "forward")]:
        x, w = operands(layout, "cuda", m, names=names.split())
        for dtype in (BF16, FP16, FP32):
            bias = None if dtype == FP32 else make_tensor(N, "cuda", dtype)
            assert_product(sm.linear(x, w, bias, out_dtype=dtype, kernel=SPEC.name), x, w, bias)
