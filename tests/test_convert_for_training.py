"""Which layers `convert_for_training` takes, and what it keeps of them."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import scalemul as sm

pytestmark = pytest.mark.filterwarnings("error:convert_for_training")


def linears(*names):
    return nn.ModuleDict({name: nn.Linear(16, 16) for name in names})


def converted(model):
    return {name for name, module in model.named_modules() if isinstance(module, sm.nn.Linear)}


def make_mlp(linear=nn.Linear, **options):
    torch.manual_seed(0)
    return nn.Sequential(linear(200, 136, **options), nn.GELU(), linear(136, 8, False, **options))


def passes(model, x):
    """The result and every gradient."""
    y = model(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


def assert_same_passes(model, other, x):
    torch.testing.assert_close(passes(model, x), passes(other, x), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "fp8_block", "mxfp8"])
def test_computes_as_a_model_built_of_the_layer(recipe, device):
    model, x = make_mlp().to(device), torch.randn(17, 200, device=device)
    exact = passes(copy.deepcopy(model).double(), x.double())
    assert sm.convert_for_training(model, recipe) is model
    assert_same_passes(model, make_mlp(sm.nn.Linear, recipe=recipe).to(device), x)
    for found, expected in zip(passes(model, x), exact, strict=True):
        assert 0.005 < (found - expected).norm() / expected.norm() < 0.15
    assert repr(model).count(f"recipe={recipe}") == 2


def test_keeps_every_object_and_so_an_earlier_optimizer():
    model, x = make_mlp(), torch.randn(3, 200)
    model[0].eval().bias.requires_grad_(False)
    objects, keys = [*model.modules(), *model.parameters()], list(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sm.convert_for_training(model)
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, objects))
    assert list(model.state_dict()) == keys
    assert [layer.training for layer in model] == [False, True, True]
    assert [each.requires_grad for each in model.parameters()] == [True, False, True]
    (before := model(x).square().mean()).backward()
    optimizer.step()
    assert model(x).square().mean() < 0.9 * before


def test_hooks_still_run_and_can_be_removed():
    layer, x = nn.Linear(16, 16), torch.randn(2, 16, requires_grad=True)
    hook = layer.register_forward_hook(lambda layer, args, y: -y)
    layer.register_full_backward_hook(lambda layer, grads, _: (torch.full_like(grads[0], 7),))
    layer.register_state_dict_post_hook(lambda layer, state, *_: state.update(note=1))
    hooked = sm.convert_for_training(layer)(x)
    assert type(layer) is sm.nn.Linear
    hooked.sum().backward()
    hook.remove()
    assert torch.equal(hooked, -layer(x))
    assert x.grad.unique().tolist() == [7]
    assert layer.state_dict()["note"] == 1


def test_a_tied_head_is_converted_and_its_weight_gets_both_gradients():
    def make(linear):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(40, 16), linear(16, 40, bias=False))
        model[1].weight = model[0].weight
        return model

    model, apart, tokens = sm.convert_for_training(make(nn.Linear)), make(sm.nn.Linear), [3, 5, 3]
    assert converted(model) == {"1"}
    assert model[1].weight is model[0].weight
    apart[1].weight = nn.Parameter(apart[0].weight.detach().clone())
    for each in (model, apart):
        each(torch.tensor(tokens)).square().sum().backward()
    assert torch.equal(model[0].weight.grad, apart[0].weight.grad + apart[1].weight.grad)


@pytest.mark.parametrize(("skip", "expected"), [((), {"0", "1"}), ("2.0", {"1"})])
def test_a_shared_layer_stays_shared_and_is_skipped_by_any_name(skip, expected):
    shared = nn.Linear(16, 16)
    model = nn.Sequential(shared, nn.Linear(16, 16), nn.Sequential(shared))
    assert converted(sm.convert_for_training(model, skip=skip)) == expected
    assert model[0] is model[2][0]


def test_skip_matches_whole_components():
    model = nn.ModuleDict({"mlp": linears("gate", "gate_proj", "up_proj"), "head": nn.Linear(2, 2)})
    sm.convert_for_training(model, skip=iter(["mlp.gate", "u?_*"]))
    assert converted(model) == {"mlp.gate_proj", "head"}


def test_a_model_on_the_meta_device_is_converted_there():
    model = sm.convert_for_training(make_mlp(device="meta"), "fp8_row")
    assert all(each.is_meta for each in model.parameters())
    model.to_empty(device="cpu").load_state_dict(make_mlp().state_dict())
    assert_same_passes(model, make_mlp(sm.nn.Linear, recipe="fp8_row"), torch.randn(3, 200))


def test_converting_again_changes_the_recipe_of_what_is_not_skipped():
    model, x = sm.convert_for_training(make_mlp()), torch.randn(3, 200)
    model(x)
    sm.convert_for_training(model, "mxfp8")
    assert_same_passes(model, make_mlp(sm.nn.Linear, recipe="mxfp8"), x)
    model.append(sm.nn.GroupedLinear(2, 8, 8))
    sm.convert_for_training(model, "fp8_row", skip="0", cache_weight=False)
    settings = [(model[i].recipe, model[i].cache_weight) for i in (0, 2, 3)]
    assert settings == [("mxfp8", True), ("fp8_row", False), ("fp8_row", False)]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_computes_the_same_and_is_its_own(clone):
    model, x = sm.convert_for_training(make_mlp(), "fp8_block"), torch.randn(3, 200)
    before, other = model(x), clone(model)
    assert_same_passes(model, other, x)
    nn.init.zeros_(other[2].weight)
    assert not other(x).any()
    assert torch.equal(model(x), before)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Conv1D(nn.Module):
    """As GPT-2's."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16, 16))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 16)

    def forward(self, x):
        return x @ self.gate.weight.T


