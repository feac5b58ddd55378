"""QuantLinear with MX and NVFP4 weights, and with buffers that it has prepared."""

import copy
import io
import json
import pickle
import re
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import safetensors.torch
import torch

import scalemul as sm
from oracle import MICROSCALED, assert_product, assert_same_bits, make_tensor
from preparing import assert_same_parts, is_prepared, make_stored, reading_kernel
from routes import K, N
from scalemul.nn import QuantLinear, _quant_weight

FIXTURES = Path(__file__).parent / "fixtures"
both_kinds = pytest.mark.parametrize("name", ["e4m3_block", "nvfp4"])


def holding(w, dtype=torch.bfloat16, **options):
    layer = QuantLinear(K, N, bias=False, format=w.format, device=w.device, dtype=dtype, **options)
    layer.weight = w
    return layer


def state_of(w):
    """Of a layer that is not prepared."""
    return holding(w, dtype=torch.float32).state_dict()


def assert_holds(layer, w):
    x = make_tensor((5, K), layer.weight.device)
    assert_same_parts(layer.weight, w)
    assert_product(layer(x), x, w.to(x.device))


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        assert_same_bits(actual[key], value)


@pytest.mark.parametrize("name", MICROSCALED)
@pytest.mark.parametrize("start", [0, 10])
def test_a_microscaled_layer_is_stored_and_loaded(name, start):
    w = make_stored(N, 2 * K, name).narrow(1, start, K)
    state = safetensors.torch.load(safetensors.torch.save(holding(w).state_dict()))
    layer = QuantLinear(K, N, bias=False, format=name)
    assert not layer(make_tensor((2, K))).any()
    layer.load_state_dict(state)
    assert_holds(layer.half().type(torch.float32).bfloat16(), w)


@pytest.mark.parametrize(
    ("name", "scales"),
    [("mxfp4", [[0.5, 4], [2**-127, 1]]), ("nvfp4", [[0.3125, 112], [2**-11, 0]])],
)
def test_stored_4_bit_layers_still_open(name, scales):
    """Never regenerate the files. Each is a shard that starts four values before a block ends."""
    state = safetensors.torch.load_file(FIXTURES / f"quant_linear_{name}_v1.safetensors")
    layer = QuantLinear(6, 2, bias=False, format=name)
    layer.load_state_dict(state)
    codes = torch.tensor([[0.5, 1, -6, 1.5, 2, -3], [4, 0, -0.5, 6, -1, 3]]).double()
    expected = codes * torch.tensor(scales).double()[:, [0, 0, 0, 0, 1, 1]]
    assert torch.equal(layer.weight.dequantize(torch.float64), expected)
    assert_same_state(dict(sorted(layer.state_dict().items())), dict(sorted(state.items())))


def with_header(**changes):
    def change(header):
        fields = json.loads(bytes(header.tolist())) | changes
        return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight_global_scale", None, "is missing"),
        ("weight_global_scale", lambda t: t[None], "has shape [1]; expected []"),
        ("weight_global_scale", lambda t: t.float(), "has dtype torch.float32"),
        ("weight_global_scale", lambda t: t.to("meta"), "is on meta"),
        ("weight_scale", lambda t: t | 0x80, "has a minus sign"),
        ("weight_data", lambda t: t.repeat(1, 2), "has shape [192, 576]; expected [192, 288]"),
        ("weight_format", with_header(scale="e8m0"), "has scale 'e8m0'; expected 'e4m3'"),
        ("weight_format", with_header(global_scale=None), "has global_scale None"),
        ("weight_format", with_header(offset=[0, 3]), "has offset [0, 3]"),
    ],
)
def test_a_refused_load_changes_nothing(preparing_device, key, change, message):
    layer = holding(w := make_stored(N, K, "nvfp4", preparing_device))
    state = dict(state_of(make_stored(N, K, "nvfp4", seed=1)))
    value = state.pop(key)
    with pytest.raises(sm.CheckpointError, match=re.escape(f"{key} {message}")):
        layer.load_state_dict(state | ({key: change(value)} if change else {}), strict=False)
    assert_same_parts(layer.weight, w)


