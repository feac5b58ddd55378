import copy
import io
import json
import pickle
import re
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch

import scalemul as sm
from oracle import GRANULARITIES
from scalemul.nn import QuantLinear

N, K = 192, 320
FIXTURES = Path(__file__).parent / "fixtures"


def dense_layer(seed=0, n=N, k=K):
    torch.manual_seed(seed)
    dense = torch.nn.Linear(k, n, dtype=torch.bfloat16).requires_grad_(False)
    dense.weight[128:] *= 64  # neighbouring blocks get very different scales
    dense.weight[:, 128:256] /= 16
    return dense


def make_layer(seed=0):
    return QuantLinear.from_linear(dense_layer(seed))


def empty_layer(**options):
    return QuantLinear(K, N, dtype=torch.bfloat16, **options)


def tokens(m=5, device="cpu", dtype=torch.bfloat16):
    return torch.randn(m, K, dtype=dtype, device=device)


def assert_computes(layer, x, y):
    exact = x.double() @ layer.weight.dequantize(torch.float64).T + layer.bias.double()
    assert (y.double() - exact).norm() <= 5e-3 * exact.norm()


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert actual[key].dtype == value.dtype
        assert torch.equal(actual[key].cpu(), value.cpu()), key


def assert_same_weight(actual, expected):
    assert actual.format == expected.format
    assert torch.equal(actual.data.view(torch.uint8).cpu(), expected.data.view(torch.uint8))
    assert torch.equal(actual.scale.cpu(), expected.scale)


def test_from_linear_is_linear_on_the_quantized_weight():
    dense, x = dense_layer().eval(), tokens().view(1, 5, K)
    layer, w = QuantLinear.from_linear(dense, "fp8_block"), sm.quantize(dense.weight, "fp8_block")
    assert_same_weight(layer.weight, w)
    assert torch.equal(layer(x), sm.linear(x, w, dense.bias))
    assert layer.bias is dense.bias
    assert not layer.training
    assert "in_features=320, out_features=192, bias=True, format=fp8_block" in repr(layer)


def test_a_new_layer_gives_zeros():
    assert torch.equal(QuantLinear(K, N, bias=False)(tokens()), torch.zeros(5, N).bfloat16())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: QuantLinear(-1, 4), "in_features is -1"),
        (lambda: QuantLinear(4, 4, format="fp9"), "format is 'fp9'"),
        (lambda: QuantLinear(4, 4, format="bf16"), "has no scales"),
        (lambda: QuantLinear(4, 4, act="bf16"), "act is 'bf16'"),
        (lambda: QuantLinear.from_linear(torch.nn.ReLU()), "linear is a ReLU"),
        (lambda: setattr(empty_layer(), "weight", torch.zeros(N, K)), "weight is a Tensor"),
        (lambda: setattr(empty_layer(), "weight", make_layer().weight.T), r"expected \[192, 320\]"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(sm.FormatError, match=message):
        build()


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda layer: layer.half(), torch.float16),
        (lambda layer: layer.to(torch.float32), torch.float32),
        (lambda layer: layer.double().bfloat16(), torch.bfloat16),
        (lambda layer: layer.type(torch.float16), torch.float16),
        (lambda layer: layer.share_memory(), torch.bfloat16),
        (copy.deepcopy, torch.bfloat16),
        (lambda layer: pickle.loads(pickle.dumps(layer)), torch.bfloat16),
    ],
)
def test_conversions_keep_every_bit_of_the_weight(convert, dtype):
    layer = make_layer()
    layer(tokens())
    layer, x = convert(layer), tokens(dtype=dtype)
    assert_same_weight(layer.weight, make_layer().weight)
    assert layer.weight.data.data_ptr() == layer.weight_data.data_ptr()
    assert layer.bias.dtype == dtype
    assert_computes(layer, x, layer(x))


def test_forward_keeps_one_qtensor_and_a_move_lets_go_of_it():
    layer = make_layer()
    weight = weakref.ref(layer.weight)
    layer(tokens())
    assert layer.weight is weight()
    layer.to("meta")
    assert weight() is None
    assert layer(tokens(device="meta")).shape == (5, N)


@pytest.mark.parametrize(
    "replace",
    [
        setattr,
        lambda layer, name, new: layer._buffers.update({name: new}),
        lambda layer, name, new: setattr(getattr(layer, name), "data", new),
        lambda layer, name, new: getattr(layer, name).set_(new),
        lambda layer, name, new: getattr(layer, name).copy_(new),
    ],
)
def test_forward_follows_replaced_buffers(replace):
    layer, other, x = make_layer(), make_layer(1), tokens()
    layer.bias = other.bias
    other.weight.scale.mul_(3)
    for name, new in other.named_buffers():
        before = layer(x)
        replace(layer, name, new)
        assert not torch.equal(layer(x), before)
    assert torch.equal(layer(x), other(x))


