"""The expert suites of `scalemul bench`, on small layers."""

import json
import pickle
import statistics
import sys
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import pytest
import torch

from benching import moved_bytes, results, runner
from grouped_peers import deep_gemm_module, humming_modules
from scalemul._cli import main
from scalemul._formats.tensor_format import as_format
from scalemul._tools.bench import figures, redraw, timing, trials
from scalemul._tools.bench.case import DeviceFaultError, traced
from scalemul._tools.bench.experts import ahead, grouped, layers, routers, workload
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.products.peers import DeepGemm, Humming
from scalemul._tools.device import device_name

CPU = torch.device("cpu")
E, TOP_K, H, INNER, M = 6, 2, 256, 128, 3
BASE = ["bench", "--device", "cpu", "--suite"]
SMALL = [*BASE, "experts", "--layer", f"{E}x{TOP_K}x{H}x{INNER}"]
ONE = f"--tokens {M} --routing even"


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)


@pytest.fixture
def run(capfd):
    return runner(capfd, SMALL)


@pytest.fixture
def deep_gemm(monkeypatch):
    """Installs the stand-ins for both peers."""
    for module in (*humming_modules(), deep_gemm_module()):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    for peer in (Humming, DeepGemm):
        monkeypatch.setattr(peer, "why_absent", lambda *_: None)
    return module


@pytest.fixture
def threads_for_processes(monkeypatch):
    """Gives the pools that were started."""
    pools = []

    class Pool(ThreadPoolExecutor):
        def submit(self, _, trial):
            future = super().submit(pickle.loads(pickle.dumps(trial)).run)
            future.exception()  # one at a time, since threads share a stand-in's settings
            return future

    monkeypatch.setattr(trials, "_pool", lambda: pools.append(Pool(1)) or pools[-1])
    return pools


def outcomes(result):
    return {result["kernel"]: result["us"], **result.get("set_aside", {})}


def both_ways(*forms):
    return {f"{form}, PDL {state}" for form in forms for state in ("off", "on")}


def test_each_precision_meets_the_faster_of_its_peers(run, deep_gemm, monkeypatch):
    monkeypatch.setattr(workload, "cold_turns", lambda *_: 3)  # which takes a second copy
    found = results(run(ONE))
    us = {name: result["us"] for name, result in found.items()}
    for name, forms in [
        ("humming", both_ways("indexed", "contiguous")),
        ("humming_a8", both_ways("indexed", "contiguous")),
        ("deepgemm", both_ways("masked", "contiguous", "contiguous by 64")),
        ("eager_bf16", {"bmm", "sum"}),
    ]:
        assert {way for way, time in outcomes(found[name]).items() if time > 0} == forms
    for ours, peers in ("scalemul", ["humming"]), ("scalemul+act", ["humming_a8", "deepgemm"]):
        expected = {rival: us[rival] / us[ours] for rival in (*peers, "eager_bf16")}
        faster = min(us[peer] for peer in peers) / us[ours]
        assert found[ours]["ratios"] == expected | {"faster_peer": faster}


@pytest.mark.parametrize(
    ("format", "peers"), [("mxfp4", {"humming"}), ("nvfp4", {"humming"}), ("bf16", set())]
)
def test_other_formats_have_16_bit_activations_only(run, deep_gemm, format, peers):
    found = results(run(f"{ONE} --format {format} --against int8_row"))
    assert set(found) == {"scalemul", "scalemul/int8_row", "eager_bf16", *peers}
    assert {result["status"] for result in found.values()} == {"ok"}
    assert "scalemul/int8_row" in found["scalemul"]["ratios"]


def test_shares_count_the_active_experts(run, monkeypatch):
    monkeypatch.setitem(figures.PEAK_RATES, device_name(CPU), (1e12, 1e6, 2e6))
    found = results(run("--tokens 1 --routing skewed --no-peers"))
    ours, with_act = found["scalemul"], found["scalemul+act"]
    weights, flop = TOP_K * (3 * H * INNER + 4 * 6), TOP_K * 6 * H * INNER
    assert moved_bytes(ours) == weights + 4 * H
    assert moved_bytes(found["eager_bf16"]) == TOP_K * 6 * H * INNER + 4 * H
    assert ours["share_of_memory"] == pytest.approx(weights / ours["us"] / 1e6)
    assert ours["share_of_limit"] == pytest.approx(flop / ours["us"])
    assert with_act["share_of_limit"] == pytest.approx(flop / with_act["us"] / 2)


