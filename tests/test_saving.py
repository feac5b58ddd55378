"""`save_pretrained`, read back by scalemul and by transformers with compressed-tensors."""

import copy
import re

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import scalemul as sm
from oracle import make_tensor, make_weight, values_of
from saved_models import (
    FORMATS,
    assert_same_model,
    config_in,
    files_in,
    in_transformers,
    load,
    tiny_tokenizer,
    wide_llama,
)
from tiny_models import expert_matrices, logits_of, relative_error, tiny_model


@pytest.fixture(scope="module")
def llama():
    return wide_llama()


def small(kind="llama", **changes):
    return tiny_model(kind, torch.bfloat16, num_hidden_layers=1, **changes)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_comes_back_and_loads_in_transformers(llama, tmp_path, format):
    model = sm.quantize_model(copy.deepcopy(llama), format)
    sm.save_pretrained(model, tmp_path)
    assert_same_model(load(tmp_path), model)

    # It rounds FP32 scales to the model's dtype, and decodes byte scales only to BF16.
    dtype = torch.float32 if "_" in format else torch.bfloat16
    theirs = in_transformers(tmp_path, dtype)
    for name, layer in model.named_modules():
        if isinstance(layer, sm.nn.QuantLinear):
            assert torch.equal(theirs.get_submodule(name).weight, values_of(layer.weight).to(dtype))
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert relative_error(logits_of(theirs), logits_of(model).double()) < 0.05


@pytest.mark.parametrize(
    ("kind", "format", "act"),
    [
        ("llama", "nvfp4", None),
        ("llama", "int8_row", "int8_row"),
        ("qwen3_moe", "fp8_block", "fp8_group"),
        ("qwen3_moe", "nvfp4", None),
        ("mixtral", "int8_tensor", None),
        ("gpt_oss", "mxfp4", None),
        ("gpt_oss", "fp8_block", None),
    ],
)
def test_a_model_on_its_device_comes_back(tmp_path, device, kind, format, act):
    model = sm.quantize_model(small(kind).to(device), format, act=act)
    sm.save_pretrained(model, tmp_path / "a", max_shard_size="200KB")
    assert_same_model(loaded := load(tmp_path / "a", device), model)
    # Stacking gave each row of an expert its own scales. They are stored as they were made.
    assert len(config_in(tmp_path / "a")["quantization_config"]["config_groups"]) == 1
    sm.save_pretrained(loaded, tmp_path / "b")
    assert config_in(tmp_path / "b") == config_in(tmp_path / "a")
    assert_same_model(load(tmp_path / "b", device), model)


@pytest.mark.parametrize(
    ("kind", "format", "expert", "router"),
    [
        ("qwen3_moe", "fp8_row", "mlp.experts.3.up_proj", "mlp.gate"),
        ("mixtral", "int8_row", "block_sparse_moe.experts.3.w3", "block_sparse_moe.gate"),
    ],
)
def test_experts_have_their_usual_names(tmp_path, kind, format, expert, router):
    sm.save_pretrained(sm.quantize_model(small(kind).float(), format), tmp_path)
    assert f"model.layers.0.{router}" in config_in(tmp_path)["quantization_config"]["ignore"]
    up = sm.load_weights(tmp_path)[f"model.layers.0.{expert}.weight"]
    theirs = in_transformers(tmp_path, torch.float32).model.layers[0].mlp.experts
    # transformers 5.17 takes FP8 experts through BF16.
    assert relative_error(expert_matrices(theirs)["up"][3], values_of(up)) < 2**-8


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_skipped_experts_are_stored_as_transformers_stores_them(tmp_path, kind):
    model = sm.quantize_model(small(kind), "mxfp8", skip=["experts", "lm_head"])
    sm.save_pretrained(model, tmp_path)
    assert_same_model(load(tmp_path), model)
    theirs = in_transformers(tmp_path, torch.bfloat16)
    for name, tensor in model.named_parameters():
        assert torch.equal(theirs.get_parameter(name), tensor)


def test_a_model_that_turns_its_experts_on_loading(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64}
    text = sizes | {"vocab_size": 64, "num_hidden_layers": 1, "num_experts": 8, "head_dim": 128}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "moe_intermediate_size": 64}
    vision = sizes | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    sm.save_pretrained(sm.quantize_model(model, "fp8_row", skip="experts"), tmp_path)
    assert_same_model(load(tmp_path), model)


