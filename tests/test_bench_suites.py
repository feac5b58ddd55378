"""`scalemul bench` on 8-bit activations, the quantizers and whole suites, on small shapes."""

import json
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ModuleSpec

import pytest
import torch

import scalemul as sm
from benching import moved_bytes, results, runner
from scalemul._cli import main
from scalemul._ops import act as act_choice
from scalemul._tools.bench import quantizers, redraw, suites, timing, trials
from scalemul._tools.bench.products import ahead, lineup
from scalemul._tools.bench.products.peers import DeepGemm

M, N, K = 3, 256, 256
SMALL = ["bench", "--device", "cpu", "--shape", f"{N}x{K}", "--tokens", str(M)]
BLOCK_PRODUCT = "--act fp8_group --product-only"


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 2)


@pytest.fixture
def run(capfd):
    return runner(capfd, SMALL)


@pytest.fixture
def deep_gemm(monkeypatch):
    """A stand-in that insists on the layouts which the real one would otherwise make itself."""
    module = types.ModuleType("deep_gemm")
    module.__spec__, module.pdl = ModuleSpec("deep_gemm", None), []

    def fp8_gemm_nt(a, b, d, c=None, recipe=(1, 128, 128)):
        is_wgrad = recipe == (1, 1, 128)
        for _, scale in (a, b) if is_wgrad else (a,):
            assert scale.stride() == (1, len(scale) + -len(scale) % 4)
        assert (d.dtype, c is d) == ((torch.float32, True) if is_wgrad else (torch.bfloat16, False))
        x, w = sm.QTensor(*a, "fp8_group"), sm.QTensor(*b, "fp8_group" if is_wgrad else "fp8_block")
        (d.add_ if is_wgrad else d.copy_)(x.dequantize() @ w.dequantize().T)

    module.fp8_gemm_nt, module.set_pdl = fp8_gemm_nt, module.pdl.append
    module.get_mn_major_tma_aligned_tensor = lambda scale: scale
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    monkeypatch.setattr(DeepGemm, "why_absent", lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("format", "scales", "output_bytes"), [("fp8_block", 4, 2), ("fp8_group", 2 * N, 8)]
)
def test_deepgemm_runs_both_ways_on_ready_scales(run, deep_gemm, format, scales, output_bytes):
    found = results(run(f"--format {format} {BLOCK_PRODUCT}"))
    theirs, ours = found["deepgemm"], found["scalemul"]
    assert {theirs["kernel"], *theirs["set_aside"]} == {"PDL off", "PDL on"}
    assert all(isinstance(us, float) for us in theirs["set_aside"].values())
    assert set(deep_gemm.pdl) == {False, True}
    assert ours["ratios"]["deepgemm"] == theirs["us"] / ours["us"]
    operands = (M + N) * K + 4 * (2 * M + scales)
    assert moved_bytes(ours) == operands + 2 * M * N
    assert moved_bytes(theirs) == operands + output_bytes * M * N


@pytest.mark.parametrize("format", ["fp8_block", "fp8_group"])
def test_a_rival_that_reuses_its_output_is_also_timed_spaced(run, deep_gemm, format):
    spaced = results(run(f"--format {format} {BLOCK_PRODUCT} --spaced"))["deepgemm"]["spaced"]
    assert (spaced["status"], *map(type, spaced["set_aside"].values())) == ("ok", float)


def test_deepgemm_enters_only_its_own_kind_of_run(run, deep_gemm):
    for options in ("", "--act fp8_group", "--act fp8_row --product-only"):
        assert "deepgemm" not in run(options)["contenders"]


