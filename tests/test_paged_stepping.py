"""Models on a paged cache give transformers' own logits, or are refused."""

import warnings

import pytest
import torch
import transformers

import scalemul as sm
from scalemul._tools.generate import paged_stepping
from scalemul._tools.generate.decoding import decode
from scalemul._tools.generate.families import FAMILIES, check_paging
from scalemul._tools.generate.paged_stepping import PagedStepper
from scalemul._tools.generate.report import describe_cache
from tiny_models import TOKENS, in_float64, relative_error, tiny_model

SEQUENCE, PROMPT = TOKENS[:1], 14  # the steps cross into a second page
SMALL = {"head_dim": 64, "hidden_size": 64, "intermediate_size": 64}
WINDOW = {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
YARN = {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
CHANGES = {
    "llama": {"rope_parameters": LLAMA3},
    "mistral": WINDOW,
    "ministral": MIXED,
    "mixtral": {"rope_parameters": LINEAR, "output_router_logits": True},
    "qwen2": MIXED | YARN | {"use_sliding_window": True},
    # Its attention is not told of its window.
    "qwen2_moe": MIXED
    | EXPERTS
    | {"use_sliding_window": True, "shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": WINDOW | EXPERTS | {"use_sliding_window": True},
    "gemma": {"head_dim": 256, "num_key_value_heads": 1},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gemma3_text": MIXED
    | {
        "rope_parameters": {
            "full_attention": LINEAR,
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        }
    },
    "gpt_oss": YARN,  # sinks, and a window in every other layer
}


def model_of(kind="llama", dtype=torch.float32, **changes):
    return tiny_model(kind, dtype, **SMALL | CHANGES.get(kind, {}) | changes)


def own_logits(model, stored=lambda t: t):
    """In float64. Keys and values pass through `stored`, but not for the prompt's own queries."""
    twin, cache = in_float64(model), transformers.DynamicCache()
    twin.set_attn_implementation("eager")
    twin.config.output_router_logits = False
    update = cache.update

    def storing(keys, values, *args, **kwargs):
        held = update(stored(keys), stored(values), *args, **kwargs)
        return (keys, values) if held[0].shape == keys.shape else held

    cache.update = storing
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the argument's old name
        parts = SEQUENCE.tensor_split([PROMPT], dim=1)
        logits = [twin(part, past_key_values=cache).logits[0] for part in parts]
    return torch.cat(logits)[PROMPT - 1 :]


def in_fp8_rows(t):
    scale = t.abs().amax(-1, keepdim=True) / 448
    return (t / scale).to(torch.float8_e4m3fn).double() * scale


@torch.inference_mode()
def stepper_of(model, kv_format):
    return PagedStepper(model, SEQUENCE.shape[1], kv_format)


@torch.inference_mode()
def paged_logits(stepper, device="cpu"):
    tokens = SEQUENCE.to(device)
    stepper.start(tokens.flip(1))  # what an earlier sequence leaves must not show
    logits = [stepper.start(tokens[:, :PROMPT])]
    logits += [stepper.step(token).clone() for token in tokens[:, PROMPT:].split(1, dim=1)]
    return torch.cat(logits)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_gives_its_own_logits(kind):
    model = model_of(kind)
    assert relative_error(paged_logits(stepper_of(model, "fp32")), own_logits(model)) < 1e-4


def test_steps_read_rows_of_fp8():
    model = model_of()
    found = paged_logits(stepper_of(model, "fp8_row"))
    assert relative_error(found, own_logits(model, in_fp8_rows)) < 1e-3
    assert relative_error(found, own_logits(model)) > 5e-3


def test_one_scale_loses_about_what_rows_do_and_the_report_says_when_it_is_outgrown():
    model = model_of()
    stepper, exact = stepper_of(model, "fp8_tensor"), own_logits(model)
    by_rows = relative_error(own_logits(model, in_fp8_rows), exact)
    assert by_rows / 2 < relative_error(paged_logits(stepper), exact) < by_rows * 2
    assert describe_cache(stepper.cache).endswith("50% of the 32.0 KiB in 16 bits")
    with torch.inference_mode():
        model.model.layers[1].self_attn.v_proj.weight.mul_(1000)
        stepper.step(SEQUENCE[:, :1])
        assert "values reached the end of its range" in describe_cache(stepper.cache)
        stepper.start(SEQUENCE)  # a prompt makes room for itself
        stepper.step(SEQUENCE[:, :1])
    assert stepper.cache.count_saturated() == 0


def test_a_long_prompt_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(paged_stepping, "_PIECE", 6)
    model, passes = model_of("gpt_oss"), []
    stepper = stepper_of(model, "fp32")
    with model.model.norm.register_forward_pre_hook(lambda _, x: passes.append(x[0].shape[1])):
        assert relative_error(paged_logits(stepper), own_logits(model)) < 1e-4
    assert passes[:8] == [6, 6, 6, 2, 6, 6, 2, 1]


def test_the_model_is_left_as_it_was():
    model = model_of()
    model.generation_config.repetition_penalty = 3.0
    expected = decode(model, None, SEQUENCE[:, :PROMPT], max_new_tokens=6)
    found = decode(model, stepper_of(model, "fp32"), SEQUENCE[:, :PROMPT], max_new_tokens=6)
    assert torch.equal(found, expected)
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(decode(model, None, SEQUENCE[:, :PROMPT], max_new_tokens=6), expected)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("llama", {"head_dim": 96}, "head size is 96; expected 64, 128 or 256"),
        ("qwen2", {"hidden_size": 2560, "num_attention_heads": 32}, "head size is 80"),
        ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ("gemma3_text", {"rope_scaling": LINEAR | {"rope_type": "dynamic"}}, "is 'dynamic'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("deepseek_v3", {}, r"latent attention \(MLA\)"),
        ("bloom", {}, "model_type is 'bloom'; expected llama, mistral"),
    ],
)
def test_a_config_is_enough_to_refuse_a_model(kind, changes, reason):
    with pytest.raises(sm.FormatError, match=reason):
        check_paging(transformers.AutoConfig.for_model(kind, **changes), "fp8_row", torch.bfloat16)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("cohere", "its step is wrong by"), ("phi", "not come straight after a rotary")],
)
def test_a_family_whose_code_has_changed_is_refused(monkeypatch, kind, reason):
    """Cohere's pairs are neighbours, and Phi rotates a part of each head."""
    monkeypatch.setattr("scalemul._tools.generate.families.FAMILIES", (kind,))
    with pytest.raises(sm.FormatError, match=reason):
        stepper_of(model_of(kind, initializer_range=0.3), "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "kv_format"),
    [
        ("llama", "bf16"),
        ("llama", "fp8_row"),
        ("llama", "fp8_tensor"),
        ("gemma2", "fp8_row"),
        ("gpt_oss", "fp8_row"),
    ],
)
def test_a_replay_equals_an_eager_step_and_is_near_the_cpus(kind, kv_format):
    # With every expert chosen, no rounding can send a token to another.
    model = model_of(
        kind, torch.bfloat16, **{"num_experts_per_tok": 4} if kind == "gpt_oss" else {}
    )
    sm.quantize_model(model, "int8_row")
    on_cpu = paged_logits(stepper_of(model, kv_format))
    stepper = stepper_of(model.cuda(), kv_format)
    assert (stepper.no_graph, stepper._graph is None) == (None, False)
    replayed = paged_logits(stepper, "cuda")
    assert relative_error(replayed, on_cpu.double()) < (3e-2 if kv_format == "bf16" else 5e-2)
    stepper._graph = None
    assert torch.equal(paged_logits(stepper, "cuda"), replayed)


@pytest.mark.gpu
@pytest.mark.parametrize("no_graph", [None, "its step reads a value on the host"])
def test_a_step_runs_on_the_paged_cache_with_a_graph_or_without(no_graph):
    model = model_of()  # in FP32, which only the reference takes
    expected = own_logits(model, in_fp8_rows)
    if no_graph:
        model.lm_head.register_forward_hook(lambda _, args, out: out + 0 * out.sum().item())
    stepper = stepper_of(model.cuda(), "fp8_row")
    assert stepper.no_graph == no_graph
    assert relative_error(paged_logits(stepper, "cuda"), expected) < 3e-3
