import copy
import re
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import scalemul as sm
from scalemul.nn import QuantLinear


def linears(*names):
    return nn.ModuleDict({name: nn.Linear(16, 16) for name in names})


def make_model():
    layers = {
        index: nn.ModuleDict({"mlp": linears("gate", "gate_proj"), "shared_mlp": linears("gate")})
        for index in ("1", "10")
    }
    return nn.ModuleDict({"layers": nn.ModuleDict(layers), "head": nn.Linear(16, 4)})


def names_of(model, kind):
    return {name for name, module in model.named_modules() if isinstance(module, kind)}


def test_replaces_in_place_frees_the_dense_weights_and_computes_the_same():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 136), nn.GELU(), nn.Linear(136, 8, bias=False))
    twin, dense_weight = copy.deepcopy(model), weakref.ref(model[0].weight)
    for layer in (twin[0], twin[2]):
        layer.weight.data = sm.quantize(layer.weight, "fp8_block").dequantize()
    assert sm.quantize_model(model, "fp8_block") is model
    assert names_of(model, QuantLinear) == {"0", "2"}
    assert dense_weight() is None
    x = torch.randn(3, 200)
    torch.testing.assert_close(model(x), twin(x))


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ([], []),
        ("head", ["head"]),
        (["mlp.gate"], ["layers.1.mlp.gate", "layers.10.mlp.gate"]),
        (["layers.1"], ["layers.1.mlp.gate", "layers.1.mlp.gate_proj", "layers.1.shared_mlp.gate"]),
        (["*_proj", "head"], ["layers.1.mlp.gate_proj", "layers.10.mlp.gate_proj", "head"]),
        (iter(["layers.1?.*.gate"]), ["layers.10.mlp.gate", "layers.10.shared_mlp.gate"]),
    ],
)
def test_skip_matches_whole_components(skip, left):
    model = sm.quantize_model(make_model(), "fp8_block", skip=skip)
    assert names_of(model, nn.Linear) == set(left)
    assert len(names_of(model, QuantLinear)) == 7 - len(left)


@pytest.mark.parametrize("entry", ["proj", "mlp.gat", "head.weight", "layers.mlp", "", None])
def test_a_skip_entry_that_matches_nothing_changes_nothing(entry):
    model = make_model()
    with pytest.raises(sm.FormatError, match=re.escape(f"skip has {entry!r}")):
        sm.quantize_model(model, "fp8_block", skip=["head", entry])
    assert not names_of(model, QuantLinear)


def test_a_weight_that_cannot_be_quantized_changes_nothing():
    model = make_model()
    model.head.double()
    with pytest.raises(sm.FormatError, match=r"head\.weight has dtype torch\.float64"):
        sm.quantize_model(model, "fp8_block")
    assert not names_of(model, QuantLinear)


@pytest.mark.parametrize("tie", [lambda weight: weight, nn.Parameter])
def test_a_head_tied_to_an_embedding_stays_tied(tie):
    model = linears("body", "lm_head")
    model["embed"] = nn.Embedding(16, 16)
    model.lm_head.weight = tie(model.embed.weight)
    sm.quantize_model(model, "fp8_block")
    assert names_of(model, QuantLinear) == {"body"}
    assert model.lm_head.weight.data_ptr() == model.embed.weight.data_ptr()


def sharing_model():
    shared = nn.Linear(16, 16)
    return nn.Sequential(shared, nn.Linear(16, 16), nn.Sequential(shared))


def test_a_shared_layer_stays_shared_and_round_trips(tmp_path):
    model, other = (sm.quantize_model(sharing_model(), "fp8_block") for _ in range(2))
    assert isinstance(model[0], QuantLinear)
    assert model[0] is model[2][0]
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(other, tmp_path / "model.safetensors")
    x = torch.randn(2, 16)
    assert torch.equal(other(x), model(x))


def test_a_shared_layer_is_skipped_by_any_of_its_names():
    model = sm.quantize_model(sharing_model(), "fp8_block", skip="2.0")
    assert names_of(model, QuantLinear) == {"1"}
    assert model[0] is model[2][0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [False, True])  # the fast path is for evaluation only