def test_assigning_another_format_leaves_no_buffer_behind():
    layer = holding(make_stored(N, K, "nvfp4"))
    layer.weight = (w := make_stored(N, K, "mxfp8")).with_scale_layout("swizzled")
    assert_same_state(layer.state_dict(), state_of(w))


@pytest.mark.parametrize(("format", "act"), [("mxfp4", None), ("mxfp8", "nvfp4")])
def test_an_odd_k_is_refused_before_any_layer_changes(format, act):
    model = torch.nn.Sequential(torch.nn.Linear(40, 33), torch.nn.Linear(33, 8))
    with pytest.raises(sm.FormatError, match=r"1\.weight has 33 values.* Put '1' in skip"):
        sm.quantize_model(model, format, act=act)
    assert type(model[0]) is torch.nn.Linear
    assert sm.quantize_model(model, format, act=act, skip="1")(torch.ones(2, 40)).shape == (2, 8)
    with pytest.raises(sm.FormatError, match="the weight has 33 values"):
        QuantLinear(33, 8, format="mxfp4")


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4", "nvfp4"])
def test_from_linear_prepares_and_holds_only_the_packed_bytes(preparing_device, format):
    dense = torch.nn.Linear(K, N, bias=False).to(preparing_device, torch.bfloat16)
    layer, w = QuantLinear.from_linear(dense, format), sm.quantize(dense.weight, format)
    assert is_prepared(layer.weight)
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) == w.nbytes
    assert_holds(layer, w)
    (plan,) = sm.warmup(layer, tokens=5)
    assert (plan.problem.b.packing, plan.restored) == ("prepared", ())


@both_kinds
@pytest.mark.parametrize("how", ["copy", "assign", "meta", "to_empty"])
def test_state_dicts_are_standard_and_a_load_prepares(preparing_device, name, how):
    w = make_stored(N, K, name, preparing_device)
    state = holding(w).state_dict()
    assert_same_state(state, state_of(w))
    assert safetensors.torch.save(state) == safetensors.torch.save(state_of(w))
    layer = holding(make_stored(N, K, name, preparing_device, seed=1))
    if how in ("meta", "to_empty"):
        assert not is_prepared(layer.to("meta").weight)
    if how == "to_empty":
        layer.to_empty(device=preparing_device)
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(state, assign=how in ("assign", "meta"))
    if how in ("copy", "to_empty"):
        assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
    assert is_prepared(layer.weight)
    assert {type(buffer) for buffer in layer.buffers()} == {torch.Tensor}
    assert_holds(layer, w)


@both_kinds
def test_a_shard_that_starts_inside_a_block_is_loaded_as_it_is(preparing_device, name):
    w = make_stored(N, K, name, preparing_device)
    shard, layer = make_stored(N, 2 * K, name).narrow(1, 2, K), holding(w)
    layer.load_state_dict(state_of(shard))
    assert all(buffer.is_contiguous() for buffer in layer.buffers())
    assert_holds(layer, shard)
    layer.load_state_dict(state_of(w))
    assert is_prepared(layer.weight)
    assert_holds(layer, w)


def test_the_layout_follows_act_and_the_dtype(preparing_device, monkeypatch):
    layer = holding(w := make_stored(N, K, "e4m3_block", preparing_device))
    address = layer.weight_data.data_ptr()
    layer.act = "auto"
    layer.to(preparing_device).half().bfloat16().to(memory_format=torch.channels_last)
    assert layer.weight_data.data_ptr() == address
    layer.act = "fp8_group"
    assert not is_prepared(layer.weight)
    address = layer.weight_data.data_ptr()
    for layer.act in (None, "fp8_group", None):
        assert layer.weight_data.data_ptr() == address
    assert is_prepared(layer.to(preparing_device).weight)
    assert not is_prepared(layer.float().weight)
    assert is_prepared(layer.bfloat16().weight)
    assert_holds(layer, w)
    monkeypatch.setenv("SCALEMUL_PREPARE", "0")
    assert not is_prepared(holding(w).weight)


