"""QuantExperts: stacks that keep every value, and both ways of running them."""

import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn.functional import silu

import scalemul as sm
from scalemul._selection.expert_problems import Activation
from scalemul.nn._expert_stacking import Expert
from scalemul.nn._quant_stack import Projection
from static_oracle import statically_rounded
from tiny_models import TOKENS, logits_of, relative_error, rounded_to, tiny_model

E, H, INNER = 3, 160, 192
FIXTURE = Path(__file__).parent / "fixtures" / "quant_experts_v1.safetensors"


def make_experts(formats, act=None, scale=None, device="cpu"):
    """Every matrix has a size of its own, and so have its scale and its input's."""

    def projection(index, role, format):
        weight = torch.randn((H, INNER) if role == 2 else (INNER, H)) * (
            0.04 + 0.02 * (role + index)
        )
        weight = sm.quantize(weight.to(device), format)
        static = None if scale is None else torch.tensor(scale * (1 + index + role // 2))
        return Projection(weight, torch.randn(weight.shape[0], device=device) / 8, act, static)

    formats = [formats] * 3 if isinstance(formats, str) else formats
    return [Expert(*(projection(e, *each) for each in enumerate(formats))) for e in range(E)]


def layer_of(experts, dtype=torch.float32):
    return sm.nn.QuantExperts._of(experts.__getitem__, E, Activation(), dtype)


def make_inputs(tokens=20, device="cpu", dtype=torch.float32):
    ids, weights = torch.rand(tokens, E).argsort()[:, :2], torch.rand(tokens, 2)
    return torch.randn(tokens, H).to(device, dtype), ids.to(device), weights.to(device)


def oracle(experts, x, ids, weights):
    def product(x, one):
        if one.input_scale is not None:  # with the gradient of the identity
            x = x - x.detach() + statically_rounded(x.detach(), one.act, one.input_scale)
        return x @ one.weight.dequantize(torch.float64).cpu().T + one.bias.cpu()

    x, total = x.double().cpu(), 0
    for index, (gate, up, down) in enumerate(experts):
        share = (weights * (ids == index)).sum(-1, keepdim=True).cpu()
        total = total + share * product(silu(product(x, gate)) * product(x, up), down)
    return total


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    ("formats", "path"),
    [
        ("fp8_block", "moe"),  # up starts inside a block
        ("fp8_tensor", "moe"),  # gate and up have scales of their own
        ("int8_row", "moe"),
        ("mxfp4", "moe"),
        ("nvfp4", "grouped_linear, since gate and up differ"),
        (("mxfp4", "mxfp4", "fp8_row"), "grouped_linear, since its two products differ"),
        (("mxfp8", "int8_group", "fp8_row"), "grouped_linear, since gate and up differ"),
    ],
)
def test_every_matrix_keeps_its_own_scales(formats, path, dtype, bound, device):
    experts = make_experts(formats, device=device)
    layer, inputs = layer_of(experts, dtype), make_inputs(device=device, dtype=dtype)
    assert f"runs as {path}" in repr(layer)
    assert relative_error(layer(*inputs).detach(), oracle(experts, *inputs)) < bound
    for found, given in zip(layer._experts(), experts, strict=True):
        for back, one in zip(found, given, strict=True):
            assert back.weight.format == one.weight.format
            assert torch.equal(back.weight.dequantize(), one.weight.dequantize())


@pytest.mark.parametrize(
    ("format", "act", "scale"),
    [
        ("fp8_tensor", "fp8_tensor", 1 / 400),
        ("int8_row", "int8_tensor", 0.01),
        ("nvfp4", "nvfp4", 4e-4),
    ],
)
def test_each_expert_has_its_own_static_scales(format, act, scale, device):
    experts = make_experts(format, act, scale, device)
    layer, inputs = layer_of(experts), make_inputs(device=device)
    expected = oracle(experts, *inputs)
    # On tensor cores a value of h near a tie can take the next code.
    assert relative_error(layer(*inputs).detach(), expected) < (1e-3 if device == "cpu" else 1e-2)
    assert layer(*(t[:0] for t in inputs)).shape == (0, H)
    layer.act = None
    assert relative_error(layer(*inputs).detach(), expected) > 0.1


@pytest.mark.parametrize("scale", [None, 1 / 400])
def test_it_compiles_whole_and_replays_with_new_routing(scale, device):
    experts = make_experts("fp8_row", scale and "fp8_tensor", scale, device)
    layer, inputs, others = (
        layer_of(experts),
        make_inputs(device=device),
        make_inputs(device=device),
    )
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        assert torch.equal(compiled(*inputs), layer(*inputs))
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = layer(*inputs)
            for held, new in zip(inputs, others, strict=True):
                held.copy_(new)
            graph.replay()
            assert torch.equal(y, layer(*others))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    ("format", "act", "scale"),
    [("fp8_block", None, None), ("nvfp4", None, None), ("int8_row", "int8_tensor", 0.04)],
)
def test_gradients_reach_the_input_the_weights_and_the_biases(
    format, act, scale, dtype, bound, device
):
    experts = make_experts(format, act, scale, device)
    layer, (x, ids, weights) = layer_of(experts, dtype), make_inputs(device=device, dtype=dtype)
    ids[0, 0], weights[0, 0], layer._first = -1, torch.nan, 0  # padding, as a shard takes it
    with torch.no_grad():
        untracked = layer(x, ids, weights)
    y = layer(x.requires_grad_(), ids, weights.requires_grad_())
    assert torch.equal(y, untracked)
    found = torch.autograd.grad(y, [x, weights, *layer.parameters()], grad := torch.randn_like(y))

    x, weights = (t.detach().double().nan_to_num().requires_grad_() for t in (x, weights))
    biases = [one.bias.requires_grad_() for expert in experts for one in expert]
    y = oracle(experts, x, ids, weights)
    grad_x, grad_weights, *parts = torch.autograd.grad(y, [x, weights, *biases], grad.cpu())
    grad_biases = torch.cat(parts).view(E, -1)
    found = *found[:2], torch.cat(found[2:], dim=1)
    for ours, expected in zip(found, (grad_x, grad_weights, grad_biases), strict=True):
        assert relative_error(ours, expected) < (bound if scale is None else bound + 2e-2)


