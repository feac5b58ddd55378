"""Whatever is wrong with a checkpoint or a state dict, it loads or gives a short error of ours."""

import contextlib
import copy
import json
import os
import sys
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import damaging
import scalemul as sm
import sound_checkpoints
from checkpointing import FP8, INDEX, assert_holds, fp8_tensors, weight_in, write
from scalemul._checkpoints import patterns
from scalemul._formats.json_text import MAX_DEPTH, parse_json

MODULE = "model.layers.10.self_attn.o_proj"
WEIGHT = weight_in("fp8_block")
TENSORS = fp8_tensors(MODULE, WEIGHT) | {"norm": torch.ones(3)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with warnings.catch_warnings(action="ignore"):
        return sound_checkpoints.write_each(tmp_path_factory.mktemp("sound"))


def load_model(folder):
    with warnings.catch_warnings(action="ignore"):
        return sm.from_pretrained(folder, device="cpu", progress=False)


@contextlib.contextmanager
def holding(file, data):
    sound = file.read_bytes()
    file.write_bytes(data)
    try:
        yield
    finally:
        file.write_bytes(sound)


def refusal_of(load, folder):
    """The message, or None if it loads."""
    try:
        load(folder)
    except sm.CheckpointError as error:
        message = str(error)
    else:
        return None
    assert str(folder) in message
    assert len(message) < 1500
    return message


def damage_to(file):
    data = file.read_bytes()
    if file.suffix == ".json":
        return damaging.damaged_json(data) | damaging.damaged_bytes(data)
    return damaging.damaged_safetensors(data)


@pytest.mark.parametrize("name", sound_checkpoints.NAMES)
@settings(max_examples=75)
@given(st.data())
def test_load_weights_of_a_damaged_file(root, name, data):
    file = data.draw(st.sampled_from(sorted((root / name).iterdir())))
    with holding(file, data.draw(damage_to(file))):
        refusal_of(sm.load_weights, root / name)


@pytest.mark.parametrize("name", sound_checkpoints.MODELS)
@settings(max_examples=30)
@given(st.data())
def test_from_pretrained_of_a_damaged_file(root, name, data):
    file = data.draw(st.sampled_from(sorted((root / name).iterdir())))
    with holding(file, data.draw(damage_to(file))):
        refusal_of(load_model, root / name)


@pytest.mark.parametrize("name", sound_checkpoints.NAMES)
def test_each_loads_when_it_is_sound(root, name):
    assert any(isinstance(w, sm.QTensor) for w in sm.load_weights(root / name).values())
    assert name not in sound_checkpoints.MODELS or refusal_of(load_model, root / name) is None


@given(st.data())
def test_a_file_that_is_cut_off_is_refused_by_name(root, data):
    file = data.draw(st.sampled_from(sorted((root / "fine_grained").iterdir())))
    with holding(file, file.read_bytes()[: data.draw(st.integers(0, file.stat().st_size - 1))]):
        assert str(file) in refusal_of(sm.load_weights, file.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [0, 2**63]}, "norm has shape [0, 9223372036854775808]"),
        ({"shape": [0, 2**62, 2**62]}, "multiply to at most 2^40"),
        ({"shape": [1] * 17}, "norm has 17 dimensions; expected at most 16"),
        ({"name": "n" * 1025}, "a name of 1025 characters; expected at most 1024"),
    ],
)
def test_the_limits_of_a_header(tmp_path, change, message):
    file = write(tmp_path, TENSORS, FP8) / "model.safetensors"
    file.write_bytes(damaging.with_tensor(file.read_bytes(), "norm", **change))
    assert message in refusal_of(sm.load_weights, tmp_path)


def test_a_stack_of_countless_empty_matrices(tmp_path):
    codes = torch.empty(2**38, 0, 0, dtype=torch.float8_e4m3fn)
    write(tmp_path, {"m.weight": codes, "m.weight_scale": torch.ones(())}, {"quant_method": "fp8"})
    assert "matrices; expected at most 65536" in refusal_of(sm.load_weights, tmp_path)


@pytest.mark.parametrize("name", ["config.json", INDEX, "hf_quant_config.json"])
def test_the_limits_of_a_json_file(tmp_path, name):
    file = write(tmp_path, {"a": torch.ones(1), "b": torch.ones(1)}, shards=2) / name
    file.write_text('{"a": ' * 10**6)
    assert f"{name} cannot be read (it nests over 64 deep)" in refusal_of(sm.load_weights, tmp_path)
    os.truncate(file, 1 << 36)
    assert f"{name} cannot be read (it is over 128 MiB)" in refusal_of(sm.load_weights, tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="makes a pipe")
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_pipe_is_not_waited_for(tmp_path, name):
    (write(tmp_path, TENSORS, FP8) / name).unlink()
    os.mkfifo(tmp_path / name)
    assert "it is not a file" in refusal_of(sm.load_weights, tmp_path)