def test_the_summary_pools_cases_and_a_saved_report_prints_the_same(deep_gemm, capfd, tmp_path):
    saved = tmp_path / "experts.json"
    assert main([*SMALL, "--tokens", "2", "257", "--save", str(saved)]) == 0
    printed, report = capfd.readouterr().out, json.loads(saved.read_text())
    means = {(mean["ours"], mean["against"]): mean["bands"] for mean in report["summary"]}

    def ratios(tokens, names, rival):
        cases = [case["results"] for case in report["cases"] if case["tokens"] == tokens]
        return [found[name]["ratios"][rival] for found in cases for name in names]

    peer = means["moe, either precision", "the faster peer"]
    eager = means["moe, act for FP8 at M>256", "eager BF16"]
    for band, expected in [
        (peer["M<=256"], ratios(2, ["scalemul", "scalemul+act"], "faster_peer")),
        (eager["M<=256"], ratios(2, ["scalemul"], "eager_bf16")),
        (eager["M>256"], ratios(257, ["scalemul+act"], "eager_bf16")),
    ]:
        assert band["ratio"] == pytest.approx(statistics.geometric_mean(expected))
        assert (band["worst"], band["cases"]) == (min(expected), len(expected))
    redraw(saved)
    assert capfd.readouterr().out == printed


@pytest.mark.parametrize("routing", ["even", "skewed"])
def test_tokens_choose_distinct_experts_by_their_routing(routing):
    layer = Layer(64, 2, 8, 8, as_format("bf16"))
    ids, again = (workload.Workload(layer, 8000, routing, None, CPU).turns[0].ids for _ in "ab")
    assert torch.equal(ids, again)
    assert (ids[:, 0] != ids[:, 1]).all()
    counts = ids[:, 0].bincount(minlength=64).sort(descending=True).values
    chances = 1 / torch.arange(1, 65) if routing == "skewed" else torch.ones(64)
    torch.testing.assert_close(counts / 8000, chances / chances.sum(), atol=0.015, rtol=0)


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_no_weight_is_read_twice_within_200_mb(tokens, monkeypatch):
    turns_for, size = workload.cold_turns, 4_700_000
    monkeypatch.setattr(workload, "cold_turns", lambda n, _: turns_for(n, torch.device("cuda")))
    work = workload.Workload(Layer(20, 4, 8, 8, as_format("bf16")), tokens, "skewed", size, CPU)
    read = [(copy, expert) for copy, ids in work.turns for expert in ids.unique().tolist()]
    assert len(set(read)) == len(read) == work.active * len(work.turns) >= 200e6 / size
    assert (
        len({tuple(ids.unique(return_counts=True)[1].sort()[0].tolist()) for _, ids in work.turns})
        == 1
    )


def test_a_form_that_fails_or_is_wrong_leaves_the_others(run, deep_gemm, threads_for_processes):
    calls, right = [], deep_gemm.m_grouped_fp8_gemm_nt_contiguous

    def refuses(*arguments):
        calls.append(arguments)
        raise KeyError("no tile")

    def spoils_down_by_64(a, b, d, owners):
        right(a, b, d, owners)
        d *= 2 if b[0].shape[2] == INNER and owners[64] >= 0 else 1

    deep_gemm.m_grouped_fp8_gemm_nt_masked = refuses
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous = spoils_down_by_64
    theirs = results(run(f"{ONE} --jobs 2"))["deepgemm"]
    reason = outcomes(theirs)["masked, PDL on"]
    assert reason.startswith("KeyError: 'no tile' [tests/test_bench_experts.py:")
    assert reason.endswith('raise KeyError("no tile")]')
    assert outcomes(theirs)["contiguous by 64, PDL on"].startswith("wrong result")
    assert theirs["kernel"] in both_ways("contiguous")
    assert (len(calls), len(threads_for_processes)) == (2, 2)  # only in the trial


@pytest.mark.parametrize(
    ("error", "words"), [(DeviceFaultError, "illegal address"), (BrokenExecutor, "crashed")]
)
def test_a_form_that_costs_its_process_is_not_timed(
    run, deep_gemm, threads_for_processes, monkeypatch, error, words
):
    call_each_way = ahead._call_each_way

    def faulting(trial, faults):
        if trial.form == "masked":
            faults["masked, PDL off"] = traced(RuntimeError("illegal address"))
            raise error
        call_each_way(trial, faults)

    monkeypatch.setattr(ahead, "_call_each_way", faulting)
    tried = outcomes(results(run(f"{ONE} --jobs 2"))["deepgemm"])
    assert words in tried.pop("masked")
    assert (set(tried), len(threads_for_processes)) == (
        both_ways("contiguous", "contiguous by 64"),
        3,
    )