@pytest.mark.parametrize(
    ("kind", "changes"), [("gpt_oss", {}), ("mixtral", {"hidden_act": "relu2"})]
)
def test_a_backward_pass_goes_through_a_quantized_model(kind, changes):
    model = tiny_model(kind, num_hidden_layers=1, **changes)
    twin = rounded_to(model, "mxfp4")
    for each in (twin, sm.quantize_model(model, "mxfp4")):
        each(TOKENS, labels=TOKENS).loss.backward()
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            assert relative_error(parameter.grad, twin.get_parameter(name).grad) < 1e-3


def test_its_gradients_compile_whole():
    layer, (x, ids, weights) = layer_of(make_experts("fp8_row")), make_inputs()
    inputs = [x.requires_grad_(), weights.requires_grad_(), *layer.parameters()]
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    grads = (torch.autograd.grad(run(x, ids, weights).sum(), inputs) for run in (compiled, layer))
    for found, expected in zip(*grads, strict=True):
        assert relative_error(found, expected) < 1e-5


def stacks(format="nvfp4", device="cpu", inner=INNER, hidden=H):
    shapes = (E, 2 * inner, hidden), (E, hidden, inner)
    return [sm.quantize(torch.randn(shape, device=device) / 12, format) for shape in shapes]


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_it_is_moe_as_a_module_through_moves_copies_and_state_dicts(format, device):
    both, down = stacks(format, device)
    options = {"activation": "clamped_swiglu", "limit": 0.5}
    options["down_bias"] = torch.randn(E, H, device=device).bfloat16()
    layer, (x, ids, weights) = sm.nn.QuantExperts(both, down, **options), make_inputs(5, device)
    expected = sm.moe(x := x.bfloat16(), both, down, weights, ids, **options).double()
    loaded = sm.nn.QuantExperts(*stacks(format, device), **options)
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    torch.save(layer, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for same in (layer, loaded, pickled, copy.deepcopy(layer).cpu().bfloat16().to(device)):
        assert torch.equal(same.gate_up.weight.dequantize(), both.dequantize())
        assert relative_error(same(x, ids, weights).detach(), expected) < 5e-3
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert "prepared" in repr(layer.down.weight)


def test_version_1_of_its_state_dict_loads():
    state = safetensors.torch.load_file(FIXTURE)
    x, ids, weights, expected = (state.pop(name) for name in ("x", "ids", "weights", "y"))
    layer = sm.nn.QuantExperts(*stacks(inner=16, hidden=32))
    layer.load_state_dict(state)
    assert relative_error(layer(x, ids, weights), expected) < 1e-5


def test_bad_stacks_and_ids_are_refused():
    both, down = stacks()
    with pytest.raises(sm.FormatError, match="w_down is a Tensor"):
        sm.nn.QuantExperts(both, down.dequantize())
    with pytest.raises(sm.FormatError, match="w_down has shape"):
        sm.nn.QuantExperts(both, both)
    x, ids, weights = make_inputs()
    with pytest.raises(sm.FormatError, match="ids holds 3"):
        (layer := layer_of(make_experts("nvfp4", "nvfp4", 4e-4)))(x, ids + 1, weights)
    with pytest.raises(sm.FormatError, match=r"x has dtype torch\.float64"):
        layer(x.double(), ids, weights)
    with pytest.raises(sm.FormatError, match=r"x has shape \[20, 32\]"):
        layer(x[:, :32], ids, weights)


@pytest.mark.parametrize(
    ("kind", "changes", "shown"),
    [
        ("qwen3_moe", {}, "swiglu, runs as moe"),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, "geglu_tanh, runs as moe"),
        ("qwen3_moe", {"hidden_act": "relu"}, "custom, runs as grouped_linear"),
        ("gpt_oss", {}, "clamped_swiglu, runs as moe"),
    ],
)
def test_quantize_model_converts_experts(kind, changes, shown, device):
    model = tiny_model(kind, **changes)
    expected = logits_of(rounded_to(model, "fp8_block"))
    sm.quantize_model(model.to(device), "fp8_block")
    assert f"activation={shown}" in repr(model.model.layers[1].mlp.experts)
    assert relative_error(logits_of(model), expected) < 1e-3


