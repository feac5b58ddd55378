"""SmolLM2 with real text. SCALEMUL_TEST_MODEL names another copy of it: a Hub name or a folder.

SCALEMUL_TEST_FORMAT and SCALEMUL_TEST_ACT choose what the perplexity is measured for, and
SCALEMUL_TEST_KV the cache's format.
SCALEMUL_TEST_SAVED names the formats that go through `scalemul quantize`, with commas, or `all`.
"""

import copy
import os
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._pytree import tree_map_only

import scalemul as sm
from saved_models import FORMATS
from scalemul._cli import main
from scalemul._tools.generate.paged_stepping import PagedStepper

MODEL = os.environ.get("SCALEMUL_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
FORMAT, ACT = (
    os.environ.get("SCALEMUL_TEST_FORMAT", "fp8_block"),
    os.environ.get("SCALEMUL_TEST_ACT"),
)
KV_FORMAT = os.environ.get("SCALEMUL_TEST_KV", "fp8_row")
SAVED = os.environ.get("SCALEMUL_TEST_SAVED", "fp8_group")
PASSAGE = (Path(__file__).parent / "fixtures" / "passage.txt").read_text()
LAYERS = 3
PROJECTIONS = 7  # q, k, v, o, gate, up and down


def load():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return model, tokenizer(PASSAGE, return_tensors="pt")["input_ids"]


def losses_of(logits, tokens):
    return F.cross_entropy(logits.float(), tokens[0, 1:], reduction="none")


@torch.no_grad()
def own_losses(model, tokens):
    return losses_of(model(tokens[:, :-1], use_cache=False).logits[0], tokens)


def perplexity(losses):
    return losses.mean().exp().item()


@pytest.fixture(scope="module")
def dense_losses():
    return own_losses(*load())


def fast_bf16_products():
    """FP32 sums rounded once, as in BF16's own product, which most CPUs take far longer over."""
    own = F.linear
    return mock.patch.object(F, "linear", lambda x, w, _: own(x.float(), w.float()).to(x.dtype))


def test_perplexity_is_near_bf16_s(dense_losses):
    """Within 5% for 8 bits. Rounding so small a model to 4 bits costs it far more."""
    model, tokens = load()
    assert model.dtype == torch.bfloat16
    sm.quantize_model(model, FORMAT, act=ACT)
    dense, quantized = perplexity(dense_losses), perplexity(own_losses(model, tokens))
    print(f"perplexity on {tokens.numel()} tokens: BF16 {dense:.3f}, {FORMAT} {quantized:.3f}")
    layers = sum(isinstance(module, sm.nn.QuantLinear) for module in model.modules())
    assert layers == PROJECTIONS * model.config.num_hidden_layers
    assert model.lm_head.weight is model.model.embed_tokens.weight
    four_bit_operands = sum(str(name).endswith("fp4") for name in (FORMAT, ACT))
    assert quantized == pytest.approx(dense, rel=(0.05, 0.5, 2)[four_bit_operands])


@torch.inference_mode()
def test_an_fp8_cache_costs_under_3_percent(dense_losses, monkeypatch):
    monkeypatch.setattr(PagedStepper, "_warm_up", lambda *_: None)  # a check, of some 20 passes
    model, tokens = load()
    stepper = PagedStepper(model, tokens.numel(), KV_FORMAT)
    stepper.clear()
    with fast_bf16_products():  # each query reads the cache, even for its own key and value
        logits = stepper.extend(tokens[:, :-1], kept=tokens.numel() - 1)
    losses = losses_of(logits, tokens)
    dense, cached = perplexity(dense_losses), perplexity(losses)
    moved = (losses - dense_losses).abs().mean().item()
    print(f"perplexity: BF16 {dense:.3f}, {KV_FORMAT} cache {cached:.3f}; losses moved {moved:.3f}")
    assert cached == pytest.approx(dense, rel=0.03)
    # By token, since the order of BF16 sums alone moves the whole by 0.5%.
    assert (moved > 0.05) == KV_FORMAT.startswith("fp8")


@pytest.mark.parametrize("format", FORMATS if SAVED == "all" else SAVED.split(","))
@torch.no_grad()
def test_through_the_command_and_back(tmp_path, device, format):
    assert main(["quantize", MODEL, str(tmp_path), "--format", format, "--device", device]) == 0
    model, tokens = load()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(PASSAGE)["input_ids"] == tokens[0].tolist()
    assert tokenizer.chat_template
    loaded = sm.from_pretrained(tmp_path, device=device, progress=False)
    sm.quantize_model(model.to(device), format)
    tokens = tokens[:, :16].to(device)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.fixture(scope="module")
def first_layers():
    model, tokens = load()
    decoder = model.model
    decoder.layers = decoder.layers[:LAYERS]
    return sm.quantize_model(decoder, "fp8_block"), tokens


def calls_of(modules, run):
    """(module, args, kwargs, output) for each call of one of `modules` that `run` makes."""
    calls = []
    hooks = [
        module.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
        for module in modules
    ]
    run()
    for hook in hooks:
        hook.remove()
    return calls


def worst_token_error(actual, expected):
    """By token, since the first token's activations are large enough to hide all the others."""
    difference = actual.cpu().double() - expected.double()
    return (difference.norm(dim=-1) / expected.double().norm(dim=-1)).max().item()


@pytest.mark.parametrize("act", ["fp8_group", "fp8_tensor"])
@torch.no_grad()
def test_quantizing_real_activations(first_layers, device, act):
    decoder, tokens = first_layers
    projections = [m for m in decoder.modules() if isinstance(m, sm.nn.QuantLinear)]
    calls = calls_of(projections, lambda: decoder(tokens[:, :40], use_cache=False))
    for projection, (x,), _, wide in calls:
        y = sm.linear(x.to(device), projection.weight.to(device), act=act)
        rounded = sm.quantize(x, act).dequantize(torch.float64)
        assert worst_token_error(y, rounded @ projection.weight.dequantize(torch.float64).T) <= 5e-3
        assert worst_token_error(y, wide) <= 2**-3  # e4m3's largest step


@pytest.mark.parametrize(("length", "kernel"), [(150, "cuda_tiled"), (5, "cuda_decode")])
@torch.no_grad()
def test_decoder_layers_on_their_real_activations(first_layers, device, length, kernel):
    decoder, tokens = first_layers
    on_cpu = calls_of(decoder.layers, lambda: decoder(tokens[:, :length], use_cache=False))
    assert len(on_cpu) == LAYERS
    # On a Hopper card this asks what did run; anywhere else, what would run there.
    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    target = None if is_hopper else "sm_90"

    for original, *inputs, expected in on_cpu:
        layer = copy.deepcopy(original).to(device)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(device), inputs)
        projections = [m for m in layer.modules() if isinstance(m, sm.nn.QuantLinear)]
        *products, (*_, actual) = calls_of([layer, *projections], partial(layer, *args, **kwargs))

        assert len(products) == PROJECTIONS
        for projection, (x,), _, y in products:
            w = projection.weight
            assert sm.explain("matmul", a=x, b=w.T, target=target).kernel == kernel
            exact = x.cpu().double() @ w.to("cpu").dequantize(torch.float64).T
            assert worst_token_error(y, exact) <= 5e-3
        # Rounding to BF16 moves a token up to 1.2e-2 from FP32, on each device in its own way.
        assert worst_token_error(actual, expected) <= 3e-2
