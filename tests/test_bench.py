"""`scalemul bench`, end to end on small shapes. No test depends on how long anything takes."""

import ctypes
import json
import os
import sys

import pytest
import torch

import scalemul as sm
from scalemul._cli import main
from scalemul._tools.bench import redraw, settings, timing
from scalemul._tools.bench.accuracy import CONTRACT, Oracle, WrongResultError
from scalemul._tools.bench.products import figures, lineup, losses, measure
from scalemul._tools.bench.products.peers import Humming, Peer

SMALL = ["bench", "--device", "cpu", "--shape", "256x128", "--tokens", "1", "32"]
H100 = "NVIDIA H100 80GB HBM3"


def product(x, w):
    return (x.float() @ w.dequantize().T).to(x.dtype)


class Rival(Peer):
    """A peer that runs anywhere. Each of its `ways` is a function of x and w."""

    name, label, module = "rival", "Rival", "json"

    def __init__(self, **ways):
        self.ways = ways

    def why_absent(self, format, device):
        return None

    def calls(self, weight, x):
        return {name: lambda w, way=way: way(x, w) for name, way in self.ways.items()}


@pytest.fixture(autouse=True)
def peers(monkeypatch):
    """Starts empty, so that what is installed does not matter."""
    monkeypatch.setattr(lineup, "PEERS", [])
    return lineup.PEERS


@pytest.fixture
def add_kernel(scratch_registry):
    def add(multiply, **fields):
        def launch(a, b, bias, out):
            out.copy_(multiply(a, b))

        signatures = [sm.format_signature(a="bf16", b="fp8_block")]
        spec = sm.KernelSpec(
            name="mine", op="matmul", signatures=signatures, build=lambda *_: launch, **fields
        )
        sm.register_kernel(spec)

    return add


@pytest.fixture
def run(capfd):
    def run(*options, base=SMALL, code=0):
        assert main([*base, *map(str, options), "--json"]) == code
        return json.loads(capfd.readouterr().out)

    return run


def results_of(report, name):
    return [case["results"][name] for case in report["cases"]]


def test_the_report_covers_every_case(run):
    report = run("--shape", "192x576", "256x128", "--tokens", 1024, 1)
    assert (report["version"], report["clock"], report["stopped"]) == (1, "wall", None)
    assert report["libraries"]["torch"] == torch.__version__
    assert [(case["n"], case["k"], case["m"]) for case in report["cases"]] == [
        (n, k, m) for n, k in ((256, 128), (192, 576)) for m in (1, 32, 1024)
    ]
    for case in report["cases"]:
        ours, dense = case["results"]["scalemul"], case["results"]["pytorch_bf16"]
        assert (ours["kernel"], ours["share_of_limit"]) == ("reference", None)
        assert 0 < ours["error"] <= CONTRACT
        assert ours["ratios"] == {"pytorch_bf16": pytest.approx(dense["us"] / ours["us"])}
        assert ("host_us" in ours) == ("host_us" in dense) == (case is report["cases"][0])
    (comparison,) = report["summary"]
    assert list(comparison["bands"]) == ["decode", "batch", "prefill"]


def test_each_contender_is_charged_for_its_own_bytes(run):
    results = run()["cases"][1]["results"]
    moved = {name: result["tb_per_s"] * result["us"] * 1e6 for name, result in results.items()}
    x_and_y, elements = 2 * 32 * (128 + 256), 256 * 128
    assert moved == pytest.approx(
        {"scalemul": x_and_y + elements + 2 * 4, "pytorch_bf16": x_and_y + 2 * elements}
    )


def test_tables_go_to_stdout_and_progress_to_stderr(capfd):
    assert main([*SMALL, "--kernel", "reference"]) == 0
    out, err = capfd.readouterr()
    for words in ("TFLOP/s", "PyTorch BF16", "reference forced", "decode M=1", "worst", "F.linear"):
        assert words in out
    assert "0/2" in err
    assert "0/2" not in out