def test_a_model_on_the_meta_device_takes_quantized_experts_or_dense_ones():
    for skip in ([], ["experts"]):  # with the second, as earlier releases saved it
        source = sm.quantize_model(tiny_model("gpt_oss"), "nvfp4", skip=skip)
        with torch.device("meta"):
            model = sm.quantize_model(type(source)(source.config), "nvfp4").eval()
        model.model.rotary_emb = source.model.rotary_emb
        model.load_state_dict(source.state_dict(), assign=True)
        assert isinstance(model.model.layers[0].mlp.experts, sm.nn.QuantExperts) == (not skip)
        assert torch.equal(logits_of(model), logits_of(source))


def test_dense_experts_load_whole_or_not_at_all_and_keep_the_hooks():
    block = tiny_model("mixtral").model.layers[0].mlp
    state, calls, x = block.state_dict(), [], torch.randn(1, 3, H)
    dense, quantized = block(x), sm.quantize_model(block, "mxfp4")(x)
    block.experts.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(sm.CheckpointError, match="gate_up_proj is missing"):
        block.load_state_dict({"experts.down_proj": state["experts.down_proj"]}, strict=False)
    assert torch.equal(block(x), quantized)
    block.load_state_dict(state)
    assert torch.equal(block(x), dense)
    assert len(calls) == 2
