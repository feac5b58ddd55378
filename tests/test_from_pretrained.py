"""Whole models from checkpoints, against their dequantized originals in float64."""

import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import scalemul as sm
from checkpointing import (
    FP8,
    GPT_OSS,
    compress,
    edit_json,
    fp8_tensors,
    gpt_oss_tensors,
    write,
)
from tiny_models import TOKENS, in_float64, logits_of, relative_error, rounded_to, tiny_model

LOADING = Path(__file__).parents[1] / "benchmarks" / "loading.py"
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


def load(folder, **options):
    return sm.from_pretrained(folder, **{"device": "cpu", "progress": False} | options)


def as_stored(model, folder):
    """Its tensors under the names that transformers gives them on disk."""
    model.save_pretrained(folder)
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def modelopt_tensors(module, w):
    parts = {"weight": w.data, "weight_scale": w.scale, "weight_scale_2": w.global_scale}
    return {f"{module}.{name}": t for name, t in parts.items()} | {
        f"{module}.input_scale": torch.tensor(len(module) / 1e4)
    }


def quantized_checkpoint(folder, kind, format="fp8_block", edit=None, **changes):
    """Each projection is quantized on its own. Also gives the model that holds those values."""
    model = tiny_model(kind, **changes)
    tensors, values = {}, as_stored(model, folder / "dense")
    parts, config = {
        "fp8_block": (fp8_tensors, FP8),
        "nvfp4": (modelopt_tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        "mxfp4": (gpt_oss_tensors, GPT_OSS),
    }[format]
    for name, t in values.items():
        if kind == "gpt_oss" and name.endswith("_proj"):
            w = sm.quantize(t.mT.contiguous(), format)
            tensors |= parts(name, w)
            values[name] = w.dequantize().mT.contiguous()
        elif kind != "gpt_oss" and name.endswith(
            ("_proj.weight", "w1.weight", "w2.weight", "w3.weight")
        ):
            tensors |= parts(name.removesuffix(".weight"), w := sm.quantize(t, format))
            values[name] = w.dequantize()
        else:
            tensors[name] = t
    settings = json.loads((folder / "dense" / "config.json").read_text())
    write(folder / "dense", values, metadata={"format": "pt"}, **settings)
    original = type(model).from_pretrained(folder / "dense", use_kernels=False)
    if edit:
        edit(tensors)
    return write(folder / "quantized", tensors, config, shards=3, **settings), original


@pytest.mark.parametrize(
    ("kind", "format", "path"),
    [
        ("llama", "fp8_block", None),
        ("qwen3_moe", "fp8_block", "moe"),
        ("qwen3_moe", "nvfp4", "grouped_linear"),  # gate and up have global scales of their own
        ("mixtral", "fp8_block", "moe"),
        ("gpt_oss", "mxfp4", "moe"),
    ],
)
def test_it_matches_its_dequantized_original(tmp_path, kind, format, path, device):
    folder, original = quantized_checkpoint(tmp_path, kind, format)
    expected = logits_of(in_float64(original))
    model = load(folder, device=device, act=None)
    assert type(model) is type(original)
    assert not model.training
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {device}
    assert path is None or f"runs as {path}" in repr(model)
    assert relative_error(logits_of(model), expected) < 1e-3

    # In BF16 a token near a tie may take another expert, so the middle token's error counts.
    narrow = logits_of(load(folder, device=device, act=None, dtype=torch.bfloat16))
    assert ((narrow - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 3e-2


def test_activations_are_quantized_as_the_checkpoint_says_unless_the_user_chooses(tmp_path):
    folder, _ = quantized_checkpoint(tmp_path, "qwen3_moe", "nvfp4")
    for act, wanted, is_static in [
        ("checkpoint", "nvfp4", True),
        ("nvfp4", "nvfp4", True),
        ("fp8_tensor", "fp8_tensor", False),
        (None, None, False),
    ]:
        layer = load(folder, act=act).model.layers[1]
        query, experts = layer.self_attn.q_proj, layer.mlp.experts
        assert query.act == experts.act == wanted
        assert (query.input_scale is not None) == (experts.up.input_scale is not None) == is_static
        if is_static:
            assert experts.up.input_scale[2] == torch.tensor(len(EXPERT) / 1e4)
            assert experts.gate.input_scale[2] == torch.tensor((len(EXPERT) + 2) / 1e4)


@pytest.mark.parametrize("module", [EXPERT, "model.layers.0.self_attn.o_proj"])
def test_a_layer_that_was_never_calibrated_still_loads_weight_only(tmp_path, module):
    zero = {f"{module}.input_scale": torch.zeros(())}
    folder, original = quantized_checkpoint(
        tmp_path, "qwen3_moe", "nvfp4", lambda t: t.update(zero)
    )
    with pytest.raises(sm.CheckpointError, match=f"{module}.input_scale holds 0.0"):
        load(folder)
    assert relative_error(logits_of(load(folder, act=None)), logits_of(original)) < 1e-3


def test_static_activations_give_the_producers_own_logits(tmp_path):
    model = tiny_model()
    settings = model.config.to_dict() | {"architectures": None}
    folder = compress(model, tmp_path, {"FP8": ["Linear"]}, ["lm_head"], **settings)
    expected = logits_of(model).double()  # it still rounds its activations
    assert relative_error(logits_of(load(folder)), expected) < 2e-2
    assert relative_error(logits_of(load(folder, act=None)), expected) > 4e-2


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss"])
def test_a_dense_checkpoint_loads_as_it_is_or_as_quantize_model_would_leave_it(
    tmp_path, kind, device
):
    model = tiny_model(kind)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    loaded = load(tmp_path)
    assert all(torch.equal(t, loaded.state_dict()[name]) for name, t in model.state_dict().items())
    assert torch.equal(logits_of(loaded), logits_of(model))
    for format in ("fp8_block", "nvfp4"):
        loaded = load(tmp_path, format=format, device=device)
        assert relative_error(logits_of(loaded), logits_of(rounded_to(model, format))) < 1e-3
    options = {"act": "int8_row", "skip": ["lm_head", "layers.0"]}
    converted = sm.quantize_model(copy.deepcopy(model).to(device), "int8_row", **options)
    loaded = load(tmp_path, format="int8_row", device=device, **options)
    assert repr(loaded) == repr(converted)
    assert torch.equal(logits_of(loaded), logits_of(converted))


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "fp8_block"), ("gpt_oss", "mxfp4")])
def test_generate_static_caches_and_compile(tmp_path, kind, format, device):
    folder, original = quantized_checkpoint(tmp_path, kind, format, num_hidden_layers=1)
    model, prompt = load(folder, act=None, device=device), TOKENS[:1, :6]
    expected = original.generate(prompt, max_new_tokens=5)
    for cache in ("dynamic", "static"):  # on a GPU the second compiles, and captures a graph
        found = model.generate(prompt.to(device), max_new_tokens=5, cache_implementation=cache)
        assert torch.equal(found.cpu(), expected)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(logits_of(compiled), logits_of(in_float64(original))) < 1e-3


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_what_transformers_own_save_pretrained_writes_loads_again(tmp_path, kind, device):
    model = sm.quantize_model(tiny_model(kind, torch.bfloat16).to(device), "nvfp4")
    model.lm_head.act, model.lm_head.input_scale = "nvfp4", 1e-3
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, device=device)
    loaded.model.rotary_emb = model.model.rotary_emb
    assert torch.equal(logits_of(loaded), logits_of(model))