def test_a_forced_kernel_has_its_own_ratios_and_may_sit_out(run, add_kernel):
    add_kernel(product, priority=-1, rejects=lambda p: "too many tokens" if p.m > 1 else None)
    report = run("--kernel", "mine", "--tokens", 2)
    timed, *skipped = results_of(report, "scalemul:mine")
    assert (timed["kernel"], list(timed["ratios"])) == ("mine", ["pytorch_bf16"])
    assert skipped == [{"status": "skipped", "reason": "mine: too many tokens"}] * 2
    assert {result["kernel"] for result in results_of(report, "scalemul")} == {"reference"}
    (band,) = report["summary"][1]["bands"].values()
    assert (band["cases"], band["of"]) == (1, 2)


def test_our_wrong_result_gets_no_time_and_fails_the_run(capfd, add_kernel, tmp_path):
    add_kernel(lambda x, w: product(x, w) * 1.01)
    assert main([*SMALL, "--json", "--plot", str(tmp_path / "chart.png")]) == 1
    out, err = capfd.readouterr()
    report = json.loads(out)
    assert [(r["status"], "us" in r) for r in results_of(report, "scalemul")] == [
        ("wrong", False)
    ] * 2
    assert report["summary"] == []
    assert "scalemul on 256x128, M=1: wrong result" in err


def test_a_result_that_goes_wrong_while_timed_gets_no_time(run, peers):
    factors = iter([1])
    peers.append(Rival(racy=lambda x, w: product(x, w) * next(factors, 2)))
    assert results_of(run(), "rival")[0]["status"] == "wrong"


def test_a_failing_peer_is_reported_and_the_run_goes_on(run, peers):
    def picky(x, w):
        if len(x) == 1:
            raise ValueError("needs\nmore tokens")
        return product(x, w)

    peers.append(Rival(picky=picky))
    failed, timed = results_of(run(), "rival")
    assert failed == {"status": "failed", "reason": "ValueError: needs more tokens"}
    assert timed["status"] == "ok"


def test_a_peer_that_cannot_load_the_weight_is_reported_once(capfd, peers):
    peers.append(Rival(plain=product))
    peers[0].load = lambda w, tokens: 1 / 0
    assert main(SMALL) == 0
    assert "Rival on 256x128, M=1 and 1 more: ZeroDivisionError" in capfd.readouterr().out


def test_a_peer_that_cannot_be_imported_is_reported(run, peers):
    peers.append(Rival(plain=product))
    peers[0].module = "json.missing"
    assert run()["contenders"]["rival"]["absent"].startswith("failed to import: ModuleNotFound")


def test_an_absent_peer_is_named(capfd, peers, monkeypatch):
    monkeypatch.setitem(sys.modules, "humming", None)
    peers.append(Humming())
    assert main(SMALL) == 0
    assert "Humming: not installed (pip install humming-kernels)" in capfd.readouterr().out


def test_a_peer_counts_at_its_fastest_right_way(run, peers, monkeypatch):
    def clock(samplers):  # for scalemul, BF16, "slow" and "fast"
        for sample in samplers:
            sample()
        return [9.0, 8.0, 7.0, 6.0][: len(samplers)]

    monkeypatch.setattr(timing, "interleaved_medians", clock)
    peers.append(Rival(slow=product, wrong=lambda x, w: -product(x, w), fast=product))
    results = run()["cases"][0]["results"]
    assert (results["rival"]["kernel"], results["rival"]["set_aside"]["slow"]) == ("fast", 7)
    assert results["rival"]["set_aside"]["wrong"].startswith("wrong result")
    assert results["scalemul"]["ratios"] == {"pytorch_bf16": 8 / 9, "rival": 6 / 9}


@pytest.mark.skipif(os.name != "posix", reason="prints through the C library")
def test_a_peers_chatter_stays_out_of_the_json(capfd, peers):
    def noisy(x, w):
        print("from Python")
        os.write(1, b"from a compiler\n")
        ctypes.CDLL(None).printf(b"from C")
        return product(x, w)

    peers.append(Rival(noisy=noisy))
    assert main([*SMALL, "--json"]) == 0
    out, err = capfd.readouterr()
    assert len(json.loads(out)["cases"]) == 2
    assert all(words in err for words in ("from Python", "from a compiler", "from C"))


