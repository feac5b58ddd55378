"""`scalemul bench --suite training`, on tiny layers."""

import functools
import json
import pickle
import statistics
import sys
import types
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import pytest
import torch

import scalemul as sm
from benching import results, runner
from scalemul._cli import main
from scalemul._ops import quantize_eager
from scalemul._tools.bench import redraw, trials
from scalemul._tools.bench import timing as rounds
from scalemul._tools.bench.training import contenders, lineup, race, timing
from scalemul._tools.bench.training.settings import (
    GROUPED,
    LINEAR,
    Sizing,
    checked_training_settings,
)
from scalemul._tools.bench.training.workload import Workload
from scalemul._training import products
from scalemul._training.recipes import RECIPES

M, N, K = 128, 144, 256
BASE = f"bench --device cpu --tokens {M}".split()
ONE = f"--suite training-linear --shape {N}x{K} --recipe fp8_row"
ALL = f"--suite training --shape {N}x{K} 32x128 --layer 4x2x128x48 --no-peers"


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "LEAD_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "WARM_SECONDS", 0)
    monkeypatch.setattr(rounds, "ROUNDS", 1)


@pytest.fixture
def run(capfd):
    return runner(capfd, BASE)


@pytest.fixture
def no_torchao(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)


def test_every_table_has_its_ratios_and_means(device, capfd, tmp_path):
    saved = tmp_path / "training.json"
    assert main([*BASE, *ALL.split(), f"--device={device}", "--jobs=1", f"--save={saved}"]) == 0
    text, report = capfd.readouterr().out, json.loads(saved.read_text())
    assert [(case["table"], case["weight_shape"], case["rows"]) for case in report["cases"]] == [
        ("linear", [N, K], M),
        ("linear", [32, 128], M),
        ("grouped", [4, 96, 128], 2 * M),
        ("frozen", [N, K], M),
        ("frozen", [32, 128], M),
    ]
    for case in report["cases"]:
        is_frozen, dense = case["table"] == "frozen", case["results"]["bf16"]
        assert case["ours"] == (["fp8_block", "mxfp4", "nvfp4"] if is_frozen else [*RECIPES])
        for ours in (case["results"][name] for name in case["ours"]):
            assert 0 < ours["error"] < 5e-3
            assert ours["ratios"].pop("bf16") == dense["us"] / ours["us"]
            assert ours["ratios"].pop("alone") == dense["alone_us"] / ours["alone_us"]
            if not is_frozen:
                assert ours["ratios"].pop("cached") == dense["us"] / ours["cached_us"]
                assert 0.5 < ours["saved_share"] < 0.55
            assert not ours["ratios"]
    assert len(report["summary"]) == 11
    for mean in report["summary"]:
        cases = [case["results"] for case in report["cases"] if case["table"] == mean["table"]]
        expected = statistics.geometric_mean(c["bf16"]["us"] / c[mean["ours"]]["us"] for c in cases)
        assert mean["ratios"]["bf16"]["ratio"] == pytest.approx(expected)
        assert f"{expected:.2f}" in text
    assert "torchao" not in text
    redraw(saved)
    assert capfd.readouterr().out == text


def test_the_standard_cases(monkeypatch):
    monkeypatch.setattr("scalemul._tools.bench.settings.free_bytes", lambda device: None)
    cases = checked_training_settings(["training-grouped", "training-linear"], device="cpu").cases
    assert [str(case) for case in cases] == [
        *(f"{shape}, M=8192" for shape in ("4096x4096", "28672x4096", "4096x14336", "7168x2048")),
        "128x1536x2048, M=65536",
        "32x4096x7168, M=65536",
    ]


def test_saved_bytes_are_the_activations_alone(run):
    found = results(run(f"{ONE} mxfp8 --no-peers"))
    assert {name: result["saved_bytes"] for name, result in found.items()} == {
        "bf16": 2 * M * K,
        "fp8_row": M * K + 4 * K,
        "mxfp8": M * K + M * K // 32,
    }


@pytest.mark.parametrize("case", [Sizing(LINEAR, M, N, K), Sizing(GROUPED, M, N, K, 4, 2)], ids=str)
def test_the_kernels_named_are_those_that_a_step_runs(device, case):
    work = Workload(case, torch.device(device))
    for contender in map(contenders.Trained, RECIPES):
        with torch.autograd.profiler.profile() as profile:
            work.step(contender.layer(work))
        labels = [event.name.split() for event in profile.function_events]
        ran = [words[0].removeprefix("scalemul::") for words in labels if "on" in words]
        assert ran == [each.kernel for each in contender.kernels(work, contender.operands(work))]


def test_only_the_headline_quantizes_the_weight_in_each_step(monkeypatch):
    work, quantized = Workload(Sizing(LINEAR, M, N, K), torch.device("cpu")), []
    timers = race._checked(contenders.Trained("fp8_block"), work).timers
    run = quantize_eager.run
    monkeypatch.setattr(
        quantize_eager, "run", lambda t, *a: quantized.append(t.shape) or run(t, *a)
    )
    timers["us"].sample()
    assert quantized == [(M, K), (N, K), (M, N)] * 2
    timers["cached_us"].sample()
    assert quantized[6:] == [(M, K), (M, N)] * 2
    assert work.x.grad is work.weight.grad is None