def test_mixed_formats_and_static_scales(tmp_path):
    model = small("qwen3_moe")
    sm.quantize_model(model, "nvfp4", act="nvfp4", skip=["self_attn", "lm_head"])
    sm.quantize_model(model, "fp8_tensor", act="fp8_tensor", skip="lm_head")
    sm.quantize_model(model, "int8_group")
    for module in model.model.modules():
        if hasattr(module, "input_scale"):
            module.input_scale = (1 + torch.rand(module.weight.shape[:-2])) / 100
    sm.save_pretrained(model, tmp_path)
    assert len(config_in(tmp_path)["quantization_config"]["config_groups"]) == 3
    assert_same_model(load(tmp_path), model)


def test_transformers_uses_static_scales_as_scalemul_does(tmp_path):
    model = sm.quantize_model(small(), "nvfp4", act="nvfp4", skip=["self_attn", "lm_head"])
    sm.quantize_model(model, "fp8_tensor", act="fp8_tensor")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, sm.nn.QuantLinear)}
    for layer in layers.values():  # small enough to clip, so that a wrong scale shows
        layer.input_scale = 2.0 ** (-12 if layer.act == "nvfp4" else -9)
    sm.save_pretrained(model, tmp_path)
    theirs = in_transformers(tmp_path, torch.bfloat16)
    for name, layer in layers.items():
        x = make_tensor((5, layer.in_features))
        with torch.no_grad():
            assert relative_error(theirs.get_submodule(name)(x), layer(x).double()) < 0.03


def test_prepared_layers_are_stored_in_the_standard_layout(tmp_path, preparing_device):
    model = sm.quantize_model(small("mixtral").to(preparing_device), "mxfp4")
    assert model.lm_head._is_prepared
    sm.save_pretrained(model, tmp_path)
    assert model.lm_head._is_prepared
    assert_same_model(load(tmp_path, preparing_device), model)


def test_auto_is_stored_as_weight_only(tmp_path):
    sm.save_pretrained(sm.quantize_model(small(), "fp8_block", act="auto"), tmp_path)
    assert load(tmp_path).lm_head.act is None


def test_tied_weights_are_stored_once_unless_they_have_come_apart(tmp_path):
    model = sm.quantize_model(small(tie_word_embeddings=True), "fp8_row")
    sm.save_pretrained(torch.compile(model, backend="eager"), tmp_path / "tied")
    assert "lm_head.weight" not in load_file(tmp_path / "tied" / "model.safetensors")
    assert config_in(tmp_path / "tied")["quantization_config"]["ignore"] == ["lm_head"]

    model.lm_head = sm.nn.QuantLinear.from_linear(model.lm_head, "fp8_row")
    sm.save_pretrained(model, tmp_path / "apart")
    assert config_in(tmp_path / "apart")["tie_word_embeddings"] is False
    assert model.config.tie_word_embeddings
    assert_same_model(load(tmp_path / "apart"), model)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    small().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    for name in ("LICENSE", "modeling.py", "training_args.bin", "tokenizer.pkl", "README.md"):
        (folder / name).write_text(name)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


