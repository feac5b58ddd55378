"""`scalemul bench --invariant`, on a clock that charges for the context."""

import contextlib
import json

import pytest

import scalemul as sm
from scalemul._cli import main
from scalemul._tools.bench import invariance, timing
from scalemul._tools.bench.experts import layers
from scalemul._tools.bench.products import contenders, lineup

COSTS = {1: 1.0, 16: 1.44, 64: 1.1}  # by the number of tokens


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """One of our calls takes 1 s, or its cost if the context is open. Others take 1 s too."""
    state = {"depth": 0, "seconds": 1.0}

    @contextlib.contextmanager
    def counted():
        state["depth"] += 1
        try:
            with sm.batch_invariant():
                yield
        finally:
            state["depth"] -= 1

    def charging(op):
        def call(x, *operands, **options):
            state["seconds"] = COSTS[x.shape[0]] if state["depth"] else 1.0
            return op(x, *operands, **options)

        return call

    def sample(timer):
        state["seconds"] = 1.0
        timer.replay()
        return [state["seconds"] * 1e6]

    monkeypatch.setattr(invariance, "batch_invariant", counted)
    monkeypatch.setattr(contenders, "linear", charging(sm.linear))
    monkeypatch.setattr(layers, "moe", charging(sm.moe))
    monkeypatch.setattr(timing.WallTimer, "sample", sample)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(lineup, "PEERS", [])


@pytest.fixture
def run(capfd, tmp_path):
    def run(options):
        saved, tokens = tmp_path / "saved.json", map(str, COSTS)
        line = ["bench", "--device=cpu", "--invariant", f"--save={saved}", "--tokens", *tokens]
        assert main([*line, *options.split()]) == 0
        printed = capfd.readouterr().out.rpartition("batch_invariant() adds")[2]
        return json.loads(saved.read_text()), " ".join(printed.split())

    return run


def means(cost):
    return pytest.approx({name: band["ratio"] for name, band in cost["bands"].items()})


@pytest.mark.parametrize("options", ["--act auto", "--spaced", "--suite block"])
def test_a_products_cost_is_given_by_band(run, options):
    report, printed = run(f"--shape 128x128 {options}")
    report = report["runs"]["block"] if "runs" in report else report.get("spaced", report)
    assert means(report["invariance"]) == {"decode": 1.2, "batch": 1.1}
    assert "+20% +10% - +44% at 128x128, M=16" in printed


def test_a_layers_cost_is_given_by_band(run):
    report, printed = run("--suite experts --layer 4x2x128x128 --routing even --no-peers")
    assert [cost["ours"] for cost in report["invariance"]] == ["moe", "moe, act=fp8_group"]
    for cost in report["invariance"]:
        assert means(cost) == {"decode": 1.2, "batch": 1.1}
    assert "moe +20% +10% - +44% at 4x2x128x128:fp8_block, even, M=16" in printed


@pytest.mark.parametrize("suite", ["attention", "training", "model"])
def test_other_suites_refuse_it(capfd, suite):
    with pytest.raises(SystemExit):
        main(["bench", "--invariant", "--suite", suite])
    assert "takes no --invariant" in capfd.readouterr().err