def test_a_device_fault_keeps_the_cases_so_far(run, monkeypatch):
    time_case = measure.time_case

    def faulty(x, *rest):
        if len(x) > 1:
            raise RuntimeError("an illegal memory access")
        return time_case(x, *rest)

    monkeypatch.setattr(measure, "time_case", faulty)
    report = run(code=1)
    assert [case["m"] for case in report["cases"]] == [1]
    assert report["stopped"] == "RuntimeError: an illegal memory access"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format fp7", "expected a TensorFormat or one of"),
        ("--format bf16", "has no scales"),
        ("--kernel fastest", "kernel is 'fastest'; expected one of"),
        ("--kernel triton", "needs a GPU"),
        ("--device gpu", "expected one of "),
        ("--device meta", "expected one of "),
        ("--shape 40000000x40000000", "needs about"),
        ("--tokens 1000000000000", "needs about"),
        ("--act fp7", "act is 'fp7'"),
        ("--act bf16", "act is bf16, which has no scales"),
        ("--act fp8_tensor --invariant", "whose rows share a scale"),
        ("--act auto --product-only", "expected a format"),
        ("--suite fastest", "suite is 'fastest'; expected one of block"),
        ("--suite all --kernel cuda_tiled", "cuda_tiled"),
        ("--suite aiter --kernel reference", "expected another suite"),
        ("--suite quantizers --quantizer-shape 40000000x40000000", "needs about"),
        ("--save missing/report.json", "a folder that exists"),
        ("--plot chart.txt", ".png, .svg, .pdf"),
        ("--plot missing/chart.png", "a folder that exists"),
        ("--plot folder.png", "can be written"),
    ],
)
def test_bad_requests_are_refused_before_any_work(capfd, monkeypatch, tmp_path, options, message):
    monkeypatch.delattr(measure, "quantize")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.png").mkdir()
    assert main([*SMALL, *options.split()]) == 1
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_without_a_gpu_the_cpu_is_offered(capfd, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench"]) == 1
    assert "--device cpu" in capfd.readouterr().err


def test_a_missing_matplotlib_is_found_before_the_run(capfd, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main([*SMALL, "--plot", str(tmp_path / "chart.png")]) == 1
    out, err = capfd.readouterr()
    assert out == ""
    assert "pip install matplotlib" in err


def test_a_saved_report_is_redrawn(run, capfd, peers, tmp_path):
    peers.append(Rival(plain=product))
    report = run("--kernel", "reference", "--plot", tmp_path / "first.png")
    (tmp_path / "saved.json").write_text(json.dumps(report))
    redraw(tmp_path / "saved.json", tmp_path / "second.png")
    assert f"{report['summary'][0]['worst']['ratio']:.2f} at 256x128" in capfd.readouterr().out
    first, second = ((tmp_path / name).read_bytes() for name in ("first.png", "second.png"))
    assert first.startswith(b"\x89PNG")
    assert first == second


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", "{}", '{"version": 0}', '{"version": 1}', '{"version": 1, "runs": 1}'),
        '{"version": 1, "suite": "other"}',
        pytest.param("[" * 100_000, id="nested"),
    ],
)
def test_other_files_are_not_redrawn(tmp_path, text):
    (tmp_path / "saved.json").write_text(text)
    with pytest.raises(sm.ScalemulError, match=r"saved\.json"):
        redraw(tmp_path / "saved.json")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y.mul_(1.01), "relative error"),
        (lambda y: y[-1, -1].add_(y.std() / 2), "far off in 1 of"),
        (lambda y: y[1].fill_(torch.nan), "NaN"),  # a row outside the sample
        (lambda y: y.t_(), "shape"),
    ],
)
def test_the_oracle_catches_faults(spoil, message):
    torch.manual_seed(0)
    x, w = torch.randn(1000, 256).bfloat16(), sm.quantize(torch.randn(384, 256), "fp8_block")
    oracle, right, wrong = Oracle(x, w), product(x, w), product(x, w)
    assert oracle.check(right, CONTRACT) < CONTRACT
    assert right.isnan().all()
    spoil(wrong)
    with pytest.raises(WrongResultError, match=message):
        oracle.check(wrong, CONTRACT)