def test_tied_weights_stay_tied_unless_the_checkpoint_stores_them_apart(tmp_path):
    source = tiny_model(tie_word_embeddings=True)
    tensors, settings = as_stored(source, tmp_path), source.config.to_dict()
    table = tensors["model.embed_tokens.weight"]
    for head in ({}, {"lm_head.weight": table}):
        model = load(write(tmp_path, tensors | head, **settings), format="fp8_row")
        assert model.lm_head.weight is model.model.embed_tokens.weight
    head = sm.quantize(table, "fp8_block")
    model = load(write(tmp_path, tensors | fp8_tensors("lm_head", head), FP8, **settings))
    model.tie_weights()
    assert torch.equal(model.lm_head.weight.dequantize(), head.dequantize())
    assert torch.equal(model.model.embed_tokens.weight, table)


def test_a_base_models_checkpoint_and_another_class(tmp_path):
    source = tiny_model("qwen3_moe", tie_word_embeddings=True)
    source.model.save_pretrained(tmp_path)
    assert type(load(tmp_path)) is type(source.model)
    model = load(tmp_path, model_class=transformers.AutoModelForCausalLM)
    assert torch.equal(logits_of(model), logits_of(source))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_llama_4s_experts_stay_packed(tmp_path, is_stacked, device):
    options = {"num_local_experts": 4, "intermediate_size_mlp": 64, "num_hidden_layers": 1}
    source, name = tiny_model("llama4_text", **options), "model.layers.0.feed_forward.experts"
    tensors = as_stored(source, tmp_path)
    for part, stack in source.get_submodule(name).named_parameters():
        w = sm.quantize(tensors.pop(f"{name}.{part}").mT.contiguous(), "e4m3[32x32]")
        stack.data = w.dequantize().mT.contiguous()
        if is_stacked:
            tensors |= {f"{name}.{part}": w.T.data, f"{name}.{part}_scale_inv": w.T.scale}
            continue
        roles = part.split("_")[:-1]
        for index, (at, role) in itertools.product(range(4), enumerate(roles)):
            data, scale = (t[index].chunk(len(roles))[at] for t in (w.data, w.scale))
            module = f"{name}.{index}.{role}_proj"
            tensors |= {f"{module}.weight": data, f"{module}.weight_scale_inv": scale}
    tensors = {key: t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items()}
    scheme = FP8 | {"weight_block_size": [32, 32]}
    folder = write(tmp_path, tensors, scheme, **source.config.to_dict())
    model = load(folder, act=None, device=device)
    assert "runs as moe" in repr(model)
    assert relative_error(logits_of(model), logits_of(in_float64(source))) < 1e-3


