"""`scalemul quantize` gives the model that `quantize_model` would, and holds little of it."""

import json
import re
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import saved_models
import scalemul as sm
from oracle import values_of
from saved_models import FORMATS, assert_same_model, config_in, files_in, tiny_tokenizer, wide_llama
from scalemul._checkpoints.reading import Checkpoint
from scalemul._cli import main
from tiny_models import tiny_model


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    wide_llama().save_pretrained(folder / "llama")
    tiny_tokenizer().save_pretrained(folder / "llama")
    for kind in ("qwen3_moe", "mixtral", "gpt_oss"):
        model = tiny_model(kind, torch.bfloat16, num_hidden_layers=1)
        model.save_pretrained(folder / kind, max_shard_size="500KB")
    return folder


@pytest.fixture
def llama(sources, tmp_path):
    """A copy to change."""
    return shutil.copytree(sources / "llama", tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(source, out, *options, device="cpu"):
    return main(["quantize", str(source), str(out), "--device", device, *options])


def edit_weights(folder, edit):
    for path in folder.glob("*.safetensors"):
        edit(state := load(path.read_bytes()))
        save_file(state, path)


def in_memory(source, format, device="cpu", **options):
    return sm.quantize_model(saved_models.load(source, device), format, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_model_that_is_made_in_memory(sources, out, device, format):
    assert run(sources / "llama", out, "--format", format, device=device) == 0
    assert_same_model(saved_models.load(out, device), in_memory(sources / "llama", format, device))


@pytest.mark.parametrize(
    ("kind", "format", "act", "skip"),
    [
        ("llama", "fp8_block", "fp8_group", ["self_attn.[qk]_proj", "down_proj"]),
        ("qwen3_moe", "nvfp4", None, []),
        ("qwen3_moe", "fp8_block", "fp8_row", ["lm_head"]),
        ("mixtral", "int8_group", None, []),
        ("mixtral", "fp8_tensor", None, ["experts"]),
        ("gpt_oss", "mxfp4", "mxfp8", ["self_attn"]),
        ("gpt_oss", "fp8_row", None, ["experts"]),
    ],
)
def test_it_writes_what_save_pretrained_does(sources, out, device, kind, format, act, skip):
    options = ["--format", format, *["--act", act] * bool(act), *["--skip", *skip] * bool(skip)]
    assert run(sources / kind, out, *options, device=device) == 0
    model = in_memory(sources / kind, format, device, act=act, skip=skip)
    assert_same_model(saved_models.load(out, device), model)
    sm.save_pretrained(model, saved := out.with_name("saved"))
    assert config_in(out)["quantization_config"] == config_in(saved)["quantization_config"]
    assert sm.load_weights(out).keys() == sm.load_weights(saved).keys()


def test_the_report_has_the_sizes_and_every_layers_error(sources, out, capsys):
    assert run(sources / "mixtral", out, "--format", "mxfp4", "--json") == 0
    printed = capsys.readouterr()
    report, dense, stored = (
        json.loads(printed.out),
        *map(sm.load_weights, (sources / "mixtral", out)),
    )
    assert "Quantizing: 100%" in printed.err
    assert report["bytes_before"] == sum(t.nbytes for t in dense.values())
    assert report["bytes_after"] == sum(t.nbytes for t in stored.values())
    expected = {
        name.removesuffix(".weight"): (values_of(w) - dense[name]).norm()
        / values_of(dense[name]).norm()
        for name, w in stored.items()
        if isinstance(w, sm.QTensor)
    }
    assert len(expected) == 4 + 3 * 4 + 1
    assert report["errors"] == pytest.approx({name: float(e) for name, e in expected.items()})
    assert list(report["errors"]) == sorted(expected, key=expected.get, reverse=True)
    assert report["notes"] == [f"{sources / 'mixtral'} has no tokenizer to copy"]


def test_the_text_names_the_worst_layer_first(llama, out, capsys):
    def add_an_outlier(state):
        state["model.layers.0.mlp.up_proj.weight"][0, 0] = 30
        state["model.layers.0.mlp.down_proj.weight"].zero_()

    edit_weights(llama, add_an_outlier)
    assert run(llama, out, "--format", "int8_tensor", "--act", "int8_group") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"Model    {llama}: 7 layers in int8_tensor with act=int8_group"
    assert lines[2] == "Size     1.3 MiB -> 0.7 MiB of weights (53%)"
    assert re.fullmatch(r" +\d\d\.\d\d%  model.layers.0.mlp.up_proj", lines[4])
    assert "cannot run act=int8_group" in lines[9]


@pytest.mark.parametrize(
    ("kind", "options", "note"),
    [
        ("llama", ["--act", "auto"], "act=auto is stored as weight-only"),
        ("mixtral", ["--format", "nvfp4"], "transformers alone drops the global scales"),
        ("mixtral", [], "transformers alone cannot load this model's experts"),
        ("gpt_oss", ["--format", "fp8_row"], "transformers alone cannot load this model's experts"),
    ],
)
def test_it_says_what_other_loaders_will_miss(sources, out, capsys, kind, options, note):
    assert run(sources / kind, out, *options) == 0
    assert f"Note     {note}" in capsys.readouterr().out


def test_what_else_the_folder_gets(llama, out):
    extra = {"mtp.fc.weight": torch.randn(4, 8)}
    edit_weights(llama, lambda state: state.update(extra))
    settings = config_in(llama) | {"own": [1], "auto_map": {"AutoModel": "modeling.Model"}}
    (llama / "config.json").write_text(json.dumps(settings))
    (llama / "modeling.py").touch()
    with pytest.warns(UserWarning, match="no place for 1 tensors"):
        assert run(llama, out) == 0
    assert files_in(out) == [name for name in files_in(llama) if name != "modeling.py"]
    assert transformers.AutoTokenizer.from_pretrained(out)("w3 w5")["input_ids"] == [3, 5]
    assert torch.equal(sm.load_weights(out)["mtp.fc.weight"], extra["mtp.fc.weight"])
    written = config_in(out)
    assert written.pop("quantization_config")["ignore"] == ["lm_head", "mtp.fc"]
    assert written | {"auto_map": settings["auto_map"]} == settings != written


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", None])
def test_dense_tensors_keep_their_stored_dtype_and_bits(llama, out, dtype):
    edit_weights(llama, lambda state: state.update({"model.norm.weight": torch.rand(576)}))
    (llama / "config.json").write_text(json.dumps(config_in(llama) | {"dtype": dtype}))
    assert run(llama, out) == 0
    dense, stored = map(sm.load_weights, (llama, out))
    for name in ("model.norm.weight", "model.embed_tokens.weight"):
        torch.testing.assert_close(stored[name], dense[name], rtol=0, atol=0)
    assert config_in(out)["dtype"] == (dtype or "bfloat16")
    assert_same_model(saved_models.load(out), in_memory(llama, "fp8_block"))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_that_is_stored_too(llama, out, factor):
    edit_weights(
        llama, lambda s: s.update({"lm_head.weight": s["model.embed_tokens.weight"] * factor})
    )
    assert run(llama, out) == 0
    is_tied = "lm_head.weight" not in sm.load_weights(out)
    assert is_tied == config_in(out)["tie_word_embeddings"] == (factor == 1)
    expected = sm.from_pretrained(llama, device="cpu", format="fp8_block", progress=False)
    assert_same_model(saved_models.load(out), expected)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("llama", "model.layers.0.mlp.down_proj.weight", torch.nan),
        ("llama", "model.norm.weight", -torch.inf),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.2.w3.weight", torch.inf),
    ],
)
def test_a_weight_that_is_not_finite_is_named(sources, tmp_path, capsys, kind, name, value):
    source = shutil.copytree(sources / kind, tmp_path / kind)
    edit_weights(source, lambda state: name in state and state[name].view(-1)[7].fill_(value))
    assert run(source, tmp_path / "out", "--max-shard-size", "1") == 1
    assert f"{name} holds NaN or Inf; expected finite weights" in capsys.readouterr().err
    assert files_in(tmp_path) == [kind]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "bf16"], "format is bf16, which has no scales"),
        (["--format", "mxfp8_e5m2"], "which compressed-tensors cannot store"),
        (["--format", "nvfp4", "--act", "nvfp4"], "nvfp4 with no input_scale"),
        (["--act", "fp8_block"], "is fp8_block, which compressed-tensors cannot store"),
        (["--skip", "mlp.gate"], "skip has 'mlp.gate', which matches no module"),
        (["--skip", "layers"], "has nothing to quantize"),
        (["--max-shard-size", "2XB"], "max_shard_size is '2XB'"),
        (["--device", "tpu"], "device is 'tpu'"),
    ],
)
def test_bad_options_are_refused_before_any_work(sources, tmp_path, capsys, options, message):
    assert run(sources / "llama", tmp_path / "parent" / "out", *options) == 1
    assert message in capsys.readouterr().err
    assert not files_in(tmp_path)


