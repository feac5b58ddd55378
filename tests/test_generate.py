import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import scalemul as sm
from scalemul._cli import main
from scalemul._tools.generate import generate
from tiny_models import tiny_model

FIXTURES = Path(__file__).parent / "fixtures" / "checkpoints"
# transformers matches stop strings only with a tokenizer that can spell the first.
WORDS = ["abcdef", *(f"w{index}" for index in range(1, 64))]
PROMPT = " ".join(WORDS[1:41])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A random two-layer Llama with a tokenizer of whole words."""
    tmp_path = tmp_path_factory.mktemp("saved")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=192,
        intermediate_size=576,
        num_hidden_layers=2,
        num_attention_heads=3,
        max_position_embeddings=128,
        tie_word_embeddings=True,
        initializer_range=0.2,
        eos_token_id=None,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path, dirs_exist_ok=True)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    state = safetensors.torch.load(path.read_bytes())
    edit(state)
    safetensors.torch.save_file(state, path, metadata={"format": "pt"})


def test_prints_the_quantized_models_text_and_a_report(folder, capsys):
    generate(str(folder), "fp8_block", PROMPT, max_new_tokens=6, device="cpu")
    text, report = capsys.readouterr().out.split("\n\n")

    model = transformers.LlamaForCausalLM.from_pretrained(folder, use_kernels=False)
    tokens = sm.quantize_model(model, "fp8_block").generate(
        torch.arange(1, 41)[None], max_new_tokens=6
    )
    assert text.split() == [WORDS[token] for token in tokens[0, 40:]]
    assert "14 layers in fp8_block, on cpu" in report
    assert "1.9 MiB -> 0.9 MiB of weights: 0.9 MiB saved (49%)" in report
    assert re.search(r"[\d.]+ tokens a second: 6 in", report)
    assert "prompt (40 tokens): reference x 14" in report
    assert "each new token: reference x 14" in report
    assert "Cache" not in report


def test_the_command_takes_kv_format(folder, capsys, device):
    options = ["--format=int8_row", "--act=int8_row", "--max-new-tokens=3", "--device", device]
    assert main(["generate", str(folder), "--prompt", PROMPT, "--kv-format=fp8_row", *options]) == 0
    text, report = capsys.readouterr().out.split("\n\n")
    assert len(text.split()) == 3
    assert "\nCache    fp8_row for 48 tokens: 38.2 KiB, 53% of the 72.0 KiB in 16 bits\n" in report
    kernel = "reference" if device == "cpu" else r"(?!reference)\w+"
    ops = rf"\(int8_row\) x .*, rope on {kernel} x 2, %s on %s x 2\b"
    packed = "torch_sdpa" if device == "cpu" else kernel
    assert re.search(rf"prompt \(40 tokens\): .*{ops % ('attention', packed)}", report)
    assert re.search(rf"each new token: .*{ops % ('paged_attention', kernel)}", report)
    assert ("under a CUDA graph" in report) == (device == "cuda")


def test_a_quantized_checkpoint_of_experts_takes_a_kv_format(folder, capsys, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = sm.quantize_model(tiny_model("qwen3_moe", torch.float16, head_dim=64), "fp8_row")
    sm.save_pretrained(model, folder / "out", tokenizer=tokenizer)
    generate(str(folder / "out"), None, "w5", max_new_tokens=2, device=device, kv_format="fp16")
    report = capsys.readouterr().out
    assert "Cache    fp16 for 16 tokens: 16.0 KiB\n" in report
    assert ("under a CUDA graph" in report) == (device == "cuda")


def test_a_model_that_takes_no_kv_format_is_refused_before_its_weights_are_read(folder):
    edit_config(folder, head_dim=48)
    (folder / "model.safetensors").unlink()
    with pytest.raises(sm.FormatError, match="cannot run with a kv_format: its head size is 48"):
        generate(str(folder), None, PROMPT, kv_format="fp8_row")


def test_the_command_takes_act(folder, capsys):
    options = ["--format=int8_row", "--act=int8_row", "--max-new-tokens=1", "--device=cpu"]
    assert main(["generate", str(folder), "--prompt", PROMPT, *options]) == 0
    report = capsys.readouterr().out
    assert "14 layers in int8_row with act=int8_row, on cpu" in report
    assert "prompt (40 tokens): reference (int8_row) x 14" in report


@pytest.mark.parametrize(
    ("options", "shown"),
    [([], "mxfp4 with act=mxfp8, on"), (["--act=none"], "mxfp4, on")],
)
def test_a_quantized_checkpoint_runs_as_it_is_stored(folder, capsys, device, options, shown):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = sm.quantize_model(tiny_model("qwen3_moe", torch.bfloat16), "mxfp4", act="mxfp8")
    sm.save_pretrained(model, folder / "out", tokenizer=tokenizer)
    options = [*options, "--max-new-tokens=3", "--device", device]
    assert main(["generate", str(folder / "out"), "--prompt", PROMPT, *options]) == 0
    text, report = capsys.readouterr().out.split("\n\n")
    assert len(text.split()) == 3
    assert f"2 layers of experts in {shown}" in report
    assert re.search(r"each new token: .*moe on \w+.* x 2", report)
    assert ("under a CUDA graph" in report) == (device == "cuda")


@pytest.mark.parametrize("name", ["modelopt_nvfp4_experts", "quark_mixed"])
def test_a_producers_checkpoint_runs_with_a_bom_in_each_config(folder, capsys, name):
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    model = sm.from_pretrained(folder, device="cpu")
    tokens = model.generate(torch.tensor([[5, 3]]), max_new_tokens=3)
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    generate(str(folder), None, "w5 w3", max_new_tokens=3, device="cpu")
    assert capsys.readouterr().out.split()[:3] == [WORDS[token] for token in tokens[0, 2:]]


def test_the_generation_config_ends_the_text_but_chooses_no_search_or_cache(folder, capsys, device):
    def text_with(**settings):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        generate(str(folder), "fp8_block", PROMPT, max_new_tokens=4, device=device)
        return capsys.readouterr().out.split("\n\n")[0].split()

    words = text_with()
    others = {"penalty_alpha": 0.6, "top_k": 4, "cache_implementation": "quantized"}
    found = text_with(do_sample=True, stop_strings=[words[1]], **others)
    assert found == words[: words.index(words[1]) + 1]


def test_uses_the_chat_template(folder, capsys):
    (folder / "chat_template.jinja").write_text(
        "w1 {{ messages[0].content }} w2{% if add_generation_prompt %} w3{% endif %}"
    )
    generate(str(folder), "fp8_block", "w7 w8", max_new_tokens=1, device="cpu")
    assert "prompt (5 tokens)" in capsys.readouterr().out


@pytest.mark.gpu
def test_takes_the_gpu_and_its_kernels_by_default(folder, capsys):
    generate(str(folder), "fp8_block", PROMPT, max_new_tokens=6)
    text, report = capsys.readouterr().out.split("\n\n")
    assert len(text.split()) == 6
    assert "reference x" not in report
    assert "under a CUDA graph" in report
    if torch.cuda.get_device_capability() == (9, 0):
        assert "prompt (40 tokens): cuda_tiled x 14" in report
        assert "each new token: cuda_decode x 14" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp9"}, "format is 'fp9'"),
        ({"act": "fp9"}, "act is 'fp9'"),
        ({"kv_format": "mxfp4"}, "kv_format is 'mxfp4'; expected fp8_tensor, fp8_row or bf16"),
        ({"kv_format": "fp16"}, "kv_format is 'fp16'; expected .* bf16, the model's own"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": " "}, "prompt has no tokens"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"max_new_tokens": 89}, "prompt has 40 tokens.* at most 128"),
        ({"device": "cuda:99"}, "device is 'cuda:99'; expected one of .*cpu"),
    ],
)
def test_bad_arguments(folder, arguments, message):
    with pytest.raises(sm.FormatError, match=message):
        generate(**{"model": str(folder), "format": "fp8_block", "prompt": PROMPT} | arguments)


def test_a_tokenizer_with_more_words_than_the_model(folder):
    edit_config(folder, vocab_size=40)
    with pytest.raises(sm.FormatError, match="prompt has token 40; expected tokens below 40"):
        generate(str(folder), "fp8_block", PROMPT)


def only_a_pickle(folder, name="pytorch_model.bin"):
    path = folder / "model.safetensors"
    state = safetensors.torch.load(path.read_bytes())
    torch.save(state, folder / name)
    path.unlink()
    return state


def pickle_behind_the_index(folder):
    index = {"metadata": {}, "weight_map": dict.fromkeys(only_a_pickle(folder, "a.bin"), "a.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def pickle_named_in_the_config(folder):
    only_a_pickle(folder, "adapter_model.bin")
    edit_config(folder, transformers_weights="adapter_model.bin")


def custom_code(folder):
    (folder / "custom.py").write_text("raise SystemExit('the custom code ran')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})


def quantized_already(folder):
    model = sm.from_pretrained(folder, format="int8_row", device="cpu")
    sm.save_pretrained(model, folder / "out")
    for file in (folder / "out").iterdir():
        file.replace(folder / file.name)


def quantized_without_saying_so(folder):
    scale = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(())}
    edit_weights(folder, lambda state: state.update(scale))


def missing_a_tensor(folder):
    edit_weights(folder, lambda state: state.pop("model.norm.weight"))


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (only_a_pickle, "has no model.safetensors"),
        (pickle_behind_the_index, 'is "a.bin"; expected weights in safetensors'),
        (pickle_named_in_the_config, "adapter_model.bin.* safetensors"),
        (custom_code, "custom code"),
        (quantized_already, "already quantized .*is int8_row"),
        (quantized_without_saying_so, "up_proj.weight_scale"),
        (missing_a_tensor, "lacks 1 of its tensors, model.norm.weight"),
        (cut_short, "model.safetensors"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused_in_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(sm.CheckpointError, match=message) as caught:
        generate(str(folder), "fp8_block", PROMPT)
    assert str(folder) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_sharded_checkpoint_loads(folder, capsys):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, use_kernels=False)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="1MB")
    assert (folder / "model.safetensors.index.json").exists()
    generate(str(folder), "fp8_block", PROMPT, max_new_tokens=1, device="cpu")
    assert "14 layers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "absent' is not a folder"), ("", "has no model.safetensors")],
)
def test_a_folder_that_is_absent_or_empty(tmp_path, name, message):
    with pytest.raises(sm.CheckpointError, match=message):
        generate(str(tmp_path / name), "fp8_block", PROMPT)


def test_without_transformers_the_error_names_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(sm.ScalemulError, match=r"pip install .*\[transformers\]"):
        generate(str(folder), "fp8_block", PROMPT)