def test_quantized_stacks_that_transformers_would_transpose(tmp_path):
    text = tiny_model("qwen3_moe", num_hidden_layers=1).config.to_dict()
    del text["model_type"]
    text["rope_parameters"]["mrope_section"] = [4, 6, 6]
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 160, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    source = transformers.Qwen3VLMoeModel(config)
    tensors, name = source.state_dict(), "language_model.layers.0.mlp.experts"
    stacks = {}
    for part in ("gate_up", "down"):  # Qwen stores them as [E, K, N]
        w = sm.quantize(tensors[key := f"{name}.{part}_proj"].mT.contiguous(), "fp8_block")
        tensors[key], tensors[f"{key}_scale_inv"], stacks[part] = w.data, w.scale, w.dequantize().mT
    folder = write(tmp_path, tensors, FP8, **config.to_dict())
    experts = load(folder, model_class=type(source)).get_submodule(name)
    for part, expected in stacks.items():
        assert torch.equal(experts.get_submodule(part).weight.dequantize(), expected)


def test_layers_for_multi_token_prediction_are_passed_over(tmp_path):
    edit = adding("model.layers.2.mlp.up_proj")
    folder, original = quantized_checkpoint(tmp_path, "llama", edit=edit)
    edit_json(folder / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    assert relative_error(logits_of(load(folder, act=None)), logits_of(original)) < 1e-3


def test_a_frozen_table_that_is_not_stored_is_computed_and_a_dense_scale_is_spare(tmp_path):
    sizes = {"vocab_size": 16, "d_model": 16, "encoder_layers": 0, "decoder_layers": 0}
    config = transformers.MarianConfig(**sizes, pad_token_id=0, decoder_start_token_id=0)
    source = transformers.MarianMTModel(config)
    tensors = as_stored(source, tmp_path) | {"logit_scale": torch.ones(())}
    assert "model.encoder.embed_positions.weight" not in tensors
    with pytest.warns(UserWarning, match="logit_scale"):
        loaded = load(write(tmp_path, tensors, **source.config.to_dict())).state_dict()
    assert all(torch.equal(t, loaded[name]) for name, t in source.state_dict().items())


def test_what_cannot_stay_as_stored_is_warned_of(tmp_path):
    table = sm.quantize(torch.randn(64, 160), "fp8_block")

    def edit(tensors):
        tensors |= fp8_tensors("model.embed_tokens", table) | {"extra.weight": torch.ones(2)}

    folder, _ = quantized_checkpoint(tmp_path, "llama", edit=edit)
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        model = load(folder)
    unused, widened = (str(each.message) for each in caught)
    assert "no place for 1 tensors" in unused
    assert "model.embed_tokens.weight first, were dequantized" in widened
    assert torch.equal(model.model.embed_tokens.weight, table.dequantize())


def test_configs_as_people_save_them(tmp_path, capsys):
    folder, _ = quantized_checkpoint(tmp_path, "llama")
    expected = logits_of(load(folder))
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    edit_json(folder / "config.json", lambda c: c.update(note=1, attn_implementation="org/code"))
    edit_json(folder / "config.json", lambda c: [c.pop("architectures"), c.pop("dtype")])
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=1)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    capsys.readouterr()
    model = sm.from_pretrained(str(folder), device="cpu")
    assert "Loading: 100%" in capsys.readouterr().err
    assert model.generation_config.eos_token_id == 7
    assert torch.equal(logits_of(model), expected)


