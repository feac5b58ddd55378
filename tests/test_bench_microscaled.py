"""`scalemul bench` on the MX and NVFP4 formats and on prepared weights, on small shapes."""

import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import torch

import scalemul as sm
from benching import moved_bytes, results, runner
from scalemul._cli import main
from scalemul._tools.bench import redraw, timing
from scalemul._tools.bench.products import figures, lineup, measure
from scalemul._tools.bench.products.peers import Humming
from scalemul._tools.bench.products.rival_operands import padded_weight
from scalemul._tools.bench.weight_bytes import held_bytes

M, N, K = 3, 128, 256
SMALL = ["bench", "--device", "cpu", "--shape", f"{N}x{K}", "--tokens", str(M)]
PACKED = {"mxfp8": N * K * 33 // 32, "mxfp4": N * K * 17 // 32, "nvfp4": N * K * 9 // 16 + 4}


@pytest.fixture(autouse=True)
def few_rounds_and_no_peers(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(lineup, "PEERS", [])


@pytest.fixture
def run(capfd):
    return runner(capfd, SMALL)


@pytest.fixture
def reader(scratch_registry):
    """Adds a CPU kernel for which `prepare` repacks. Gives the weights that it was called on."""
    seen = types.SimpleNamespace(weights=[], spoils=lambda w: False)

    def launch(a, b, bias, out):
        seen.weights.append(b)
        out.copy_(a.float() @ b.dequantize().T * (2 if seen.spoils(b) else 1))

    spec = sm.KernelSpec(
        name="reader",
        op="matmul",
        signatures=[sm.format_signature(a="bf16", b=name) for name in (*PACKED, "fp8_block")],
        build=lambda *_: launch,
        _reads_packing=lambda problem, role: True,
    )
    sm.register_kernel(spec)
    return seen


@pytest.mark.parametrize("format", PACKED)
def test_a_weight_is_prepared_and_charged_for_its_packed_bytes(run, reader, monkeypatch, format):
    asked = []
    monkeypatch.setattr(measure, "copy_count", lambda size, device: asked.append(size) or 3)
    ours = results(run(f"--format {format}"))["scalemul"]
    assert ours["is_prepared"]
    assert asked == [ours["held_bytes"]] == [ours["packed_bytes"]] == [PACKED[format]]
    assert moved_bytes(ours) == PACKED[format] + 2 * M * (N + K)
    assert {w._packing for w in reader.weights} == {"prepared"}
    assert len({w._held[0].data_ptr() for w in reader.weights}) == 3


def test_a_weight_may_stay_as_stored(reader, capfd):
    assert main([*SMALL, "--layout", "stored"]) == 0
    assert "BF16 x fp8_block as stored" in capfd.readouterr().out
    assert {w._packing for w in reader.weights} == {"standard"}


def test_a_weight_is_not_prepared_for_a_kernel_that_would_copy_it_back(run, reader):
    found = results(run("--format mxfp4 --kernel reference --kernel reader"))
    assert not found["scalemul:reference"]["is_prepared"]
    assert found["scalemul:reader"]["is_prepared"]
    assert not results(run("--format mxfp4 --act mxfp8 --product-only"))["scalemul"]["is_prepared"]


def test_another_layout_and_another_format_are_rivals(run, reader, capfd, tmp_path):
    saved, chart = tmp_path / "saved.json", tmp_path / "chart.svg"
    found = results(run(f"--format mxfp4 --layout both --against fp8_block --save {saved}"))
    ours, stored, other = (found[f"scalemul{end}"] for end in ("", "/stored", "/fp8_block"))
    assert [result["is_prepared"] for result in (ours, stored, other)] == [True, False, True]
    assert ours["ratios"] == {name: r["us"] / ours["us"] for name, r in found.items() if r != ours}
    assert (list(stored["ratios"]), "ratios" in other) == (["pytorch_bf16"], False)
    assert other["packed_bytes"] == N * K + 2 * 4
    redraw(saved, chart)
    printed = capfd.readouterr().out
    for words in (
        "reader, prepared",
        "scalemul as stored µs",
        "on fp8_block µs",
        "100.00%",
        "4.25",
    ):
        assert words in printed
    for words in ("against scalemul as stored", "against scalemul on fp8_block", "mean, as stored"):
        assert words in chart.read_text()


@pytest.mark.parametrize("option", ["--layout both", "--against mxfp8"])
def test_a_wrong_result_of_ours_fails_the_run_as_a_rival_too(run, reader, option):
    reader.spoils = lambda w: (w.format.name, w._packing) != ("mxfp4", "prepared")
    found = results(run(f"--format mxfp4 {option}", code=1))
    assert [result["status"] for result in found.values()] == ["ok", "wrong", "ok"]


def test_held_bytes_count_all_that_a_view_keeps_alive():
    w = sm.quantize(torch.randn(N, K), "nvfp4")
    assert held_bytes(w.narrow(0, 0, 16)) == held_bytes((w, w.T)) == PACKED["nvfp4"]
    assert held_bytes(torch.nn.Sequential(torch.nn.Linear(4, 2))) == 4 * 10


@pytest.mark.parametrize(("act", "x_bytes"), [("mxfp8", M * 264), ("nvfp4", M * 144 + 4)])
def test_quantized_activations_are_charged_for_their_packed_bytes(run, act, x_bytes):
    ours = results(run(f"--format {act} --act {act} --product-only"))["scalemul"]
    assert (ours["act"], list(ours["ratios"])) == (act, ["pytorch_bf16"])
    assert moved_bytes(ours) == PACKED[act] + x_bytes + 2 * M * N


def test_an_emulated_pair_is_held_to_the_limit_of_bf16():
    result = {"status": "ok", "us": 200.0, "act": "mxfp8"}
    case = {"m": 4096, "n": 4096, "k": 4096, "results": {"a": result}}
    figures.add_rates(case, "a", 2**24, "NVIDIA H100 80GB HBM3")
    assert result["share_of_limit"] == pytest.approx(0.8421, abs=1e-3)


@pytest.mark.parametrize("format", PACKED)
def test_humming_gets_the_same_codes_and_scales(run, monkeypatch, format):
    class Layer(torch.nn.Module):
        """A stand-in that makes its own reading of the schema."""

        humming_config = None

        def __init__(self, n, k, schema, torch_dtype):
            super().__init__()
            self.schema = schema

        def cuda(self, device):
            return self

        def load_from_tensors(self, tensors):
            element, scale = self.schema["dtype"][-4:], self.schema["scale_dtype"][-4:]
            format = sm.TensorFormat(element, sm.ScaleFormat((1, self.schema["group_size"]), scale))
            assert tensors["weight"].dtype == torch.int32
            assert ("weight_scale_2" in tensors) == ("scale_2_type" in self.schema)
            parts = tensors["weight"].view(format.dtype), tensors["weight_scale"]
            self.w = sm.QTensor(*parts, format, global_scale=tensors.get("weight_scale_2"))

        def transform(self):
            self.w = self.w.dequantize()

        def forward(self, x, tuning_config):
            return (x.float() @ self.w.T).to(x.dtype)

    for name in ("humming", "humming.layer", "humming.tune"):
        module = types.ModuleType(name)
        module.__spec__, module.HummingLayer = ModuleSpec(name, None), Layer
        module.get_heuristics_config = lambda config, shape_m: {}
        monkeypatch.setitem(sys.modules, name, module)
    assert Humming().why_absent(format, torch.device("cpu")) == "needs an NVIDIA GPU"
    monkeypatch.setattr(Humming, "why_absent", lambda *_: None)
    lineup.PEERS.append(Humming())
    theirs = results(run(f"--format {format}"))["humming"]
    assert (theirs["status"], theirs["held_bytes"]) == ("ok", 4 * N * K)
    assert {theirs["kernel"], *theirs["set_aside"]} == {"PDL off", "PDL on"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format mxfp4 --shape 128x33", "even"),
        ("--act nvfp4 --shape 128x33", "even"),
        ("--against bf16", "has no scales"),
    ],
)
def test_bad_requests_are_refused_before_any_work(capfd, monkeypatch, options, message):
    monkeypatch.delattr(measure, "quantize")
    assert main([*SMALL, *options.split()]) == 1
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_a_suite_takes_a_layout_but_no_other_rivals(run, capfd):
    for report in run("--suite fp4 --layout prepared")["runs"].values():
        assert "scalemul/stored" not in report["contenders"]
    with pytest.raises(SystemExit):
        main([*SMALL, "--suite", "fp4", "--against", "mxfp8"])
    assert "leave out --against" in capfd.readouterr().err


def test_a_report_from_before_these_formats_is_redrawn_as_it_was(capfd):
    fixtures = Path(__file__).parent / "fixtures"
    redraw(fixtures / "bench_v1.json")
    assert capfd.readouterr().out == (fixtures / "bench_v1.txt").read_text(encoding="utf-8")


@pytest.mark.gpu
def test_prepared_and_stored_weights_are_checked_and_timed_on_a_gpu(run):
    options = "--format nvfp4 --layout both --against mxfp8 --shape 4096x2048 --tokens 1 320"
    for case in run(f"{options} --jobs 1", base=["bench"])["cases"]:
        assert [result["status"] for result in case["results"].values()] == ["ok"] * 4
        ours = case["results"]["scalemul"]
        assert ours["kernel"] != "reference"
        assert ours["held_bytes"] <= 1.01 * ours["packed_bytes"]


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4", "nvfp4"])
def test_a_weight_that_is_padded_for_a_rival_keeps_its_values(name):
    w = sm.quantize(torch.randn(72, 160), name)
    expected = torch.nn.functional.pad(w.dequantize(torch.float32), (0, 96, 0, 56))
    assert torch.equal(padded_weight(w, 128).dequantize(torch.float32), expected)