def patched():
    (layer := nn.Linear(16, 16)).forward = torch.neg
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(16, 16), "not a plain Linear (odd)"),
        (lambda: nn.LazyLinear(16), "not a plain Linear (odd)"),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "not a plain Linear (odd)",
        ),
        (patched, "not a plain Linear (odd)"),
        (lambda: nn.MultiheadAttention(16, 2), "whose weight a parent reads (odd.out_proj)"),
        (Router, "whose weight a parent reads (odd.gate)"),
        (lambda: sm.nn.QuantLinear(16, 16), "quantized and frozen (odd)"),
        (Conv1D, "of a kind that cannot be converted (odd)"),
    ],
)
def test_a_layer_that_is_left_is_named_unless_it_is_skipped(make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": nn.Linear(16, 16)})
    shown = repr(model.odd)
    with pytest.warns(UserWarning, match=re.escape(f"as they are: 1 {reason}")) as caught:
        sm.convert_for_training(model)
    assert caught[0].filename == __file__
    assert converted(sm.convert_for_training(model, skip="odd")) == {"plain"}
    assert repr(model.odd) == shown
    with pytest.raises(sm.ScalemulError, match="nothing to convert.* " + re.escape(reason)):
        sm.convert_for_training(model, skip="plain")


def test_a_parent_may_read_the_dtype_of_a_weight():
    class Head(nn.Module):
        def forward(self, x):
            return self.proj(x.to(self.proj.weight.dtype))

    (model := Head()).proj = nn.Linear(16, 16)
    assert converted(sm.convert_for_training(model)) == {"proj"}


def test_a_layer_that_a_parent_both_calls_and_reads_is_converted_with_a_warning():
    model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0)  # it reads them to evaluate
    expected = model(x := torch.randn(5, 2, 32))
    with pytest.warns(UserWarning, match=r"converts 2 whose weight a parent reads \(linear1\)"):
        sm.convert_for_training(model, skip="self_attn")
    assert converted(model) == {"linear1", "linear2"}
    assert 1e-3 < (model(x) - expected).norm() / expected.norm() < 0.05


def test_a_converted_layer_can_be_parametrized():
    layer, x = sm.convert_for_training(nn.Linear(24, 8)), torch.randn(3, 24)
    nn.utils.parametrizations.weight_norm(layer)
    sm.convert_for_training(layer, "fp8_row")
    twin = sm.nn.Linear(24, 8, recipe="fp8_row")
    for _ in range(2):
        twin.load_state_dict({"weight": layer.weight, "bias": layer.bias})
        assert torch.equal(layer(x), twin(x))
        with torch.no_grad():
            layer.parametrizations.weight.original0.mul_(3)
    assert all(grad.any() for grad in passes(layer, x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fp4"}, "recipe is 'fp4'; expected one of fp8_tensor, fp8_row, fp8_block, mx"),
        ({"cache_weight": "no"}, "cache_weight is 'no'"),
        ({"skip": ["wide", "proj"]}, "skip has 'proj', which matches no module"),
        ({"skip": None}, "skip is None"),
        ({}, r"wide\.weight has dtype torch\.float64"),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = linears("done", "first", "wide")
    sm.convert_for_training(model.done, "mxfp8")
    model.wide.double()
    shown = repr(model)
    with pytest.raises(sm.FormatError, match=message):
        sm.convert_for_training(model, **options)
    assert repr(model) == shown


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Conv1d(2, 2, 1), "Conv1d has nothing to convert.* found none"),
        (Doubling(2, 2), r"found 1 not a plain Linear \(the model\)"),
        ("gpt2", "model is a str"),
    ],
)
def test_nothing_to_convert_is_an_error(model, message):
    with pytest.raises(sm.ScalemulError, match=message):
        sm.convert_for_training(model)


def test_quantize_model_takes_a_converted_layer_for_a_plain_one():
    model, x = sm.convert_for_training(make_mlp()), torch.randn(3, 200)
    sm.quantize_model(model, "fp8_block")
    assert not converted(model)
    assert torch.equal(model(x), sm.quantize_model(make_mlp(), "fp8_block")(x))