def test_a_partial_mx_group_is_refused_before_any_work(tmp_path, capsys):
    tiny_model("mixtral", intermediate_size=48, num_hidden_layers=1).save_pretrained(tmp_path)
    assert run(tmp_path, tmp_path / "parent" / "out", "--format", "mxfp4") == 1
    assert "experts.0.w2.weight has 48 columns; expected a multiple of" in capsys.readouterr().err
    assert "parent" not in files_in(tmp_path)


def test_which_folders_it_reads_and_replaces(llama, out, capsys):
    def error_of(*arguments):
        assert run(*arguments) == 1
        return capsys.readouterr().err

    assert run(llama, out) == 0
    assert "--overwrite" in error_of(llama, out)
    assert "is already quantized" in error_of(out, out.with_name("twice"))
    for folder in (llama, llama.parent):
        assert "holds the source" in error_of(llama, folder, "--overwrite")
    assert run(llama, out, "--overwrite", "--format", "mxfp4") == 0
    assert config_in(out)["quantization_config"]["format"] == "mxfp4-pack-quantized"
    assert run(llama, llama / "inside") == 0
    assert files_in(llama / "inside") == files_in(out)


def test_ctrl_c_leaves_nothing(sources, tmp_path, monkeypatch):
    read, calls = Checkpoint.read, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return read(*arguments)

    monkeypatch.setattr(Checkpoint, "read", interrupted)
    assert run(sources / "llama", tmp_path / "out", "--max-shard-size", "1") == 130
    assert not files_in(tmp_path)


class PeakBytes(TorchDispatchMode):
    """Of all the tensors that an op has made or taken and that are still alive."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = (t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor))
        self._alive.update(t.untyped_storage() for t in tensors if not t.is_meta)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_memory_grows_with_neither_layers_nor_experts(tmp_path, kind):
    peaks, experts = [], "num_experts" if kind == "qwen3_moe" else "num_local_experts"
    for layers, count in ((1, 2), (2, 10)):
        source = tmp_path / str(layers)
        model = tiny_model(kind, torch.bfloat16, num_hidden_layers=layers, **{experts: count})
        model.save_pretrained(source)
        with PeakBytes() as memory:
            assert run(source, source / "out", "--max-shard-size", "50KB") == 0
        peaks.append(memory.peak)
    assert 192 * 160 * 3 * 2 < peaks[1] < peaks[0] + 50_000
