"""register_kernel, select_kernel and explain."""

import itertools
import sys
from unittest import mock

import pytest
import torch

import scalemul as sm
from oracle import (
    GRANULARITIES,
    MICROSCALED,
    assert_product,
    block_format,
    make_tensor,
    make_weight,
)
from routes import FLOATS, K, N, amid_nan, with_parts
from scalemul._errors import KernelLoadError
from scalemul._ops import matmul_eager
from scalemul._selection.layout_names import LAYOUTS
from scalemul._selection.plan import build_launch
from scalemul._targets.table import GPUS

BUILT_IN = {
    "cuda_decode",
    "cuda_tiled",
    "cuda_tiled8",
    "cuda_widened",
    "torch_mm",
    "torch_scaled_mm_mx",
    "triton_scaled",
    "torch_scaled_mm",
    "triton",
    "triton_dequant",
    "reference",
}
CALL = {"a": "bf16", "b": "fp8_block", "m": 1, "n": N, "k": K}


def explain(**changes):
    return sm.explain("matmul", **{"target": "sm_90"} | CALL | changes)


@pytest.fixture
def _triton():
    pytest.importorskip("triton")


@pytest.fixture
def register(scratch_registry):
    """Registers a kernel that fills its output with 7."""

    def build(problem, config, device):
        return lambda a, b, bias, out: out.fill_(7)

    def register(name="sevens", **fields):
        signatures = [sm.format_signature(a="bf16", b="fp8_block")]
        defaults = {"op": "matmul", "signatures": signatures, "build": build}
        return sm.register_kernel(sm.KernelSpec(name=name, **defaults | fields))

    return register


@pytest.mark.usefixtures("_triton")
@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, "cuda_decode"),
        ({"a": "fp16", "out_dtype": torch.float32}, "cuda_decode"),
        ({"m": 17}, "cuda_tiled"),
        ({"m": 4096, "n": 131}, "cuda_tiled"),
        ({"k": 130}, "triton"),
        ({"a": "fp32"}, "triton"),
        ({"b": block_format(64, 64)}, "triton"),
        ({"b": "bf16"}, "torch_mm"),
        ({"b": "bf16", "out_dtype": torch.float32}, "triton"),
        ({"target": "gfx950"}, "triton"),
        ({"target": "cpu"}, "reference"),
        ({"target": torch.device("cpu"), "b": "bf16"}, "torch_mm"),
        ({"kernel": "reference"}, "reference"),
    ],
    ids=str,
)
def test_the_choice_needs_no_gpu(changes, kernel):
    choice = explain(**changes)
    assert choice.kernel == kernel
    assert set(choice.rejected) == BUILT_IN - {kernel}


@pytest.mark.usefixtures("_triton")
@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx950"])
def test_every_documented_pair_of_formats_resolves(target):
    blocks = [block_format(*block) for block in itertools.product([16, 32, 64, 128, 256], repeat=2)]
    for a, out_dtype, m in itertools.product(["bf16", "fp16", "fp32"], FLOATS, [1, 1000]):
        for b in (a, *blocks):
            choice = explain(target=target, a=a, b=b, m=m, out_dtype=out_dtype)
            assert target == "cpu" or choice.kernel != "reference"


@pytest.mark.usefixtures("_triton")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120", "gfx942", "gfx950"])
def test_every_pair_of_named_formats_has_a_gpu_kernel(target):
    names = [f"{family}_{each}" for family in ("fp8", "int8") for each in GRANULARITIES]
    for a, b, m in itertools.product(["bf16", *names], ["bf16", *names], [1, 1000]):
        plan = sm.select_kernel("matmul", **CALL | {"target": target, "a": a, "b": b, "m": m})
        assert plan.kernel != "reference", (a, b, m)


