"""transformers models under `convert_for_training`, and above all their stacked experts."""

import copy
import pickle

import pytest
import torch
import transformers

import scalemul as sm
from scalemul.nn._trained_experts import TrainedExperts
from tiny_models import TOKENS, in_float64, logits_of, relative_error, tiny_model

pytestmark = pytest.mark.filterwarnings("error:convert_for_training")

RECIPES = ["fp8_tensor", "fp8_row", "fp8_block", "mxfp8"]
MOE = ["qwen3_moe", "mixtral", "gpt_oss"]


def one_layer(kind, dtype=torch.float32, **changes):
    return tiny_model(kind, dtype, num_hidden_layers=1, **changes).train()


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def gradients(model):
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def routed(device, tokens=37):
    """Expert 2 gets no token."""
    ids = torch.tensor([0, 1, 3])[torch.rand(tokens, 3).argsort()[:, :2]]
    return [t.to(device) for t in (torch.randn(tokens, 160), ids, torch.rand(tokens, 2))]


def passes(experts, *inputs, dtype=torch.float32):
    """The result, and the gradients of the inputs and the parameters."""
    inputs = [t.to(dtype).detach().requires_grad_() if t.is_floating_point() else t for t in inputs]
    y = experts(*inputs)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    leaves = [t for t in (*inputs, *experts.parameters()) if t.requires_grad]
    return y.detach(), *torch.autograd.grad(y, leaves, grad)


def uneven(experts):
    """Each expert gets a size of its own, so that taking another's matrix or scale shows."""
    with torch.no_grad():
        experts.down_proj.mul_(torch.tensor([1, 4, 2, 0.25])[:, None, None])
    return experts


def assert_near(found, exact):
    """FP8 is a few percent off; a wrong row, sign or layout is off by about all."""
    errors = [relative_error(*pair) for pair in zip(found, exact, strict=True)]
    assert errors[0] > 0.01
    assert max(errors) < 0.17


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", MOE)
def test_experts_follow_the_models_own_code_in_float64(kind, recipe, device):
    model, inputs = one_layer(kind), routed("cpu")
    experts = uneven(experts_of(model))
    exact = passes(experts_of(in_float64(model)), *inputs, dtype=torch.float64)
    assert sm.convert_for_training(experts.to(device), recipe) is experts
    found = passes(experts, *(t.to(device) for t in inputs))
    assert_near(found, exact)
    assert not any(grad[2].any() for grad in found[3:])