def test_a_fault_on_the_device_names_its_cause_and_keeps_the_cases_so_far(
    deep_gemm, monkeypatch, capfd, tmp_path
):
    right, saved = deep_gemm.m_grouped_fp8_gemm_nt_masked, tmp_path / "experts.json"

    def faults_on_many_rows(a, b, d, masked_m, expected_m):
        if expected_m > 1:
            printed.append(capfd.readouterr().out)
            monkeypatch.setattr("scalemul._tools.bench.case._wait", lambda device: 1 / 0)
        right(a, b, d, masked_m, expected_m)

    printed = []
    deep_gemm.m_grouped_fp8_gemm_nt_masked = faults_on_many_rows
    assert main([*SMALL, *ONE.split(), "--tokens", "9", "--save", str(saved)]) == 1
    report = json.loads(saved.read_text())
    assert [case["tokens"] for case in report["cases"]] == [M]
    assert "moe, act=fp8_group" in printed[0]  # before the second case began
    assert "DeepGEMM: masked, PDL off left the device unusable" in report["stopped"]


def test_a_wrong_layer_gets_no_time(run, monkeypatch):
    moe = layers.moe

    def swapped(x, gate_up, down, weights, ids, **options):
        return moe(x, gate_up, down, weights.flip(1), ids, **options)

    monkeypatch.setattr(layers, "moe", swapped)
    found = results(run(f"{ONE} --no-peers", code=1))
    assert [(r["status"], "us" in r) for r in found.values()] == [
        ("wrong", False),
        ("wrong", False),
        ("ok", True),
    ]


OPS = [*BASE, "expert-ops", "--layer", "16x2x128x64", "--tokens", "40"]


def test_the_ops_meet_pytorchs(run):
    cases = run("", base=OPS)["cases"]
    assert {case["op"]: [*case["results"]["scalemul"]["ratios"]] for case in cases} == {
        "grouped_linear": ["grouped_mm"],
        "grouped_linear_k": ["grouped_mm"],
        "route": ["eager"],
        "route, grouped": ["eager"],
    }
    assert cases[0]["results"]["scalemul/quantized"]["status"] == "ok"


def test_wrong_ops_get_no_time(run, monkeypatch):
    multiply, route = grouped.grouped_linear, routers.route

    def shifted(x, w, offsets, **options):
        return multiply(x, w, (offsets + 1).clamp(max=offsets[-1]), **options)

    monkeypatch.setattr(grouped, "grouped_linear", shifted)
    monkeypatch.setattr(routers, "route", lambda logits, *a, **k: route(-logits, *a, **k))
    cases = run("", base=OPS, code=1)["cases"]
    assert [case["results"]["scalemul"]["status"] for case in cases] == ["wrong"] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("experts row", "each run alone"),
        ("experts --shape 8x8", "takes no --shape"),
        ("row --layer 2x1x8x8", "--layer needs --suite experts"),
        ("experts --layer 2x1x8", "expected four sizes"),
        ("experts --layer 2x3x8x8", "has a top-k of 3; expected at most its 2 experts"),
        ("experts --layer 2x1x8x7:mxfp4", "expected an even number"),
        ("experts --layer 2x1x8x8:fp7", "format is 'fp7'"),
        ("experts --layer 99999x1x99999x99999", "needs about"),
        ("experts --kernel none", "kernel is 'none'"),
        ("expert-ops --against mxfp4", "expected --suite experts"),
    ],
)
def test_bad_arguments_are_refused(options, words, capfd):
    try:
        code = main([*BASE, *options.split()])
    except SystemExit as stop:
        code = stop.code
    assert code
    assert words in capfd.readouterr().err


@pytest.mark.gpu
def test_the_layer_is_checked_and_timed_on_a_gpu(run):
    options = "--suite experts --layer 32x4x1024x1024 --tokens 2 --routing even --no-peers --jobs 1"
    (case,) = run(options, base=["bench"])["cases"]
    assert [result["status"] for result in case["results"].values()] == ["ok"] * 3
    assert "reference" not in {result["kernel"] for result in case["results"].values()}
    assert case["turns"] * case["active_experts"] * 3 * 1024 * 1024 > 199e6