COPIED = ["LICENSE", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"]
WRITTEN = ["config.json", "generation_config.json", "model.safetensors"]


def test_the_sources_tokenizer_and_the_models_settings_are_saved(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = sm.from_pretrained("source", device="cpu", format="mxfp4", progress=False)
    monkeypatch.chdir(source)
    model.generation_config.temperature = 0.25  # without sampling, which transformers won't save
    sm.save_pretrained(model.half(), out := tmp_path / "out")
    assert files_in(out) == sorted(COPIED + WRITTEN)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in COPIED)
    loaded = load(out)
    assert (loaded.dtype, loaded.generation_config.temperature) == (torch.float16, 0.25)

    sm.save_pretrained(loaded, out, overwrite=True)  # over its own source
    assert files_in(out) == sorted(COPIED + WRITTEN)
    sm.save_pretrained(model, out, tokenizer=tiny_tokenizer("other"), overwrite=True)
    assert transformers.AutoTokenizer.from_pretrained(out)("other5")["input_ids"] == [5]


def test_a_tokenizer_in_the_hubs_cache_is_copied_and_a_lost_one_reported(
    source, tmp_path, monkeypatch
):
    repository = tmp_path / "cache" / "models--someone--tiny"
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    for file in source.iterdir():
        (snapshot / file.name).symlink_to(file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    model = sm.quantize_model(small(), "fp8_row")
    model.name_or_path = "someone/tiny"
    sm.save_pretrained(model, out := tmp_path / "out")
    assert files_in(out) == sorted(COPIED + WRITTEN)
    assert not any(file.is_symlink() for file in out.iterdir())

    model.name_or_path = str(tmp_path / "gone")
    with pytest.warns(UserWarning, match="has no tokenizer, since .*gone cannot be reached"):
        sm.save_pretrained(model, out, overwrite=True)
    assert files_in(out) == WRITTEN


def test_any_module_is_saved_for_load_weights(tmp_path):
    layers = torch.nn.Linear(64, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 8)
    model = sm.quantize_model(torch.nn.Sequential(*layers), "mxfp4", skip="2")
    sm.save_pretrained(model, tmp_path)
    loaded = sm.load_weights(tmp_path)
    assert torch.equal(values_of(loaded.pop("0.weight")), values_of(model[0].weight))
    dense = {key: t for key, t in model.state_dict().items() if not key.startswith("0.weight")}
    torch.testing.assert_close(loaded, dense, rtol=0, atol=0)
    assert config_in(tmp_path)["quantization_config"]["ignore"] == ["2"]


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("input_scale", torch.ones(1)), ("table", torch.ones(4, 4, dtype=torch.uint8))],
)
def test_what_would_not_load_replaces_nothing(tmp_path, name, tensor):
    model = torch.nn.Sequential(torch.nn.Linear(8, 4))
    sm.save_pretrained(model, tmp_path)
    model[0].register_buffer(name, tensor)
    with pytest.raises(sm.FormatError, match=f"would not load.*model.safetensors: 0.{name} is"):
        sm.save_pretrained(model, tmp_path, overwrite=True)
    assert list(sm.load_weights(tmp_path)) == ["0.bias", "0.weight"]


def _set(path, value):
    def change(model):
        parent, _, leaf = path.rpartition(".")
        setattr(model.get_submodule(parent), leaf, value)

    return change


def _parameter(*shape, **options):
    return torch.nn.Parameter(torch.zeros(shape, **options))


EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set("lm_head.weight", make_weight(64, 160, element="e5m2")), "lm_head.weight is e5m2"),
        (_set("lm_head.weight", make_weight(99, 160).narrow(0, 3, 64)), "starts at [3, 0] inside"),
        (_set("lm_head._shard", "any"), "lm_head is sharded across ranks"),
        (_set(f"{EXPERTS}.act", "nvfp4"), "gate_up is nvfp4 with no input_scale"),
        (_set(f"{EXPERTS}._first", 0), "only some of its experts"),
        (lambda model: model.lm_head.to("meta"), "lm_head.weight is on the meta device"),
        (_set("model.norm.weight", _parameter(9)), "norm.weight has shape [9]; expected [160]"),
        (_set("model.norm.weight", _parameter(160, dtype=torch.float8_e4m3fn)), "outside a scale"),
        (_set("model.norm", torch.nn.Identity()), "the model has no model.norm.weight"),
        (_set("extra", _parameter(1)), "extra is not in the model that its config describes"),
    ],
)
def test_refusals_come_before_anything_is_made(tmp_path, change, message):
    change(model := sm.quantize_model(small("mixtral"), "fp8_row"))
    with pytest.raises(sm.FormatError, match=re.escape(message)):
        sm.save_pretrained(model, tmp_path / "parent" / "out")
    assert not files_in(tmp_path)


def test_bad_arguments(llama, tmp_path):
    with pytest.raises(sm.FormatError, match="model is a dict; expected"):
        sm.save_pretrained({}, tmp_path)
    with pytest.raises(sm.FormatError, match="tokenizer is a str; expected"):
        sm.save_pretrained(llama, tmp_path, tokenizer="gpt2")
    with pytest.raises(sm.FormatError, match="max_shard_size is 'big'; expected"):
        sm.save_pretrained(llama, tmp_path, max_shard_size="big")