@pytest.mark.usefixtures("_triton")
@pytest.mark.parametrize("target", GPUS)
def test_every_microscaled_pair_has_a_gpu_kernel_and_is_native_where_an_instruction_scales(target):
    has_both = target in ("sm_100", "sm_103", "sm_120", "sm_121")
    names = ["bf16", "fp16", "fp8_group", *MICROSCALED]
    for a, b, layout, m in itertools.product(names, names, LAYOUTS, [1, 1024]):
        if a in MICROSCALED or b in MICROSCALED:
            call = {"target": target, "a": a, "b": b, "layout": layout, "m": m}
            answer = sm.supports("matmul", **call)
            assert answer.kernel not in (None, "reference"), call
            is_mx = a.startswith("mx") and b.startswith("mx")
            is_native = (has_both or target == "gfx950") if is_mx else has_both and a == b
            assert answer.native == is_native, call


@pytest.mark.gpu
def test_a_gpu_is_the_target_that_it_reports():
    card, target = torch.cuda.get_device_properties(0), explain(target="cuda:0").problem.target
    assert target.processors == card.multi_processor_count
    assert explain(target=None).problem.target == target
    if target.name == "sm_90":
        assert target.shared_memory == explain().problem.target.shared_memory
        assert [explain(target="cuda", m=m).kernel for m in (1, 70)] == [
            "cuda_decode",
            "cuda_tiled",
        ]


@pytest.mark.usefixtures("_triton")
def test_operands_bring_their_layout():
    x, w = make_tensor((2, 3, K)), make_weight(N, K)
    assert sm.explain("matmul", a=x, b=w.T).kernel == "reference"
    plan = sm.select_kernel("matmul", target="sm_90", a=x, b=w.T)
    assert plan.problem == explain(m=6).problem
    misaligned = with_parts(w, amid_nan(w.data, margin=3))
    choice = sm.explain("matmul", target="sm_90", a=x, b=misaligned.T)
    assert choice.kernel == "triton"
    assert "align" in choice.rejected["cuda_tiled"]


def test_an_explanation_prints_a_line_for_each_kernel():
    heading, *lines = str(explain(m=17)).splitlines()
    verdicts = dict(line.split(maxsplit=1) for line in lines)
    assert heading == "matmul(a=bf16, b=fp8_block), M=17 N=192 K=576, on sm_90"
    assert set(verdicts) == BUILT_IN
    assert verdicts["cuda_tiled"].startswith("chosen")
    assert "17" in verdicts["cuda_decode"]
    assert verdicts["torch_mm"] == "does not take a=bf16, b=fp8_block"
    assert verdicts["reference"] == "could run, but cuda_tiled ranks higher"
    assert explain(kernel="reference").rejected["cuda_tiled"].endswith("reference was asked for")


def test_a_new_kernel_takes_over_calls_that_were_already_planned(register):
    x, w = make_tensor((3, K)), make_weight(N, K)
    assert_product(sm.linear(x, w), x, w)
    register()
    assert (sm.linear(x, w) == 7).all()
    assert_product(sm.linear(x, w, kernel="reference"), x, w)
    assert_product(sm.linear(x.half(), w), x.half(), w)


def test_priority_decides_and_then_the_order_of_registering(register):
    register("last resort", priority=-1)
    assert explain(target="cpu").kernel == "reference"
    register("first")
    register("second")
    assert explain().kernel == "first"


def test_one_reason_serves_selection_explain_and_the_error(register):
    register(rejects=lambda problem: f"M is {problem.m}, which is odd" if problem.m % 2 else None)
    x, w = make_tensor((3, K)), make_weight(N, K)
    assert (sm.linear(x[:2], w) == 7).all()
    assert_product(sm.linear(x, w), x, w)
    assert sm.explain("matmul", a=x, b=w.T).rejected["sevens"] == "M is 3, which is odd"
    with pytest.raises(sm.NoKernelFoundError, match="sevens: M is 3, which is odd"):
        sm.linear(x, w, kernel="sevens")


def test_a_kernel_is_built_once_for_a_call_and_never_for_a_query(register):
    builds = []

    def build(problem, config, device):
        builds.append((problem.m, problem.n, problem.k, problem.bias_dtype, config, device.type))
        return lambda a, b, bias, out: out.fill_(len(a))

    register(build=build, configure=lambda problem: f"tiles for {problem.m}")
    assert sm.select_kernel("matmul", **CALL).config == explain().config == "tiles for 1"
    for seed in range(3):
        y = sm.linear(make_tensor((2, 3, K)), make_weight(N, K, seed=seed), torch.zeros(N))
        assert (y == 6).all()
    assert builds == [(6, N, K, torch.float32, "tiles for 6", "cpu")]


