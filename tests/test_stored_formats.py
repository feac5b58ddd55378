"""What an earlier release stored still opens. `docs/compatibility.md` lists every such format."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import scalemul as sm
from oracle import values_of
from scalemul._cli import main
from tiny_models import logits_of, relative_error, tiny_model

TESTS = Path(__file__).parent
FIXTURES = TESTS / "fixtures"
BENCH = "bench --device cpu"
LAYER = "--layer 2x1x128x128 --tokens 2 --routing even --no-peers"
# The command that printed each of `fixtures/reports`.
REPORTS = {
    "bench_product": f"{BENCH} --shape 32x128 --tokens 1",
    "bench_experts": f"{BENCH} --suite experts {LAYER}",
    "bench_expert_ops": f"{BENCH} --suite expert-ops {LAYER}",
    "bench_attention": f"{BENCH} --suite attention --case decode:2x20:64 --format fp8_row",
    "bench_model": f"{BENCH} --suite model --model model --format mxfp4 --tokens 3",
    "bench_training": f"{BENCH} --suite training-linear --shape 32x128 --tokens 8 "
    "--recipe fp8_row --no-peers",
    "verify": "verify --device cpu --op matmul --kernel torch_mm --a bf16 --b bf16",
    "tune": "tune --device cpu --shape 32x128 --tokens 1",
    "quantize": "quantize model quantized --device cpu",
    "explain": "explain --target sm_90",
    "support": "support --target sm_90 --op matmul --a bf16 --b fp8_block",
    "kernels": "kernels --op route",
}
# Their keys depend on the machine or the timings, or may change.
OPEN_MAPPINGS = {"config", "libraries", "set_aside"}


@pytest.mark.parametrize(
    ("name", "format", "layers"),
    [("saved_fp8_block_v1", "fp8_block", 8), ("saved_nvfp4_experts_v1", "nvfp4", 7)],
)
def test_a_saved_model_loads(name, format, layers, device):
    folder = FIXTURES / "checkpoints" / name
    expected = safetensors.torch.load_file(folder / "expected.st")
    model = sm.from_pretrained(folder, device=device, progress=False)
    weights = [getattr(module, "weight", None) for module in model.modules()]
    assert [w.format.name for w in weights if isinstance(w, sm.QTensor)] == [format] * layers
    assert relative_error(logits_of(model, expected["tokens"]), expected["logits"]) < 1e-3


def test_a_state_dict_with_a_static_scale_loads():
    state = safetensors.torch.load_file(FIXTURES / "static_scale_v1.safetensors")
    x, y = state.pop("x"), state.pop("y")
    layer = sm.nn.QuantLinear(32, 4, format="fp8_row")
    layer.load_state_dict(state)
    assert (str(layer.act), float(layer.input_scale)) == ("fp8_tensor", 2.0**-9)
    assert relative_error(layer(x).detach(), y) < 1e-5


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported it")
def test_an_exported_program_runs():
    files = {"y": ""}
    program = torch.export.load(FIXTURES / "exported_v1.pt2", extra_files=files)
    ops = set(re.findall(r"torch\.ops\.scalemul\.(\w+)", program.graph_module.code))
    assert ops == {"_linear", "_route", "_moe"}
    y = program.module()(*program.example_inputs[0]).detach()
    assert relative_error(y, torch.tensor(json.loads(files["y"]), dtype=torch.float64)) < 1e-5


@pytest.fixture(scope="module")
def pickled():
    return torch.load(FIXTURES / "pickles_v1.pt", weights_only=False)


def test_pickled_tensors_load(pickled):
    assert len(pickled["tensors"]) == 7
    for q, values, format in pickled["tensors"].values():
        assert q.format.name == format
        assert torch.equal(values_of(q.with_scale_layout("linear")).float(), values)
        product = sm.linear(torch.eye(q.shape[1]), q)
        assert relative_error(product, values.T.double()) < 1e-5
    assert pickled["tensors"]["swizzled"][0].scale_layout == "swizzled"


def test_pickled_quantized_layers_run(pickled):
    first, router, experts = pickled["layers"].values()
    h = first(pickled["x"])
    weights, ids = sm.route(router(h), 2)
    assert relative_error(experts(h, ids, weights).detach(), pickled["y"]) < 1e-5


def test_pickled_layers_train_as_new_ones_do(pickled):
    fresh = sm.nn.Linear(32, 4, recipe="fp8_row"), sm.nn.GroupedLinear(2, 32, 4)
    calls = (pickled["x"],), (pickled["x"], torch.tensor([1, 3], dtype=torch.int32))
    for old, new, call in zip(pickled["trained"], fresh, calls, strict=True):
        new.load_state_dict(old.state_dict())
        for layer in (old, new):
            layer(*call).square().sum().backward()
        assert old.weight.grad.any()
        assert torch.equal(old.weight.grad, new.weight.grad)


def test_pickled_answers_load(pickled):
    assert pickled["target"] == sm.Target("sm_120", cuda="12.9")
    assert pickled["explanation"].kernel == "reference"
    assert str(pickled["explanation"]).startswith("matmul(a=bf16, b=fp8_block), M=1 N=128 K=128")


def fields_of(value, path=""):
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, f"{path}[]")}
    if not isinstance(value, dict) or path.rpartition(".")[2] in OPEN_MAPPINGS:
        return {path}
    return {field for key, item in value.items() for field in fields_of(item, f"{path}.{key}")}


def stored_report(name):
    return FIXTURES / "reports" / f"{name}_v1.json"


@pytest.mark.usefixtures("scratch_registry", "tuned_folder")
@pytest.mark.parametrize("name", REPORTS)
def test_a_report_still_has_every_field_of_version_1(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    if "model" in (command := REPORTS[name].split()):
        tiny_model(num_hidden_layers=1, dtype=torch.bfloat16).save_pretrained("model")
    assert main([*command, "--json"]) == 0
    report, stored = json.loads(capfd.readouterr().out), json.loads(stored_report(name).read_text())
    assert fields_of(stored) - fields_of(report) == set()
    if "version" in stored:
        assert report["version"] == stored["version"]


@pytest.mark.parametrize("name", [name for name in REPORTS if name.startswith("bench")])
def test_a_saved_benchmark_prints_its_times(name, capfd):
    assert main(["bench", "--load", str(stored_report(name))]) == 0
    stored, printed = stored_report(name).read_text(), capfd.readouterr().out
    ours = float(re.search(r'"(?:us|token_ms)": ([\d.]+)', stored)[1])
    shown = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", printed)]
    assert pytest.approx(1000 / ours if name == "bench_model" else ours, abs=0.5) in shown


def test_the_docs_list_every_fixture_of_a_version():
    page = (TESTS.parent / "docs" / "compatibility.md").read_text()
    patterns = re.findall(r"`([\w/*]+_v\d[\w.]*)`", page)
    assert [pattern for pattern in patterns if not any(FIXTURES.glob(pattern))] == []
    listed = {path for pattern in patterns for path in FIXTURES.glob(pattern)}
    assert set(FIXTURES.rglob("*_v[0-9]*")) - listed == set()