def test_torchs_transformer_still_runs(training):
    torch.manual_seed(0)
    model = nn.Transformer(32, 2, 1, 1, 64, dropout=0, batch_first=True).train(training)
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = model(x, x, src_key_padding_mask=padding)
        actual = sm.quantize_model(model, "fp8_block")(x, x, src_key_padding_mask=padding)
    assert names_of(model, QuantLinear) == {"decoder.layers.0.linear1", "decoder.layers.0.linear2"}
    assert (actual - expected).norm() < 0.05 * expected.norm()


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(16, 16), nn.Linear(16, 16)
        self.inner = linears("read", "called")
        nn.init.eye_(self.up.weight)

    @torch.no_grad()
    def forward(self, x):
        return self.inner.called(self.up(self.route(x).to(self.up.weight.device)))

    def route(self, x):
        return x @ self.gate.weight.T + sum(x @ self.inner.read.weight for _ in range(2))


class DerivedRouter(Router):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.parametrize("parent", [Router, DerivedRouter])
def test_a_layer_whose_weight_a_parent_reads_is_left(parent):
    model = sm.quantize_model(parent(), "fp8_block")
    assert names_of(model, QuantLinear) == {"up", "inner.called"}
    assert model(torch.randn(2, 16)).shape == (2, 16)


def test_a_layer_that_does_more_than_linear_is_left():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = linears("plain", "normed", "patched")
    model["subclass"] = Doubling(16, 16)
    nn.utils.parametrizations.weight_norm(model.normed)
    model.patched.forward = torch.neg
    assert names_of(sm.quantize_model(model, "fp8_block"), QuantLinear) == {"plain"}


def test_forward_hooks_carry_over_and_can_still_be_removed():
    model, x = linears("proj"), torch.randn(2, 16)
    hook = model.proj.register_forward_hook(lambda layer, args, y: -y)
    hooked = sm.quantize_model(model, "fp8_block").proj(x)
    hook.remove()
    assert torch.equal(hooked, -model.proj(x))


def test_a_model_on_the_meta_device_takes_a_quantized_state_dict():
    source, x = sm.quantize_model(make_model(), "fp8_block"), torch.randn(2, 16)
    with torch.device("meta"):
        model = sm.quantize_model(make_model(), "fp8_block")
    model.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(model.head(x), source.head(x))


@pytest.mark.parametrize(
    ("model", "format", "skip", "message"),
    [
        (nn.Conv1d(2, 2, 1), "fp8_block", [], "Conv1d has nothing to quantize.* found none"),
        (linears("a", "b"), "fp8_block", ["*"], r"nothing to quantize.* found 2 skipped \(a\)"),
        (nn.MultiheadAttention(8, 2), "fp8_block", [], r"a parent reads \(out_proj\)"),
        (nn.Linear(2, 2), "fp8_block", [], "QuantLinear.from_linear"),
        ("gpt2", "fp8_block", [], "model is a str"),
        (linears("a"), "fp9", [], "format is 'fp9'"),
    ],
)
def test_refusals(model, format, skip, message):
    with pytest.raises(sm.ScalemulError, match=message):
        sm.quantize_model(model, format, skip=skip)


def test_backward_hooks_carry_over():
    model, x = linears("proj"), torch.randn(2, 16, requires_grad=True)
    model.proj.register_full_backward_hook(lambda layer, grads, _: (torch.full_like(grads[0], 7),))
    sm.quantize_model(model, "fp8_block").proj(x).sum().backward()
    assert x.grad.unique().tolist() == [7]


def test_every_new_layer_gets_act_and_a_bad_one_changes_nothing():
    model = make_model()
    with pytest.raises(sm.FormatError, match="act is 'int4'"):
        sm.quantize_model(model, "int8_row", act="int4")
    assert names_of(model, QuantLinear) == set()
    sm.quantize_model(model, "int8_row", act="int8_row")
    assert {layer.act for layer in model.modules() if isinstance(layer, QuantLinear)} == {
        "int8_row"
    }