def without(module):
    return lambda tensors: [tensors.pop(f"{module}.weight{end}", 0) for end in ("", "_scale_inv")]


def adding(module, shape=(192, 160)):
    return lambda t: t.update(fp8_tensors(module, sm.quantize(torch.ones(shape), "fp8_block")))


def with_one_dense_expert(tensors):
    del tensors[f"{EXPERT}.weight_scale_inv"]
    tensors[f"{EXPERT}.weight"] = torch.ones(192, 160)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("model.norm"), "lacks 1 of its tensors, model.norm.weight"),
        (without(EXPERT), f"lacks 1 of its tensors, {EXPERT}.weight"),
        (adding(EXPERT, (160, 160)), rf"safetensors: {EXPERT}.weight has shape \[160, 160\]"),
        (adding("lm_head"), r"safetensors: lm_head.weight has shape \[192, 160\]; expected \[64"),
        (adding("model.layers.2.mlp.up_proj"), "layers.2.mlp.up_proj.weight has no place"),
        (adding("model.layers.1.mlp.experts.4.up_proj"), "experts.4.up_proj.weight has no place"),
        (adding("model.layers.1.mlp.experts.2.w3"), "w3.weight repeats"),
        (with_one_dense_expert, f"safetensors: {EXPERT}.weight has no scale"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(tmp_path, edit, message):
    folder, _ = quantized_checkpoint(tmp_path, "qwen3_moe", edit=edit)
    with pytest.raises(sm.CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "meta"}, "device is 'meta'"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"dtype": torch.int8}, "dtype torch.int8"),
        ({"format": "bf16"}, "format is bf16"),
        ({"act": "fp9"}, "act is 'fp9'"),
        ({"model_class": "llama"}, "model_class is 'llama'"),
        ({"skip": "lm_head"}, "skip only with a format"),
    ],
)
def test_bad_arguments_are_refused_before_any_download(options, message):
    with pytest.raises(sm.FormatError, match=message):
        load("./absent", **options)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_loading_peaks_at_the_packed_size_and_twice_the_largest_tensor(tmp_path, device):
    config = tiny_model().config.to_dict() | {"dtype": "bfloat16", "num_hidden_layers": 6}
    config |= {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 32768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = f"--model {tmp_path} --format fp8_block --times 1 --device {device} --json"
    output = subprocess.check_output([sys.executable, LOADING, *options.split()])
    rows = json.loads(output)
    assert len(rows) == 2
    for row in rows:
        assert row["packed"] / 2 < row["peak"] <= row["packed"] + 2 * row["largest"]