@given(st.text('[]{}"\\ x'), st.integers(MAX_DEPTH - 1, MAX_DEPTH + 1))
def test_only_brackets_outside_strings_count_as_nesting(text, depth):
    value = text * 70
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    if depth <= MAX_DEPTH:
        assert parse_json(json.dumps(value)) == value
    else:
        with pytest.raises(ValueError, match="nests over"):
            parse_json(json.dumps(value))


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (["re:(.|..|...)*(.|..)*(.|..)*\\1\\2\\d{9}"], "do not take seconds"),
        (["re:a{9999999999}"], "over 16384 characters"),
        (["re:((a{99}){99}){99}"], "over 16384 characters"),
        (["re:" + "(" * 40 + "a" + ")+" * 40], "over 16384 characters"),
        (["*a" * 9000], "over 16384 characters"),
        (["re:(?x)a{1 000 000 000}"], "verbose mode"),
        (["re:(?R)"], "recursion"),
        (["re:" + "(" * 5000 + ")" * 5000], "valid patterns"),
        ([f"{number}*" for number in range(20_001)], "at most 20000 patterns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_patterns_that_would_stall_a_load(tmp_path, monkeypatch, listed, message):
    monkeypatch.setattr(patterns, "SECONDS", 0.2)
    write(tmp_path, TENSORS, FP8 | {"ignored_layers": listed})
    refusal = refusal_of(sm.load_weights, tmp_path)
    assert "config.json: quantization_config.ignored_layers is" in refusal
    assert message in refusal


@pytest.mark.parametrize(
    ("pattern", "is_match"),
    [
        (r"re:(\w+\.)*o_proj$", True),
        (r"re:(\w+\.)*q_proj$", False),
        (r"re:^(?!.*mlp).*\.\d{2}\..*_proj", True),
        (r"re:^(?!.*attn).*_proj", False),
        ("re:layers", False),
        ("*" * 50 + "o_proj", True),
        ("*?" * 15 + "x", False),
    ],
)
def test_patterns_that_only_look_slow(tmp_path, pattern, is_match):
    write(tmp_path, TENSORS, FP8 | {"ignored_layers": [pattern]})
    if is_match:
        assert "expected a dense weight" in refusal_of(sm.load_weights, tmp_path)
    else:
        assert_holds(sm.load_weights(tmp_path)[f"{MODULE}.weight"], WEIGHT)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("num_hidden_layers", 10**9, "num_hidden_layers is 1000000000; expected at most 1024"),
        ("num_nextn_predict_layers", 10**9, "expected at most 1024"),
        ("vision_config", {"depths": [2, 10**9]}, "vision_config.depths is [2, 1000000000]"),
        ("num_local_experts", 10**9, "expected at most 65536"),
        ("num_labels", 10**9, "expected at most 1048576"),
        ("vocab_size", 10**9, "expected [1000000000, 32], as config.json says"),
        ("num_nextn_predict_layers", "1", None),
        ("dtype", {"": "x"}, None),
    ],
)
def test_odd_settings_of_a_model(root, key, value, message):
    file = root / "nvfp4" / "config.json"
    with holding(file, damaging.with_value(file.read_bytes(), [key], value)):
        refusal = refusal_of(load_model, file.parent)
    assert refusal is None if message is None else message in refusal


@pytest.fixture(scope="module")
def layers():
    """Modules of each kind, whose own state dicts fit them."""
    static = sm.nn.QuantLinear.from_linear(torch.nn.Linear(32, 4), "nvfp4", act="nvfp4")
    static.input_scale = 0.5
    stacks = (sm.quantize(torch.rand(2, *shape), "mxfp8") for shape in ((64, 32), (32, 32)))
    plain = sm.nn.QuantLinear.from_linear(torch.nn.Linear(8, 4))
    return [static, plain, sm.nn.QuantExperts(*stacks, down_bias=torch.rand(2, 32))]


def as_tensor(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def damage_to_entry(key, tensor):
    odd = st.sampled_from(damaging.odd_entries(tensor))
    if not key.endswith("_format"):
        return odd
    text = bytes(tensor.tolist())
    as_json = damaging.damaged_json(text) if key.endswith("weight_format") else st.nothing()
    return odd | (as_json | damaging.damaged_bytes(text)).map(as_tensor)


@settings(max_examples=400)
@given(st.data(), st.booleans())
def test_a_damaged_state_dict(layers, data, assign):
    layer = copy.deepcopy(layers[data.draw(st.integers(0, len(layers) - 1))])
    sound = copy.deepcopy(layer.state_dict())
    key = data.draw(st.sampled_from(list(sound)))
    state = sound | {key: data.draw(damage_to_entry(key, sound[key]), label="entry")}
    state = {name: value for name, value in state.items() if value is not damaging.ABSENT}
    try:
        layer.load_state_dict(state, assign=assign)
    except sm.CheckpointError as error:
        message = str(error)
    else:
        return
    assert key.rpartition("_")[0] in message
    assert len(message) < 1500
    torch.testing.assert_close(layer.state_dict(), sound, rtol=0, atol=0)
