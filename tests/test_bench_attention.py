"""`scalemul bench --suite attention`, on tiny cases."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import scalemul as sm
from benching import moved_bytes, results, runner
from scalemul._cli import main
from scalemul._selection.registry import kernels_for
from scalemul._tools.bench import figures, redraw, timing, trials
from scalemul._tools.bench.attention import attending, cases, moving, sdpa
from scalemul._tools.device import device_name

BASE = ["bench", "--suite", "attention", "--device", "cpu"]
DECODE = "--case decode:2x20:64 --format bf16"


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)


@pytest.fixture
def run(capfd):
    return runner(capfd, BASE)


def test_every_kind_is_printed_saved_and_redrawn(capfd, tmp_path):
    names = ["ragged:3x20:64", "extend:2x3x20:64", "prefill:2x9:64", "rope:20:64", "merge:5"]
    assert main([*BASE, "--case", *names, "--save", str(tmp_path / "report.json")]) == 0
    printed, report = capfd.readouterr().out, json.loads((tmp_path / "report.json").read_text())
    assert [case["name"] for case in report["cases"]] == names
    assert report["cases"][0]["ours"] == ["bf16", "fp8_row", "fp8_tensor"]
    for case in report["cases"]:
        found = case["results"]
        for name in case["ours"]:
            rival = "flash" if "flash" in found else f"copy:{name}"
            ratio = found[rival]["us"] / found[name]["us"]
            assert found[name]["ratios"] == {rival: ratio, "fastest": ratio}
            assert f"{found[rival]['us']:.1f} {ratio:5.2f}" in printed
        if "flash" in found:  # each way was right, and the fastest counts
            others = found["flash"]["set_aside"].values()
            assert [type(us) for us in others] == [float] * 3
    assert "cuDNN refuses, efficient refuses" in printed
    redraw(tmp_path / "report.json")
    assert capfd.readouterr().out == printed


def test_rates_count_each_byte_once_and_the_unmasked_scores(run, monkeypatch):
    monkeypatch.setitem(figures.PEAK_RATES, device_name(torch.device("cpu")), (1e9, 1e15, 0))
    ours = results(run("--case extend:2x3x20:64 --format fp8_row"))["fp8_row"]
    assert moved_bytes(ours) == 2 * 6 * 32 * 128 + 2 * 40 * 8 * 68
    assert ours["tflop_per_s"] * ours["us"] * 1e6 == pytest.approx(4 * 64 * 32 * 2 * (18 + 19 + 20))
    assert ours["share_of_limit"] == pytest.approx(ours["tb_per_s"] * 1e3)


@pytest.mark.parametrize("format", cases.CACHES)
def test_rope_is_held_against_a_copy_of_its_own_bytes(format):
    case, cpu = cases.Sizing("rope", queries=32), torch.device("cpu")
    way = moving.rope_way(case, format, cpu)
    (given,) = way.copies
    moved = sum(t.nbytes for t in (*way.call(given), *given.values()))
    scales = 2 * 32 * 4 * (format == "fp8_tensor")  # which all share their memory
    assert 2 * moving.copy_way(case, format, cpu).copies[0].nbytes == moved - scales


def test_a_ragged_batch_has_as_many_keys_as_the_even_one():
    lengths = cases.Sizing("ragged", 64, 1, 4096).lengths
    assert sum(lengths) == 64 * 4096
    assert 0 < min(lengths) < 512 < 8192 < max(lengths)


def test_the_ratio_is_against_the_fastest_backend(run, monkeypatch):
    monkeypatch.setitem(sdpa.BACKENDS, "cuDNN", sdpa.SDPBackend.MATH)
    found = results(run(DECODE))
    fastest = min(found[name]["us"] for name in ("flash", "cuDNN"))
    assert found["bf16"]["ratios"]["fastest"] == fastest / found["bf16"]["us"]


def test_a_wrong_rival_gets_no_time_and_fails_nothing(run, monkeypatch):
    monkeypatch.setattr(sdpa, "_masking", lambda *_: {"is_causal": True})
    found = results(run("--case extend:1x3x20:64 --format bf16"))
    assert (found["flash"]["status"], found["bf16"]["ratios"]) == ("wrong", {})


def test_a_lost_key_is_noticed(run, monkeypatch):
    def short(q, k, v, table, lengths, **options):
        return sm.paged_attention(q, k, v, table, lengths - 1, **options)

    monkeypatch.setattr(attending, "paged_attention", short)
    ours = results(run(DECODE, code=1))["bf16"]
    assert (ours["status"], "us" in ours) == ("wrong", False)


def test_a_cache_that_is_not_written_is_noticed(run, monkeypatch):
    def once(positions, q, k, cos_sin, **rest):
        monkeypatch.setattr(moving, "rope", lambda p, q, k, cos_sin, **_: sm.rope(p, q, k, cos_sin))
        return sm.rope(positions, q, k, cos_sin, **rest)

    monkeypatch.setattr(moving, "rope", once)
    assert results(run("--case rope:5 --format fp8_row", code=1))["fp8_row"]["status"] == "wrong"


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize("jobs", [1, 2])
def test_each_registered_kernel_is_timed_and_may_fail_alone(run, monkeypatch, jobs):
    reference, calls = kernels_for("paged_attention")[-1], []

    def broken(*_):
        calls.append(1)
        raise RuntimeError("broken")

    for name, priority, build in (
        ("first", 150, reference.build),
        ("second", 140, reference.build),
        ("third", 130, lambda *_: broken),
    ):
        fields = {"op": reference.op, "signatures": reference.signatures, "priority": priority}
        sm.register_kernel(sm.KernelSpec(name=name, build=build, **fields))
    monkeypatch.setattr(trials, "_pool", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(trials, "_in_time", lambda trial: trial.run())
    (case,) = run(f"{DECODE} --jobs {jobs}", code=1)["cases"]
    assert case["ours"] == ["bf16", "bf16:second", "bf16:third"]
    assert [case["results"][name].get("kernel") for name in case["ours"]] == [
        "first",
        "second",
        None,
    ]
    assert "broken" in case["results"]["bf16:third"]["reason"]
    assert len(calls) == 1


def test_the_cases_before_a_fault_stand(run, monkeypatch):
    monkeypatch.setattr(moving, "copy_way", None)
    report = run(f"{DECODE} --case merge:2", code=1)
    assert (len(report["cases"]), report["stopped"][:9]) == (1, "TypeError")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--case decode:8192", "expected one of decode:SEQUENCESxLENGTH"),
        ("--case decode:0x8", "case is 'decode:0x8'"),
        ("--case encode:1x8", "case is 'encode:1x8'"),
        ("--case extend:1x9x8", "expected from 2 to 8 queries"),
        ("--case prefill:1x8:96", "96"),
        ("--case decode:100000x10000000", "needs about"),
        ("--format mxfp4", "expected a cache's: bf16, fp8_row, fp8_tensor"),
        ("--save missing/report.json", "a folder that exists"),
    ],
)
def test_bad_requests_are_refused_before_any_work(capfd, options, message):
    assert main([*BASE, *options.split()]) == 1
    printed = capfd.readouterr()
    assert (printed.out, message in printed.err) == ("", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--tokens 4", "takes no --tokens"), (f"--suite row {DECODE}", "alone")],
)
def test_arguments_of_other_suites_are_refused(capfd, options, message):
    with pytest.raises(SystemExit):
        main([*BASE, *options.split()])
    assert message in capfd.readouterr().err


@pytest.mark.gpu
def test_it_checks_and_times_on_a_gpu(run):
    names = "decode:8x4096 extend:2x64x4096 prefill:2x1024 rope:4096 merge:4096"
    report = run(f"--case {names} --format fp8_row --jobs 1", base=BASE[:3])
    for case in report["cases"]:
        for name in case["ours"]:
            assert case["results"][name]["kernel"] != "reference"
            assert case["results"][name]["ratios"]["fastest"] > 0