def test_a_change_of_layout_in_inference_mode_bars_nothing_later(preparing_device):
    w = make_stored(N, K, "e4m3_block", preparing_device)
    layer, x = holding(w), make_tensor((5, K), preparing_device).requires_grad_()
    with torch.inference_mode():
        layer.act = "fp8_group"
    layer.load_state_dict(state_of(w))
    assert layer(x).requires_grad


@both_kinds
def test_copies_stay_prepared_and_pickles_are_standard(preparing_device, name):
    layer = holding(w := make_stored(N, K, name, preparing_device))
    for same in (copy.copy(layer), copy.deepcopy(layer)):
        assert is_prepared(same.weight)
        assert_holds(same, w)
    loaded = pickle.loads(pickle.dumps(layer))
    assert is_prepared(layer.weight)
    assert_same_bits(loaded.weight_data, state_of(w)["weight_data"])
    assert is_prepared(loaded.to(preparing_device).weight)
    assert_holds(loaded, w)
    torch.save(layer.state_dict(), file := io.BytesIO())
    for state in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(layer.state_dict())):
        assert {type(value) for value in state.values()} == {torch.Tensor}
        assert_same_state(state, state_of(w))


@both_kinds
@pytest.mark.parametrize("is_standard", [False, True])
def test_buffers_of_either_layout_may_be_swapped_in(preparing_device, name, is_standard):
    w, new = (make_stored(N, K, name, preparing_device, seed) for seed in (0, 1))
    x = make_tensor((5, K), preparing_device)
    layer = holding(w, dtype=torch.float32 if is_standard else torch.bfloat16)
    other = holding(new, dtype=torch.bfloat16 if is_standard else torch.float32)
    for tensors in (dict(other.named_buffers()), holding(new).state_dict()):
        tensors.pop("weight_format", None)
        assert_product(torch.func.functional_call(layer, tensors, x), x, new)
    assert_holds(layer, w)
    layer.weight_data = other.weight_data
    mixed = sm.QTensor(new.data, w.scale, w.format, global_scale=w.global_scale)
    assert_holds(layer, mixed)
    assert safetensors.torch.save(layer.state_dict()) == safetensors.torch.save(state_of(mixed))
    for key, buffer in other.named_buffers():
        getattr(layer, key).data = buffer
    assert_holds(layer, new)


@both_kinds
def test_writes_through_the_state_dict_and_the_weight_arrive(preparing_device, name):
    w, new = (make_stored(N, K, name, preparing_device, seed) for seed in (0, 1))
    layer, state = holding(w), state_of(new)
    for key, value in layer.state_dict().items():
        value.copy_(state[key])
    assert_holds(layer, new)
    layer.weight.data.copy_(w.data), layer.weight.scale.copy_(w.scale)
    if w.global_scale is not None:
        layer.weight.global_scale.copy_(w.global_scale)
    assert_holds(layer, w)


def test_a_state_dict_that_the_device_cannot_hold_goes_to_the_cpu(preparing_device, monkeypatch):
    def out_of_memory(q):
        raise torch.OutOfMemoryError

    layer = holding(w := make_stored(N, K, "nvfp4", preparing_device))
    monkeypatch.setattr(type(layer.weight), "data", property(out_of_memory))
    assert_same_state(state := layer.state_dict(), state_of(w))
    state["weight_data"].zero_()
    assert not layer.weight.dequantize().any()


@both_kinds
def test_an_old_state_dict_does_not_bring_the_old_weight_back(preparing_device, name):
    w, new = (make_stored(N, K, name, preparing_device, seed) for seed in (0, 1))
    old = (layer := holding(w)).state_dict()
    layer.load_state_dict(state_of(new))
    old["weight_scale"].share_memory_()
    old["weight_data"][0].zero_()
    new.data.view(torch.uint8)[0] = 0
    assert_holds(layer, new)


