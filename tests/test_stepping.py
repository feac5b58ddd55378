"""The step that a CUDA graph replays gives what transformers' own loop does."""

import json
import warnings

import pytest
import torch
import transformers

import scalemul as sm
from scalemul._cli import main
from scalemul._tools.bench import redraw
from scalemul._tools.generate.decoding import decode
from scalemul._tools.generate.shortcuts import Shortcuts
from scalemul._tools.generate.stepping import NoGraphError, Stepper
from tiny_models import TOKENS, in_float64, relative_error, rounded_to, tiny_model

MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen3_moe": {},
    "gpt_oss": {},  # sinks, and windows in every other layer
    "gemma3_text": {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "tie_word_embeddings": False,
    },
    "phi": {"partial_rotary_factor": 0.5},
    "glm": {},  # its rotary pairs are neighbours
    "gemma4_text": {  # its last layer has no keys and values of its own
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "sliding_window": 8,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "tie_word_embeddings": False,
    },
}


def stepped_logits(model, tokens, first, **options):
    with torch.inference_mode():
        stepper, tokens = Stepper(model, tokens.shape[1], **options), tokens.to(model.device)
        stepper.start(tokens.flip(1))  # what an earlier sequence leaves must not show
        logits = [stepper.start(tokens[:, :first])]
        logits += [stepper.step(token).clone() for token in tokens[:, first:].split(1, dim=1)]
    return torch.cat(logits)


@pytest.mark.parametrize("kind", MODELS)
def test_each_step_gives_the_logits_of_the_whole_sequence(kind, device):
    model, tokens = tiny_model(kind, **MODELS[kind]), TOKENS[:1]
    expected = rounded_to(model, "mxfp4")(tokens).logits[0, 4:].detach()
    sm.quantize_model(model, "mxfp4").to(device)
    assert relative_error(stepped_logits(model, tokens, 5), expected) < 1e-3


@pytest.mark.parametrize("takes_shortcuts", [True, False])
def test_steps_in_bf16(device, takes_shortcuts):
    model, tokens = tiny_model(), TOKENS[:1]
    expected = in_float64(model)(tokens).logits[0, 4:].detach()
    found = stepped_logits(
        model.to(device, torch.bfloat16), tokens, 5, takes_shortcuts=takes_shortcuts
    )
    assert relative_error(found, expected) < 3e-2


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 3e-2)])
def test_steps_over_a_long_cache(device, dtype, bound):
    model, tokens = tiny_model(max_position_embeddings=600), torch.randint(64, (1, 600))
    expected = in_float64(model)(tokens).logits[0, 596:].detach()
    model.model.layers.to(dtype), model.model.embed_tokens.to(dtype), model.model.norm.to(dtype)
    model.lm_head.to(dtype)  # the rotary frequencies stay FP32
    assert relative_error(stepped_logits(model.to(device), tokens, 597), expected) < bound


def test_shortcuts_cut_the_operations_and_leave_the_model_as_it_was():
    model, counts = tiny_model(), []
    rotate = (file := transformers.models.llama.modeling_llama).apply_rotary_pos_emb
    for takes_shortcuts in (False, True):
        with torch.inference_mode():
            stepper = Stepper(model, 8, takes_shortcuts)
            with torch.profiler.profile() as profile:
                stepper.step(TOKENS[:1, :1])
        counts.append([event.name for event in profile.events()])
    assert [names.count("aten::rms_norm") for names in counts] == [0, 5]
    assert [names.count("aten::neg") for names in counts] == [4, 2]  # once for all layers
    assert file.apply_rotary_pos_emb is rotate
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_norm_that_adds_one_to_its_weight_is_left_alone():
    assert not Shortcuts(tiny_model("gemma"))._norms