def test_a_rival_that_faults_the_device_ahead_sits_out_only_that_case(run, deep_gemm, monkeypatch):
    call_each_way = ahead._Product._call_each_way

    def faulting(trial):
        if trial.names == ["deepgemm"] and trial.size[0] == M:
            raise RuntimeError("an illegal memory access")
        return call_each_way(trial)

    monkeypatch.setattr(ahead._Product, "_call_each_way", faulting)
    monkeypatch.setattr(trials, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    faulted, sound = (case["results"] for case in run(f"5 {BLOCK_PRODUCT} --jobs 2")["cases"])
    assert faulted["deepgemm"]["reason"] == "RuntimeError: an illegal memory access"
    assert faulted["scalemul"]["status"] == sound["deepgemm"]["status"] == "ok"


def test_a_rival_that_failed_to_compile_ahead_is_not_tried_again(run, deep_gemm, monkeypatch):
    class Pool(ThreadPoolExecutor):
        def submit(self, *call):
            return super().submit(*pickle.loads(pickle.dumps(call)))

    monkeypatch.setattr(trials, "ProcessPoolExecutor", lambda *_: Pool(1))
    deep_gemm.fp8_gemm_nt = lambda *_: 1 / 0
    found = results(run(f"{BLOCK_PRODUCT} --jobs 2"))
    assert found["deepgemm"]["reason"].startswith("ZeroDivisionError")
    assert (deep_gemm.pdl, found["scalemul"]["status"]) == ([False, True], "ok")


@pytest.mark.parametrize(
    ("act", "format", "rival"),
    [
        ("fp8_row", "fp8_row", "scaled_mm"),
        ("fp8_tensor", "fp8_tensor", "scaled_mm"),
        ("fp8_row", "fp8_tensor", "scaled_mm"),
        ("int8_row", "int8_tensor", "int_mm"),
        ("int8_group", "fp8_row", None),
    ],
)
def test_a_pair_of_formats_meets_pytorchs_product_for_it(run, act, format, rival):
    found = results(run(f"--act {act} --format {format} --product-only"))
    assert set(found["scalemul"]["ratios"]) == {"pytorch_bf16", rival} - {None}
    assert (found["scalemul"]["act"], found["pytorch_bf16"].get("act")) == (act, None)


def test_scaled_mm_gets_block_scales_as_cublas_wants_them(run, monkeypatch):
    def scaled_mm(a, b, scale_a, scale_b, out_dtype, use_fast_accum):
        assert (len(a), scale_a.stride(), scale_b.stride()) == (4, (1, 4), (1, 4))
        assert (b.stride(), use_fast_accum) == ((1, K), False)
        x, w = sm.QTensor(a, scale_a, "fp8_group"), sm.QTensor(b.T, scale_b.T, "fp8_block")
        return (x.dequantize() @ w.dequantize().T).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    assert results(run(BLOCK_PRODUCT))["scaled_mm"]["status"] == "ok"


@pytest.mark.parametrize(("act", "ran"), [("auto", None), ("fp8_tensor",) * 2, ("int8_group",) * 2])
def test_quantizing_inside_the_call_starts_from_bf16(run, act, ran):
    report = run(f"--act {act}")
    ours = results(report)["scalemul"]
    assert (report["act"], report["product_only"], ours.get("act")) == (act, False, ran)
    assert moved_bytes(ours) == N * K + 16 + 2 * M * (N + K)


@pytest.mark.usefixtures("scratch_registry")
def test_auto_is_held_to_the_format_that_it_chose(run, monkeypatch):
    group = sm.TensorFormat("e4m3", sm.ScaleFormat((1, 128)))
    monkeypatch.setattr(act_choice, "faster_format", lambda problem: group)
    monkeypatch.setattr(act_choice, "_why_no_kernel_gains", lambda *_: None)
    assert results(run("--act auto --tokens 5", base=SMALL[:-2]))["scalemul"]["act"] == "fp8_group"


def test_every_suite_goes_into_one_file_and_one_summary(capfd, tmp_path):
    saved, chart = tmp_path / "all.json", tmp_path / "all.svg"
    options = ["--suite", "all", "--quantizer-shape", "300x200", "--save", saved, "--plot", chart]
    assert main([*SMALL, *map(str, options)]) == 0
    printed, report = capfd.readouterr().out, json.loads(saved.read_text())
    runs = report["runs"]
    assert {name.split()[0] for name in runs} == set(suites.SUITES) - {
        "quantizers",
        "attention",
        "peers",
    }
    assert len(report["attention"]["cases"]) == printed.count("  decode:") == 3
    assert sum(name.startswith("weight-only") for name in runs) == 8
    assert [c["contender"] for c in runs["aiter"]["summary"]] == [
        "scalemul",
        "scalemul:preshuffled",
    ]
    summary = printed.partition("== summary ==")[2]
    assert [run["format"] for name, run in runs.items() if name.startswith("pairs")] == [
        "mxfp8",
        "mxfp4",
        "mxfp4",
        "nvfp4",
    ]
    older = "fp8_row x fp8_row", "act=auto", "aiter, preshuffled", "fp8_group, both"
    for words in (*older, "BF16 x nvfp4", "mxfp8 x mxfp4", "as stored", "scalemul on fp8_block"):
        assert words in summary
        assert words in chart.read_text()
    redraw(saved)
    assert capfd.readouterr().out == printed


def test_a_forced_kernel_joins_the_suites_that_it_takes(run, scratch_registry):
    def launch(a, b, bias, out):
        out.copy_(a.dequantize() @ b.dequantize().T)

    signatures = [sm.format_signature(a="fp8_row", b="fp8_row")]
    sm.register_kernel(
        sm.KernelSpec(name="mine", op="matmul", signatures=signatures, build=lambda *_: launch)
    )
    runs = run("--suite row --suite int8 --kernel mine")["runs"]
    assert ["scalemul:mine" in results(each) for each in runs.values()] == [True, False]


def test_quantizers_are_charged_for_one_read_and_what_they_write(run):
    report = run("--suite quantizers --quantizer-shape 128x256")["quantizers"]
    found, size = report["results"], 128 * 256
    assert moved_bytes(found["fp8_group"]) == 3 * size + 4 * 256
    assert moved_bytes(found["fp8_group, both"]) == 4 * size + 8 * 256
    assert report["copy_tb_per_s"] * report["copy_us"] * 1e6 == pytest.approx(4 * size)
    tensor = found["fp8_tensor"]
    assert tensor["share_of_copy"] == pytest.approx(tensor["tb_per_s"] / report["copy_tb_per_s"])
    assert tensor["share_with_rereads"] == pytest.approx(tensor["share_of_copy"] * 5 / 3, 1e-3)
    assert "share_with_rereads" not in found["fp8_tensor, static"]


@pytest.mark.parametrize("part", ["data", "scale"])
def test_a_quantizer_with_one_wrong_bit_gets_no_time(run, monkeypatch, part):
    def spoilt(t):
        pair = sm.quantize(t, "fp8_group", dim=(-1, -2))
        bits = getattr(pair[1], part).view(torch.uint8 if part == "data" else torch.int32)
        bits[-1, -1] ^= 1
        return pair

    monkeypatch.setattr(quantizers, "VARIANTS", [quantizers.Variant("fp8_group", (-1, -2))])
    monkeypatch.setattr(quantizers.Variant, "call", lambda *_: spoilt)
    report = run("--suite quantizers --quantizer-shape 130x400", code=1)
    (result,) = report["quantizers"]["results"].values()
    assert (result["status"], "us" in result) == ("wrong", False)


@pytest.mark.gpu
def test_suites_are_checked_and_timed_on_a_gpu(run, monkeypatch):
    monkeypatch.setattr(lineup, "PEERS", [])
    monkeypatch.setattr(quantizers, "VARIANTS", quantizers.VARIANTS[:3])
    options = "--suite row auto aiter quantizers --shape 4096x2048 --quantizer-shape 4096x4096"
    report = run(f"{options} --tokens 320 --jobs 1", base=["bench"])
    parts = [*map(results, report["runs"].values()), report["quantizers"]["results"]]
    ours = [r for part in parts for name, r in part.items() if name != "scaled_mm"]
    assert [result["status"] for result in ours] == ["ok"] * 10
    assert "reference" not in {result.get("kernel") for result in ours}