@pytest.mark.parametrize("recipe", RECIPES)
def test_transposed_and_interleaved_experts_are_two_grouped_linears(recipe, device):
    experts = sm.convert_for_training(experts_of(one_layer("gpt_oss")).to(device), recipe)
    first = sm.nn.GroupedLinear(4, 160, 384, device=device, recipe=recipe)
    second = sm.nn.GroupedLinear(4, 192, 160, device=device, recipe=recipe)
    first.load_state_dict({"weight": experts.gate_up_proj.mT, "bias": experts.gate_up_proj_bias})
    second.load_state_dict({"weight": experts.down_proj.mT, "bias": experts.down_proj_bias})

    class ByHand(torch.nn.ModuleList):
        def forward(self, x, ids, weights):
            order = ids.flatten().argsort(stable=True)
            offsets = ids.flatten().bincount(minlength=4).cumsum(0).int()
            y = second(experts._apply_gate(first(x[order // 2], offsets)), offsets)
            return (y[order.argsort()].view(-1, 2, 160) * weights[..., None]).sum(1)

    inputs = routed(device)
    found, expected = passes(experts, *inputs), passes(ByHand([first, second]), *inputs)
    for one, other in zip(found, expected, strict=True):
        assert relative_error(one.mT if one.ndim == 3 else one, other.double()) < 2e-3


def test_experts_with_no_gate():
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_gate=False)
    class Ungated(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up_proj = torch.nn.Parameter(torch.randn(4, 72, 160))
            self.down_proj = torch.nn.Parameter(torch.randn(4, 160, 72))
            self.act_fn = torch.nn.Softplus(0.1)

        def forward(self, x, ids, weights):
            h = self.act_fn(torch.einsum("tkih,th->tki", self.up_proj[ids], x))
            return torch.einsum("tkhi,tki,tk->th", self.down_proj[ids], h, weights)

    config = transformers.MixtralConfig(experts_implementation="eager")
    experts, inputs = Ungated(config), routed("cpu")
    exact = passes(copy.deepcopy(experts).double(), *inputs, dtype=torch.float64)
    assert_near(passes(sm.convert_for_training(experts), *inputs), exact)


def test_llama_4s_experts_take_a_copy_of_the_tokens_for_each(device):
    model = one_layer("llama4_text", num_local_experts=4, intermediate_size_mlp=192)
    experts = uneven(experts_of(model))
    rows = torch.randn(4 * 20, 160) * (torch.rand(4 * 20, 1) < 0.4)
    exact = passes(copy.deepcopy(experts).double(), rows, dtype=torch.float64)
    with pytest.warns(UserWarning, match=r"1 not a plain Linear \(.*router\)"):
        sm.convert_for_training(model.to(device), "fp8_row")
    assert_near(passes(experts, rows.to(device)), exact)
    assert all(grad.any() for grad in gradients(model).values())
    assert isinstance(experts_of(sm.quantize_model(model, "fp8_row")), sm.nn.QuantExperts)


def test_experts_take_no_tokens_and_refuse_bad_ones():
    experts = sm.convert_for_training(experts_of(one_layer("gpt_oss")))
    y, *grads = passes(experts, *routed("cpu", 0))
    assert y.shape == (0, 160)
    assert not any(grad.any() for grad in grads)
    x, ids, weights = routed("cpu")
    for inputs, message in (
        ((x[:, 1:], ids, weights), r"x has shape \[37, 159\]; expected \[\.\.\., 160\]"),
        ((x, ids[1:], weights), r"ids has shape \[36, 2\]"),
        ((x, ids + 1, weights), "ids holds 4"),
        ((x, None, weights), "ids is a NoneType"),
    ):
        with pytest.raises(sm.FormatError, match=message):
            experts(*inputs)


def test_experts_compile_whole(device):
    experts = sm.convert_for_training(experts_of(one_layer("gpt_oss")).to(device), "fp8_block")
    expected = passes(experts, *(inputs := routed(device)))
    experts.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(passes(experts, *inputs), expected)


def test_experts_with_a_forward_of_their_own_are_left():
    model = one_layer("mixtral")
    experts = experts_of(model)

    class Negated(type(experts)):
        def forward(self, *inputs):
            return -super().forward(*inputs)

    experts.__class__ = Negated
    with pytest.warns(UserWarning, match=r"1 not plain experts \(model\.layers\.0\.mlp\.experts\)"):
        sm.convert_for_training(model)
    assert type(experts) is Negated


@pytest.mark.parametrize("kind", ["llama", *MOE])
def test_a_model_keeps_its_parameters_and_its_gradients_stay_near(kind, device):
    # Every expert takes every token, or a rounding could send one elsewhere.
    model = one_layer(kind, tie_word_embeddings=True, num_experts_per_tok=4, initializer_range=0.04)
    exact, state = gradients(in_float64(model)), model.to(device).state_dict(keep_vars=True)
    sm.convert_for_training(model, "fp8_block")
    after = model.state_dict(keep_vars=True)
    assert [(k, id(t)) for k, t in after.items()] == [(k, id(t)) for k, t in state.items()]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert repr(model).count("recipe=fp8_block") == (8 if kind == "llama" else 6)
    assert not any(hasattr(m, "recipe") for m in model.modules() if "Router" in type(m).__name__)
    for name, grad in gradients(model).items():
        assert 0.002 < relative_error(grad, exact[name]) < 0.3, name


@pytest.mark.parametrize(("kind", "recipe"), [*zip(["llama", *MOE], RECIPES, strict=True)])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # older ones have no other
def test_autocast_and_checkpointing(kind, recipe, device):
    model = sm.convert_for_training(one_layer(kind).to(device), recipe)
    dtypes = set()
    model.lm_head.register_forward_hook(lambda layer, inputs, y: dtypes.add(y.dtype))

    def autocast_gradients():
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(TOKENS.to(device), labels=TOKENS.to(device), use_cache=False).loss
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    expected = autocast_gradients()
    assert (dtypes, expected.dtype) == ({torch.bfloat16}, torch.float32)
    for use_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        # A GPU's attention sums its gradient in no fixed order.
        assert relative_error(autocast_gradients(), expected) < (1e-6 if device == "cpu" else 0.05)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_bf16_model_learns_with_an_optimizer_from_before(kind, device):
    model, tokens = one_layer(kind, torch.bfloat16).to(device), TOKENS.to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3, fused=True), []
    sm.convert_for_training(model)
    for _ in range(4):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_same_classes_and_values(clone):
    model = sm.convert_for_training(one_layer("mixtral"), "fp8_row", cache_weight=False)
    other = clone(model)
    assert type(experts_of(other)) is type(experts_of(model))
    assert "MixtralExperts(\n            recipe=fp8_row, cache_weight=False" in repr(other)
    assert experts_of(other).down_proj is not experts_of(model).down_proj
    assert torch.equal(logits_of(other), logits_of(model))


def test_a_model_on_the_meta_device_is_initialized_after_converting():
    config = one_layer("qwen3_moe").config
    with torch.device("meta"):
        model = sm.convert_for_training(transformers.AutoModelForCausalLM.from_config(config))
    experts = experts_of(model.to_empty(device="cpu"))
    assert isinstance(experts, TrainedExperts)
    torch.nn.init.zeros_(experts.down_proj)
    model.init_weights()
    assert experts.down_proj.std().item() == pytest.approx(config.initializer_range, rel=0.05)


@pytest.mark.parametrize("kind", ["llama", *MOE])
def test_saving_and_quantizing_treat_it_as_the_dense_model(kind, tmp_path):
    dense, model = one_layer(kind).eval(), sm.convert_for_training(one_layer(kind).eval())
    logits_of(model)

    def files(each, save):
        save(each, folder := tmp_path / str(len(list(tmp_path.iterdir()))))
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    for save in (type(model).save_pretrained, sm.save_pretrained):
        assert files(model, save) == files(dense, save)
    for each in (model, dense):
        sm.quantize_model(each, "fp8_block")
    assert repr(model) == repr(dense)
    assert torch.equal(logits_of(model), logits_of(dense))
    assert files(model, sm.save_pretrained) == files(dense, sm.save_pretrained)