def test_functional_call_uses_the_given_buffers_and_no_longer():
    layer, other, x = make_layer(), make_layer(1), tokens()
    before = layer(x)
    tensors = dict(other.named_buffers()) | dict(other.named_parameters())
    assert torch.equal(torch.func.functional_call(layer, tensors, x), other(x))
    assert torch.equal(layer(x), before)


def test_gradients_reach_the_input_and_the_bias_even_after_inference_mode():
    layer, x = make_layer().requires_grad_(), tokens().requires_grad_()
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    exact = layer.weight.dequantize(torch.float64).sum(0).expand(5, K)
    assert (x.grad - exact).norm() <= 5e-3 * exact.norm()
    assert torch.equal(layer.bias.grad, torch.full_like(layer.bias, 5))


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("transport", [through_torch_save, through_safetensors])
@pytest.mark.parametrize("how", ["copy", "assign", "to_empty"])
@pytest.mark.parametrize("start", [0, 100])  # from 100, the shard has one more block each way
def test_state_dict_round_trip(transport, how, start):
    whole = sm.quantize(dense_layer(n=512, k=512).weight, "fp8_block")
    shard = whole.narrow(0, start, N).narrow(1, start, K)
    source, x = make_layer(), tokens()
    source.weight = shard
    state = transport(source.state_dict())

    with torch.device("cpu" if how == "copy" else "meta"):
        layer = empty_layer()
    if how == "to_empty":
        layer.to_empty(device="cpu")
    layer(tokens(device=layer.weight.device))
    layer.load_state_dict(state, assign=how == "assign")
    assert_same_state(layer.state_dict(), source.state_dict())
    assert torch.equal(layer(x), sm.linear(x, shard, source.bias))


@pytest.mark.parametrize("family", ["fp8", "int8"])
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_every_named_format_is_stored_and_loaded(family, granularity):
    format, dense, x = f"{family}_{granularity}", dense_layer(), tokens()
    source, w = QuantLinear.from_linear(dense, format), sm.quantize(dense.weight, format)
    assert all(buffer.is_contiguous() for buffer in source.buffers())
    state = through_safetensors(source.state_dict())
    fields = json.loads(bytes(state["weight_format"].tolist()))
    assert (fields["version"], fields["block"]) == (1, list(GRANULARITIES[granularity]))
    layer = empty_layer(format=format)
    assert not layer(x).any()
    layer.load_state_dict(state)
    assert_same_weight(layer.half().bfloat16().weight, w)
    assert_computes(layer, x, layer(x))


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("fp8_row", {"block": [None, None]}, "has block [None, None]; expected [1, None]"),
        ("fp8_row", {"offset": [0, 5]}, "has offset [0, 5]; expected one within 1x1"),
        ("int8_row", {"element": "e4m3"}, "has element 'e4m3'; expected 'int8'"),
    ],
)
def test_a_header_of_another_granularity_or_family_is_refused(format, changes, message):
    state = empty_layer(format=format).state_dict()
    state["weight_format"] = header(**changes)(state["weight_format"])
    with pytest.raises(sm.CheckpointError, match=re.escape(message)):
        empty_layer(format=format).load_state_dict(state)