@pytest.mark.parametrize(
    ("m", "us", "act", "device", "share"),
    [
        (1, 11.0, {}, H100, 0.5005),
        (4096, 200.0, {}, H100, 0.8421),
        (4096, 100.0, {"act": "fp8_group"}, H100, 0.9312),
        (1, 11.0, {}, "NVIDIA H100 PCIe", None),
    ],
)
def test_the_limit_is_memory_or_arithmetic_on_a_known_card(m, us, act, device, share):
    result = {"status": "ok", "us": us} | act
    figures.add_rates({"m": m, "n": 4096, "k": 4096, "results": {"a": result}}, "a", 2**24, device)
    assert result["share_of_limit"] == pytest.approx(share, abs=1e-3)
    assert result["tflop_per_s"] == pytest.approx(2 * m * 2**24 / us / 1e6)


def test_bands_are_geometric_means():
    cases = [
        {"m": m, "n": 8, "k": 8, "results": {"a": {"ratios": {"b": ratio}}}}
        for m, ratio in {1: 1.0, 16: 4.0, 17: 0.5, 1023: 2.0, 1024: 3.0}.items()
    ]
    (comparison,) = figures.summarize(cases, ["a"], ["b", "never timed"])
    means = {name: band["ratio"] for name, band in comparison["bands"].items()}
    assert means == pytest.approx({"decode": 2, "batch": 1, "prefill": 3})
    assert comparison["worst"] == {"ratio": 0.5, "m": 17, "n": 8, "k": 8}


def test_the_wide_set_is_summed_up_whole_and_on_the_standard_cases(
    run, monkeypatch, capfd, tmp_path
):
    def cases(n, k, lineup, with_host):
        for m in lineup.settings.tokens:
            is_standard = (n, k) in settings.STANDARD_SHAPES and m in settings.STANDARD_TOKENS
            ours = {"status": "ok", "kernel": "mine", "us": 1.0}
            dense = ours | {"us": 2.0 if is_standard else 0.5}
            case = {"m": m, "n": n, "k": k, "results": {"scalemul": ours, "pytorch_bf16": dense}}
            figures.add_ratios(case, lineup.entries)
            yield case

    monkeypatch.setattr(measure, "_cases", cases)
    monkeypatch.setattr(lineup, "check_fits", lambda *_: None)
    saved = tmp_path / "wide.json"
    report = run("--wide", "--save", saved, base=SMALL[:3])
    assert len(report["cases"]) == 165
    (standard,), (whole,) = report["standard_summary"], report["summary"]
    assert standard["bands"]["prefill"] == {"ratio": pytest.approx(2), "cases": 4, "of": 4}
    assert whole["bands"]["prefill"]["ratio"] == pytest.approx(2 ** ((4 - 18) / 22))
    assert report["losses"]["under_dense"] == [110 - 12, 110]
    assert main(["bench", "--load", str(saved), "--plot", str(tmp_path / "wide.svg")]) == 0
    printed = capfd.readouterr().out
    for words in ("on the standard cases", "on all cases", "prefill M=4096 ", "98 of 110"):
        assert words in printed
    assert "576 x 1536" in (tmp_path / "wide.svg").read_text()
    run("--wide", "--suite", "pairs", "auto", "--plot", tmp_path / "suites.svg", base=SMALL[:3])
    for words in ("mxfp8 x mxfp4", "act=auto", "576 x 1536"):
        assert words in (tmp_path / "suites.svg").read_text()
    assert "standard_summary" not in run(base=SMALL[:3])


def test_losses_are_ranked_against_the_fastest_peer():
    entries = {
        name: {"ours": name == "scalemul", "absent": None} for name in ("scalemul", "a", "b")
    }
    entries["dense"] = {"ours": False, "absent": None, "is_dense": True}
    times = {
        1: (10, 9, 12, 5),
        128: (100, 99, 96, 200),
        129: (50, 60, None, 1),
        2: (80, None, None, 90),
    }
    cases = []
    for m, row in times.items():
        results = {
            name: {"status": "ok", "kernel": "k", "us": us, "share_of_limit": 0.75}
            if us
            else {"status": "failed"}
            for name, us in zip(entries, row, strict=True)
        }
        cases.append({"m": m, "n": 8, "k": 8, "results": results})
        figures.add_ratios(cases[-1], entries)
    found = losses.losses(cases, entries, is_weight_only=True)
    assert [
        (loss["m"], loss.get("peer"), loss.get("us_over_peer"), loss["us_over_limit"])
        for loss in found["cases"]
    ] == [(128, "b", 4, 25), (1, "a", 1, 2.5), (129, "a", -10, 12.5), (2, None, None, 20)]
    assert (found["under_peer"], found["under_dense"]) == ((1, 3), (1, 3))
    assert losses.losses(cases, entries, is_weight_only=False)["under_dense"] == (0, 0)


