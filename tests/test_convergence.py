"""The short form of benchmarks/convergence.py: a tiny Llama learns under every recipe."""

import collections
import importlib.util
import json
import math
from pathlib import Path

import pytest
import torch

import scalemul as sm
from scalemul._training import products
from scalemul._training.recipes import RECIPES

ROOT = Path(__file__).parents[1]
SAVED = ROOT / "tests" / "fixtures" / "convergence_v1.json"
CPU = torch.device("cpu")

pytest.importorskip("transformers")
spec = importlib.util.spec_from_file_location("convergence", ROOT / "benchmarks" / "convergence.py")
spec.loader.exec_module(convergence := importlib.util.module_from_spec(spec))
SHORT = convergence.SHORT


@pytest.fixture(scope="module")
def text():
    return convergence.read_text(None, SHORT)


def test_every_recipe_learns_as_bf16_does_and_a_broken_gradient_does_not(text, monkeypatch):
    """One test, so that one process trains in BF16 once."""
    runs = {name: convergence.attempt(name, SHORT, text, CPU) for name in ("bf16", *RECIPES)}
    assert convergence.faults_of({"runs": runs}) == []
    shares = [count / len(text) for count in collections.Counter(text).values()]
    by_frequency_alone = -sum(share * math.log(share) for share in shares)
    for run in runs.values():
        assert run["curve"][0] > 5
        assert run["held_out"] < 0.95 * by_frequency_alone
        assert run["training"] == pytest.approx(runs["bf16"]["training"], rel=0.02)
        assert run["held_out"] == pytest.approx(runs["bf16"]["held_out"], rel=0.02)
    assert len({tuple(run["curve"]) for run in runs.values()}) == len(runs)

    backward = products.backward

    def with_the_wrong_tokens(grad, *others):
        return backward(grad, *others)[0], backward(grad.roll(1, 0), *others)[1]

    monkeypatch.setattr(products, "backward", with_the_wrong_tokens)
    runs["fp8_row"] = convergence.attempt("fp8_row", SHORT, text, CPU)
    training, held_out = convergence.faults_of({"runs": runs})
    assert training.startswith("fp8_row's training loss is +")
    assert held_out.startswith("fp8_row's held-out loss is +")


def test_every_linear_is_converted_from_the_same_weights():
    dense, converted, other = (
        convergence.build(name, SHORT) for name in ("bf16", "mxfp8", convergence.RESEEDED)
    )
    layers = [m for m in converted.modules() if isinstance(m, torch.nn.Linear)]
    assert [(type(layer), layer.recipe) for layer in layers] == [(sm.nn.Linear, "mxfp8")] * 8
    torch.testing.assert_close(converted.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert not torch.equal(other.lm_head.weight, dense.lm_head.weight)


def test_no_sequence_is_read_twice(text):
    sequences = convergence.batches_of(text, SHORT).flatten(0, 1)
    assert len(sequences.unique(dim=0)) == (SHORT.steps + SHORT.held_out) * SHORT.batch


def test_the_command_trains_on_a_file_that_is_long_enough(tmp_path, capsys, text):
    (prose := tmp_path / "prose.txt").write_bytes(text[:1000])
    saved = tmp_path / "report.json"
    options = ["--short", "--device=cpu", "--recipe=fp8_block", f"--text={prose}"]
    assert convergence.main([*options, "--steps=2", f"--save={saved}"]) == 0
    runs = json.loads(saved.read_text())["runs"]
    assert [len(runs[name]["curve"]) for name in ("bf16", "fp8_block")] == [2, 2]
    assert convergence.main(options) == 1
    assert "the text has 1,000 bytes; expected" in capsys.readouterr().err


def test_a_saved_report_is_judged_and_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert convergence.main([f"--load={SAVED}", f"--plot={tmp_path / 'curves.svg'}"]) == 0
    assert "mxfp8" in (tmp_path / "curves.svg").read_text()
    report = json.loads(SAVED.read_text())
    dense = report["runs"]["bf16"]["held_out"]
    for loss, words in ((1.021 * dense, "+2.10%"), (0.97 * dense, "-3.00%"), (math.nan, "+nan%")):
        report["runs"]["mxfp8"]["held_out"] = loss
        (tmp_path / "worse.json").write_text(json.dumps(report))
        assert convergence.main([f"--load={tmp_path / 'worse.json'}"]) == 1
        assert f"mxfp8's held-out loss is {words}" in capsys.readouterr().err