def test_decoding_follows_the_generation_config(device):
    model, prompt = sm.quantize_model(tiny_model(), "int8_row").to(device), TOKENS[:1].to(device)
    plain = decode(model, None, prompt, max_new_tokens=12)
    model.generation_config.repetition_penalty = 3.0
    expected = decode(model, None, prompt, max_new_tokens=12)
    assert not torch.equal(expected, plain)
    with torch.inference_mode():
        stepper = Stepper(model, 32)
    assert torch.equal(decode(model, stepper, prompt, max_new_tokens=12), expected)
    model.generation_config.eos_token_id = int(expected[5])
    ended = expected[: expected.tolist().index(int(expected[5])) + 1]
    assert torch.equal(decode(model, stepper, prompt, max_new_tokens=12), ended)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of 'conv'|static cache"),
        ("bloom", {}, r"its step fails \(ValueError"),  # its ALiBi needs a mask of two dimensions
    ],
)
def test_a_model_that_cannot_step_says_why(kind, changes, reason):
    with torch.inference_mode(), pytest.raises(NoGraphError, match=reason):
        Stepper(tiny_model(kind, **changes), 8)


def test_a_step_that_keeps_its_position_as_a_graph_would_is_refused(monkeypatch):
    run = Stepper._run
    monkeypatch.setattr(Stepper, "_run", lambda self: (self._position.fill_(1), run(self))[1])
    with torch.inference_mode(), pytest.raises(NoGraphError, match="its step is wrong by"):
        Stepper(tiny_model(dtype=torch.bfloat16), 8)


def test_coarse_activations_are_not_taken_for_a_wrong_step():
    model = sm.quantize_model(tiny_model(dtype=torch.bfloat16), "mxfp4", act="mxfp4")
    with torch.inference_mode():
        assert Stepper(model, 8).error > 0.1


@pytest.mark.gpu
def test_dense_experts_are_captured():
    model, tokens = tiny_model("qwen3_moe"), TOKENS[:1]
    expected = in_float64(model)(tokens).logits[0, 4:].detach()
    assert relative_error(stepped_logits(model.cuda(), tokens, 5), expected) < 1e-3


@pytest.mark.gpu
def test_a_step_that_reads_a_value_on_the_host_is_not_captured():
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).cuda()
    with torch.inference_mode(), warnings.catch_warnings(action="ignore"):
        with pytest.raises(NoGraphError, match="reads a value on the host"):
            Stepper(model, 8)
        assert len(decode(model, None, TOKENS[:1].cuda(), max_new_tokens=2)) == 2


def test_the_model_suite(tmp_path, capsys, monkeypatch, device):
    monkeypatch.setattr("scalemul._tools.bench.model.run.ROUNDS", 1)
    tiny_model(num_hidden_layers=1).config.save_pretrained(tmp_path)
    saved = tmp_path / "report.json"
    options = f"--format mxfp4 --tokens 3 --device {device}".split()
    assert main(["bench", "--suite=model", f"--model={tmp_path}", f"--save={saved}", *options]) == 0
    shown, (dense, ours) = capsys.readouterr().out, json.loads(saved.read_text())["runs"]
    assert (dense["format"], ours["format"]) == ("bf16", "mxfp4")
    assert ours["weight_bytes"] < dense["weight_bytes"] / 3
    ratio = dense["fused"]["token_ms"] / ours["fused"]["token_ms"]
    assert next(line for line in shown.splitlines() if "mxfp4" in line).split()[3] == f"{ratio:.2f}"
    redraw(saved)
    assert capsys.readouterr().out == shown


def test_the_model_suite_times_no_step_that_is_wrong(tmp_path, capsys, monkeypatch):
    tiny_model().config.save_pretrained(tmp_path)
    monkeypatch.setattr(Stepper, "_mask", lambda self, window: torch.zeros(1, 1, 1, 16).bfloat16())
    assert (
        main(["bench", "--suite=model", f"--model={tmp_path}", "--tokens=3", "--device=cpu"]) == 1
    )
    assert "is wrong by" in capsys.readouterr().err


def test_the_model_suite_counts_new_tokens_against_the_context(tmp_path, capsys):
    transformers.GPT2Config(n_positions=16).save_pretrained(tmp_path)
    options = f"--model={tmp_path}", "--tokens=10", "--device=cpu"
    assert main(["bench", "--suite=model", *options]) == 1
    assert "would have 20 tokens; expected at most 16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model x", "--model needs --suite model"),
        ("--suite model fp4", "model runs alone"),
        ("--suite model --kernel triton", "takes no --kernel"),
        ("--suite model --tokens 1 2", "takes one --tokens"),
    ],
)
def test_the_model_suite_refuses_options_that_it_would_ignore(options, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *options.split()])
    assert message in capsys.readouterr().err