@both_kinds
def test_assign_shares_another_layers_memory(preparing_device, name):
    w, new = (make_stored(N, K, name, preparing_device, seed) for seed in (0, 1))
    layer, other = holding(w), QuantLinear(K, N, bias=False, format=w.format, device="meta")
    other.load_state_dict(state := layer.state_dict(), assign=True)
    layer.load_state_dict(state_of(new))
    assert_holds(other, new)
    state |= {key: value for key, value in state_of(w).items() if "global" in key}  # a true view
    other.load_state_dict(state, assign=True)  # no longer what `layer` holds
    assert_holds(other, w)
    assert_holds(layer, new)


@both_kinds
def test_assign_keeps_8_bit_tensors_and_prepares_the_others(preparing_device, name):
    w = make_stored(N, K, name, preparing_device)
    layer = holding(make_stored(N, K, name, preparing_device, seed=1))
    layer.load_state_dict(state := state_of(w), assign=True)
    is_shared = layer.weight_data.data_ptr() == state["weight_data"].data_ptr()
    assert (is_shared, is_prepared(layer.weight)) == (name != "nvfp4", name == "nvfp4")
    assert is_prepared(layer.to(preparing_device).weight)
    assert_holds(layer, w)


class Subclass(QuantLinear):
    pass


@pytest.mark.parametrize("cls", [QuantLinear, Subclass])
def test_a_layer_in_shared_memory_follows_a_load(scratch_registry, cls):
    sm.register_kernel(reading_kernel())
    layer = cls(K, N, bias=False, format="int8_row", dtype=torch.bfloat16).share_memory()
    assert is_prepared(layer.weight)
    received = pickle.loads(ForkingPickler.dumps(layer))
    layer.load_state_dict(state_of(new := make_stored(N, K, "int8_row")))
    assert type(received) is cls
    assert_holds(received, new)


def test_a_layer_that_was_captured_keeps_its_buffers(preparing_device, monkeypatch):
    layer = holding(w := make_stored(N, K, "e4m3_block", preparing_device))
    address, x = layer.weight_data.data_ptr(), make_tensor((5, K), preparing_device)
    if preparing_device == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer(x)
    else:
        with monkeypatch.context() as patch:
            patch.setattr(_quant_weight, "_is_capturing", lambda t: True)
            layer(x)
    layer.act = "fp8_group"
    assert_product(layer(x), sm.quantize(x, "fp8_group"), w)
    layer.act = None
    assert is_prepared(layer.float().weight)
    assert layer.weight_data.data_ptr() == address


def test_a_layer_with_no_dtype_goes_by_the_default_and_an_old_pickle_by_its_bias(preparing_device):
    assert not is_prepared(QuantLinear(K, N, device=preparing_device).weight)
    for dtype in (torch.float32, torch.bfloat16):
        layer = QuantLinear(K, N, dtype=dtype)
        del layer._input_dtype
        loaded = pickle.loads(pickle.dumps(layer)).to(preparing_device)
        assert is_prepared(loaded.weight) == (dtype == torch.bfloat16)


@both_kinds
def test_a_prepared_layer_compiles_and_follows_a_load(preparing_device, name):
    torch.compiler.reset()
    layer, new = holding(make_stored(N, K, name, preparing_device)), make_stored(N, K, name, seed=1)
    backend = "inductor" if preparing_device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    x = make_tensor((5, K), preparing_device)
    assert_same_bits(compiled(x), layer(x))
    layer.load_state_dict(state_of(new))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_product(compiled(x[:3].clone()), x[:3], new.to(x.device))


@pytest.mark.gpu
@both_kinds
def test_it_moves_both_ways_and_a_captured_graph_sees_a_load(name):
    w, new = make_stored(N, K, name), make_stored(N, K, name, seed=1)
    layer, x = holding(w).cuda(), make_tensor((5, K), "cuda")
    assert is_prepared(layer.weight) == (torch.cuda.get_device_capability() == (9, 0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.load_state_dict(state_of(new))
    graph.replay()
    assert_product(y, x, new.to("cuda"))
    assert not is_prepared(layer.cpu().weight)
    assert_holds(layer, new)