def test_a_turn_fills_its_time_between_two_events(monkeypatch):
    steps = []

    class Event(timing._WallMark):
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self._time = len(steps) * 0.004

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(timing, "LEAD_SECONDS", 0.01)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0.03)
    timer = timing.StepTimer(lambda: steps.append(1), torch.device("cuda"))
    assert timing.warm_medians([timer]) == [pytest.approx(4000)]
    assert len(steps) == (1 + 1) + (3 + 8)


@pytest.mark.parametrize("suite", [ONE, "--suite training-grouped --layer 2x1x64x32"])
@pytest.mark.parametrize(("index", "name"), [(0, "input's"), (1, "weight's")])
def test_a_wrong_gradient_gets_no_time(run, monkeypatch, no_torchao, suite, index, name):
    backward = products.backward

    def spoiled(*arguments):
        gradients = backward(*arguments)
        gradients[index].mul_(1.02)
        return gradients

    monkeypatch.setattr(products, "backward", spoiled)
    found = results(run(f"{suite} --recipe fp8_row", code=1))
    assert found["fp8_row"].keys() == {"status", "reason"}
    assert f"wrong result: the {name} gradient: its relative error" in found["fp8_row"]["reason"]
    assert found["bf16"]["status"] == "ok"


@torch._dynamo.config.patch(recompile_limit=2)
def test_torchao_is_timed_at_its_defaults_and_at_its_best(run, monkeypatch):
    """Two shapes would pass Dynamo's limit. Inductor is left out, for its time."""
    pytest.importorskip("torchao")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    report = run(f"{ONE} fp8_block --shape 32x64")
    assert "torchao" in report["libraries"]
    for found in (case["results"] for case in report["cases"]):
        usual, fast, ours = (
            found["torchao:fp8_row"],
            found["torchao:fp8_row:fast"],
            found["fp8_row"],
        )
        assert 0.02 < usual["error"] < 0.05  # so it did quantize
        assert ours["ratios"]["torchao"] == usual["us"] / ours["us"]
        assert ours["ratios"]["torchao_best"] == min(usual["us"], fast["us"]) / ours["us"]
        assert found["fp8_block"]["ratios"].keys() == {"bf16", "cached", "alone"}


def test_a_rival_that_fails_is_a_cell_and_a_note(monkeypatch, capfd):
    monkeypatch.setattr(lineup, "has_torchao", lambda: True)
    monkeypatch.setitem(sys.modules, "torchao.float8", types.SimpleNamespace())
    assert main([*BASE, *ONE.split()]) == 0
    text = capfd.readouterr().out
    assert next(line for line in text.splitlines() if "reference" in line).count("failed") == 2
    assert f"torchao:fp8_row on linear {N}x{K}, M={M}: AttributeError" in text


def test_a_missing_torchao_is_noted(run, no_torchao):
    assert run(ONE)["absent"] == {"torchao": "not installed"}


def test_a_recipe_that_costs_its_process_is_not_timed(run, monkeypatch, no_torchao):
    class Pool(ThreadPoolExecutor):
        def submit(self, _, trial):
            if trial.names == ["mxfp8"]:
                return super().submit(crash)
            return super().submit(pickle.loads(pickle.dumps(trial)).run)

    def crash():
        raise BrokenExecutor

    monkeypatch.setattr(trials, "_pool", lambda: Pool(1))
    found = results(run(f"{ONE} mxfp8 --jobs 2", code=1))
    assert "its process crashed" in found["mxfp8"]["reason"]
    assert found["fp8_row"]["status"] == "ok"


def test_a_fault_on_the_device_keeps_the_cases_so_far(run, monkeypatch, no_torchao):
    forward = sm.nn.Linear.forward

    def faults_on_many_rows(layer, x):
        if len(x) > M:
            monkeypatch.setattr("scalemul._tools.bench.case._wait", lambda device: 1 / 0)
        return forward(layer, x)

    monkeypatch.setattr(sm.nn.Linear, "forward", faults_on_many_rows)
    report = run(f"{ONE} --tokens {M + 1} {M + 2}", code=1)
    assert [case["tokens"] for case in report["cases"]] == [M]
    assert "fp8_row left the device unusable" in report["stopped"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--suite training --recipe fp9", "expected one of fp8_tensor, fp8_row, fp8_block, mxfp8"),
        ("--suite training-linear --format mxfp4", "expected --suite training-frozen"),
        ("--suite training-frozen --recipe mxfp8", "training-linear or training-grouped"),
        ("--suite training-frozen --shape 8x7", "--shape"),
        ("--suite training --layer 4x2x8x8:mxfp4", "expected none"),
        ("--suite training --layer 4x5x8x8", "top-k of 5"),
        ("--suite training-linear --shape 9999999x9999999", "GB"),
    ],
)
def test_bad_settings_are_refused(capfd, options, words):
    assert main([*BASE, *options.split()]) == 1
    assert words in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--suite training experts", "run alone"),
        ("--suite training --kernel triton", "takes no --kernel"),
        ("--recipe mxfp8", "needs --suite training"),
    ],
)
def test_options_of_other_suites_are_refused(capfd, options, words):
    with pytest.raises(SystemExit):
        main([*BASE, *options.split()])
    assert words in capfd.readouterr().err