def test_act_reaches_linear_and_stays_out_of_the_state_dict():
    dense, x = dense_layer(), tokens()
    layer = QuantLinear.from_linear(dense, "fp8_block", act="fp8_group")
    assert torch.equal(layer(x), sm.linear(x, layer.weight, dense.bias, act="fp8_group"))
    assert not torch.equal(layer(x), make_layer()(x))
    assert repr(layer).endswith("format=fp8_block, act=fp8_group)")
    assert_same_state(layer.state_dict(), make_layer().state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    layer.act = None
    assert torch.equal(layer(x), make_layer()(x))


def test_a_layer_that_was_pickled_before_act_existed():
    layer, x = make_layer(), tokens()
    del vars(layer)["act"]
    loaded = pickle.loads(pickle.dumps(layer))
    assert torch.equal(loaded(x), make_layer()(x))
    assert repr(loaded) == repr(make_layer())


def test_a_load_fills_the_buffers_in_place():
    layer = empty_layer()
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(make_layer().state_dict())
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses


def test_version_1_of_the_stored_format_still_opens():
    """Never regenerate the file. It is a shard that starts at (15, 30) in 16x32 blocks."""
    state = safetensors.torch.load_file(FIXTURES / "quant_linear_v1.safetensors")
    layer = QuantLinear(4, 3, format=sm.TensorFormat("e4m3", sm.ScaleFormat((16, 32))))
    layer.load_state_dict(state)
    codes = torch.tensor([[1, -2, 3, 448], [0.5, 0, -1.75, 8], [2**-9, 5, 6, -7]])
    scales = torch.tensor([[1.25, 1.25, 4, 4], [0.5, 0.5, 3, 3], [0.5, 0.5, 3, 3]])
    assert torch.equal(layer.weight.dequantize(), codes * scales)
    assert layer.bias.tolist() == [1, -2, 3]
    assert_same_state(layer.state_dict(), state)


def header(**changes):
    def change(tensor):
        fields = json.loads(bytes(tensor.tolist())) | changes
        return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight_format", header(version=2), "has version 2; expected 1. Upgrade"),
        ("weight_format", header(element="int8"), "has element 'int8'; expected 'e4m3'"),
        ("weight_format", header(block=[128, 256]), "has block [128, 256]; expected [128, 128]"),
        ("weight_format", header(scale="e8m0"), "has scale 'e8m0'; expected 'fp32'"),
        ("weight_format", header(shape=[K, N]), "has shape [320, 192]; expected [192, 320]"),
        ("weight_format", header(offset=[128, 0]), "has offset [128, 0]; expected one within"),
        ("weight_format", header(offset=None), "has offset None"),
        ("weight_format", header(global_scale="fp32"), "has ['global_scale']"),
        ("weight_format", lambda t: t[:20], "cannot be read"),
        ("weight_format", lambda t: t.to("meta"), "cannot be read"),
        ("weight_format", None, "is missing"),
        ("weight_scale", None, "is missing"),
        ("weight_scale", lambda t: t.T, "has shape [3, 2]; expected [2, 3]"),
        ("weight_scale", lambda t: t.float(), "has dtype torch.float32; expected torch.int32"),
        ("weight_scale", lambda t: t.to("meta"), "is on meta; expected cpu"),
        ("weight_data", None, "is missing"),
        ("weight_data", lambda t: t.bfloat16(), "has dtype torch.bfloat16; expected torch.uint8"),
        ("weight_data", lambda t: t.tolist(), "is a list"),
        ("weight_data", lambda t: t.index_fill(0, torch.tensor(7), 0xFF), "holds NaN in 320"),
        ("weight", lambda _: dense_layer().weight, "is not a QuantLinear's entry"),
        ("weight_global_scale", lambda _: torch.ones(()), "has no use in fp8_block"),
        ("bias", lambda t: t[1:], "has shape [191]; expected [192]"),
        ("bias", None, "is missing"),
    ],
)
def test_a_refused_load_names_the_key_and_changes_nothing(name, change, message, options):
    model, key = torch.nn.ModuleDict({"proj": make_layer()}), f"proj.{name}"
    state = make_layer(1).state_dict(prefix="proj.")
    value = state.pop(key, None)
    if change is not None:
        state[key] = change(value)
    with pytest.raises(sm.CheckpointError, match=re.escape(f"{key} {message}")):
        model.load_state_dict(state, **options)
    assert_same_state(model.proj.state_dict(), make_layer().state_dict())


def test_a_bias_with_nowhere_to_go_is_refused():
    with pytest.raises(sm.CheckpointError, match="bias is given"):
        QuantLinear(K, N, bias=False).load_state_dict(make_layer().state_dict(), strict=False)


def test_a_layer_that_is_absent_altogether_is_only_missing():
    layer = make_layer()
    result = layer.load_state_dict({}, strict=False)
    assert sorted(result.missing_keys) == ["bias", "weight_data", "weight_scale"]
    assert_same_state(layer.state_dict(), make_layer().state_dict())


@pytest.mark.parametrize(("format", "act"), [("fp8_block", None), ("int8_row", "int8_row")])
def test_compiles_whole_and_once_and_follows_a_new_weight(device, format, act):
    torch.compiler.reset()
    layer = QuantLinear.from_linear(dense_layer(), format, act=act).to(device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    x = tokens(5, device)
    assert torch.equal(compiled(x), layer(x))
    layer.weight = sm.quantize(dense_layer(1).weight, format).to(device)
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (3, 40):
            x = tokens(m, device)
            assert torch.equal(compiled(x), layer(x))


@pytest.mark.gpu
def test_moves_to_the_gpu_and_back():
    layer = make_layer()
    layer(tokens())
    layer.to("cuda", torch.float16)
    assert_same_weight(layer.weight, make_layer().weight)
    for m in (1, 200):
        x = tokens(m, "cuda", torch.float16)
        assert_computes(layer, x, layer(x))
    x = tokens()
    assert_computes(layer.cpu(), x, layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 77])
def test_a_captured_graph_replays_with_new_input_and_a_loaded_weight(m):
    layer, x = make_layer().cuda(), tokens(m, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    layer.load_state_dict(make_layer(1).state_dict())
    graph.replay()
    assert_computes(layer, x, y)