def test_a_spec_keeps_its_own_copy_of_the_signatures(register):
    signatures = [sm.format_signature(a="bf16", b="fp8_block")]
    register(signatures=signatures)
    signatures.clear()
    assert explain().kernel == "sevens"


def test_the_cache_of_calls_is_bounded(monkeypatch, scratch_registry):
    monkeypatch.setattr("scalemul._ops.call_cache.MAX_CACHED_PLANS", 4)
    w = make_weight(16, 16)
    for m in range(1, 12):
        x = make_tensor((m, 16))
        assert_product(sm.linear(x, w), x, w)
        assert 1 <= len(matmul_eager._calls) <= 4


def test_a_kernel_that_cannot_load_warns_once_and_is_passed_over(register, device):
    def build(problem, config, device):
        raise KernelLoadError("its library is missing")

    register("broken", build=build)
    xs, w = [make_tensor((m, K), device) for m in (13, 70)], make_weight(N, K, device)
    with pytest.raises(sm.NoKernelFoundError, match="broken: could not load: its library"):
        sm.linear(xs[0], w, kernel="broken")
    with pytest.warns(RuntimeWarning, match="cannot load broken.*library is missing") as caught:
        ys = [sm.linear(x, w) for x in xs]
    assert len([warning for warning in caught if "scalemul" in str(warning.message)]) == 1
    for x, y in zip(xs, ys, strict=True):
        assert_product(y, x, w)
    rejected = sm.explain("matmul", a=xs[0], b=w.T).rejected
    assert rejected["broken"] == "could not load: its library is missing"
    assert explain(target="meta").kernel == "broken"  # another target may yet load it


@pytest.mark.usefixtures("_triton", "scratch_registry")
def test_the_tuned_kernels_give_way_without_cuda_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delitem(sys.modules, "scalemul._kernels.cuda.driver", raising=False)
    monkeypatch.setattr("scalemul._kernels.triton.compiler.loaded", mock.MagicMock())
    with pytest.warns(RuntimeWarning, match="cuda-bindings is missing") as caught:
        build_launch(explain().problem, None, torch.device("cuda", 0))
    build_launch(
        explain(m=70).problem, None, torch.device("cuda", 0)
    )  # a warning would be an error
    assert len([warning for warning in caught if "scalemul" in str(warning.message)]) == 2
    choice = explain()
    assert choice.kernel == "triton"
    for name in ("cuda_decode", "cuda_tiled"):
        assert choice.rejected[name].startswith("could not load: cuda-bindings is missing")


def test_a_bias_and_an_out_count_in_the_choice():
    x, dense, w = make_tensor((4, K)), make_tensor((N, K)), make_weight(N, K)
    assert sm.explain("matmul", a=x, b=dense.T).kernel == "torch_mm"
    assert sm.explain("matmul", a=x, b=dense.T, bias=torch.zeros(N)).kernel == "reference"
    choice = sm.explain("matmul", target="sm_90", a=x, b=w.T, out=x.new_empty(N, 4).T)
    assert choice.rejected["cuda_decode"].startswith("out has a stride of 4")
    with pytest.raises(sm.FormatError, match="bias is given beside formats"):
        explain(bias=torch.zeros(N))


def test_a_gpu_target_needs_its_sizes():
    with pytest.raises(sm.FormatError, match="processors is 0"):
        sm.Target("mine", "cuda")


def test_bf16_goes_to_the_reference_on_a_card_without_it():
    turing = sm.Target("sm_75", "cuda", 40, 64 * 1024)
    assert explain(target=turing).rejected["triton"] == "needs BF16, which sm_75 lacks"
    assert explain(target=turing, a="fp16").kernel == "triton"


def test_a_plugin_is_told_where_a_shard_starts():
    shard = make_weight(384, K).narrow(0, 192, 192).narrow(1, 16, 64)
    problem = sm.select_kernel("matmul", a=make_tensor((4, 64)), b=shard.T).problem
    assert (problem.b.block_offset, problem.b.strides, problem.b.alignment) == (
        (64, 16),
        (K, 1),
        16,
    )