def test_the_pairs_get_their_own_row_of_the_chart(run, tmp_path):
    run("--spaced", "--plot", tmp_path / "chart.svg")
    assert "small kernel before each call" in (tmp_path / "chart.svg").read_text()


def test_spaced_calls_each_follow_the_small_kernel_and_are_compared_as_pairs(
    run, peers, monkeypatch
):
    order, neg = [], torch.Tensor.neg_
    monkeypatch.setattr(torch.Tensor, "neg_", lambda t: order.append("s") or neg(t))
    peers.append(Rival(plain=lambda x, w: order.append("r") or product(x, w)))
    report = run("--spaced")
    assert "".join(order).count("sr") >= 2 * timing.ROUNDS
    for case in report["cases"]:
        ours, theirs = (case["results"][name]["spaced"] for name in ("scalemul", "rival"))
        assert ours["ratios"]["rival"] == theirs["us"] / ours["us"]
        assert case["spacer_us"] > 0
        assert ours["tflop_per_s"] * ours["us"] == pytest.approx(2 * case["m"] * 256 * 128 / 1e6)
    assert report["spaced"]["summary"][1]["bands"]["batch"]["ratio"] == pytest.approx(
        ours["ratios"]["rival"]
    )


def test_a_result_that_is_wrong_only_when_spaced_fails_the_run(capfd, add_kernel, monkeypatch):
    spaced, before = [], timing.Spacer.before
    monkeypatch.setattr(timing.Spacer, "before", lambda *a: spaced.append(1) or before(*a))
    add_kernel(lambda x, w: product(x, w) * (2 if spaced else 1))
    assert main([*SMALL[:-1], "--spaced"]) == 1
    assert "scalemul, spaced on 256x128, M=1: wrong result" in capfd.readouterr().out


@pytest.mark.parametrize("options", [[], ["--suite", "auto"]])
def test_a_run_that_is_cut_short_has_saved_its_cases(capfd, monkeypatch, tmp_path, options):
    time_case, saved = measure.time_case, tmp_path / "saved.json"

    def interrupted(x, *rest):
        if len(x) > 32:
            raise KeyboardInterrupt
        return time_case(x, *rest)

    monkeypatch.setattr(measure, "time_case", interrupted)
    monkeypatch.setattr(measure, "SECONDS_BETWEEN_REPORTS", 0)
    assert main([*SMALL, "64", *options, "--save", str(saved)]) == 130
    assert list(tmp_path.iterdir()) == [saved]
    assert main(["bench", "--load", str(saved)]) == 0
    printed = capfd.readouterr().out
    assert "batch M=32" in printed
    assert "stopped early: after 2 of 3 cases" in printed


def test_contenders_take_turns_and_get_their_medians():
    order = []

    def sampler(name, times):
        return lambda: order.append(name) or [times.pop()]

    samplers = [sampler("a", [1, 2, 3, 4, 99]), sampler("b", [5, 5, 7, 8, 9])]
    assert timing.interleaved_medians(samplers) == [3, 7]
    assert "".join(order) == "abbaabbaab"


@pytest.mark.parametrize("weight_bytes", [576 * 192, 4096 * 4096, 28672 * 4096, 10**9])
def test_the_copies_outgrow_the_cache(weight_bytes):
    copies = timing.copy_count(weight_bytes, torch.device("cuda"))
    assert copies > 1
    assert copies * weight_bytes >= 200e6


@pytest.mark.gpu
def test_graphs_are_checked_and_timed_on_a_gpu(run):
    report = run("--shape", "4096x2048", "--tokens", 1, 320, "--kernel", "triton", base=["bench"])
    assert (report["clock"], report["device"]) == ("cuda_graph", torch.cuda.get_device_name())
    statuses = [r["status"] for case in report["cases"] for r in case["results"].values()]
    assert statuses == ["ok"] * 6
    assert "reference" not in {result["kernel"] for result in results_of(report, "scalemul")}
    assert all("host_us" in result for result in report["cases"][0]["results"].values())
