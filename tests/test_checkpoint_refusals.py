"""Schemes that are not implemented, and tensors that do not fit, are refused by file and name."""

import re

import pytest
import torch

import scalemul as sm
from checkpointing import (
    FP8,
    GPT_OSS,
    compressed_config,
    fp8_tensors,
    gpt_oss_tensors,
    quark_config,
    stack_in,
    weight_in,
    write,
)
from oracle import FP8_DTYPES, finite_codes
from scalemul._checkpoints.reading import open_checkpoint
from scalemul.nn._state_entries import text_as_tensor

ROW = {"type": "float", "strategy": "channel"}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
ONE = torch.ones(1)


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def compressed(weights, inputs=None, **more):
    return compressed_config({"weights": weights, "input_activations": inputs}, **more)


def assert_refused(call, folder, file, message):
    with pytest.raises(sm.CheckpointError, match=message) as caught:
        call(folder)
    assert re.fullmatch(rf"{re.escape(str(folder / file))}: .*; expected .*", str(caught.value))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method is .*implement GPTQ"),
        ({"quant_method": "AWQ"}, "implement AWQ"),
        ({"quant_method": "bitsandbytes"}, "implement bitsandbytes"),
        ({"load_in_4bit": True}, "load_in_4bit is true.*bitsandbytes"),
        ({"quant_method": "hqq"}, 'quant_method is "hqq"; expected one of fp8, '),
        ({"bits": 4}, "quantization_config.quant_method is missing"),
        ({"quant_method": 8}, "quant_method is 8; expected a string"),
        ("fp8", 'quantization_config is "fp8"; expected an object'),
        (FP8 | {"weight_block_size": [96, 128]}, r"weight_block_size is \[96, 128\]"),
        (FP8 | {"weight_block_size": 128}, "weight_block_size is 128"),
        (FP8 | {"weight_block_size": [True, 128]}, "weight_block_size is"),
        (FP8 | {"activation_scheme": "delayed"}, "activation_scheme .* one of dynamic, static"),
        (FP8 | {"fmt": "e3m4"}, "fmt is"),
        (FP8 | {"modules_to_not_convert": "lm_head"}, "modules_to_not_convert .* a list"),
        (compressed({"num_bits": 4, "group_size": 128}), "group_0.weights.num_bits is 4.*INT4"),
        (compressed({"num_bits": "8"}), "num_bits .* a whole number"),
        (compressed({"type": "codebook"}), "weights.type is"),
        (compressed({"symmetric": False}), "weights.symmetric is false.*zero points"),
        (compressed(ROW, {"symmetric": False}), "input_activations.symmetric .*zero points"),
        (compressed({"group_size": 128, "actorder": "group"}), "actorder .*g_idx"),
        (compressed({"group_size": 48}), "group_size is 48"),
        (compressed(NVFP4 | {"group_size": 128}), "group_size is 128; expected 16 for NVFP4"),
        (compressed(ROW, {"group_size": 128}), "dynamic is missing.*static scales for parts"),
        (compressed(None, {"dynamic": True}), "quantized inputs alone"),
        (compressed(ROW, transform_config={"config_groups": {"u": {}}}), "rotations"),
        (compressed(ROW, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config is"),
        (compressed(ROW, format="marlin-24"), 'format is "marlin-24"'),
        (compressed(ROW, ignore=["re:("]), "ignore is .* valid patterns"),
        (compressed(ROW, config_groups={"W4A16": ["Linear"]}), "the preset W4A16"),
        (compressed_config({"weights": ROW, "output_activations": ROW}), "quantized outputs"),
        (modelopt("NVFP4_AWQ"), "quant_algo .* implement NVFP4_AWQ"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale is true"),
        (modelopt("NVFP4", group_size=32), "group_size is 32; expected 16"),
        (modelopt(None), "quant_algo is null"),
        (modelopt("MIXED_PRECISION"), "quantized_layers is missing"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"m": {"quant_algo": "W4A16_AWQ"}}),
            "quantized_layers.m.quant_algo is",
        ),
        (quark_config({"dtype": "int4"}), 'weight.dtype is "int4"'),
        (quark_config({"dtype": "mx"}), 'weight.dtype is "mx"'),
        (quark_config({"dtype": "int8", "qscheme": "per_group"}), "qscheme is"),
        (quark_config({"dtype": "int8", "symmetric": False}), "zero points"),
        (quark_config([QUARK_FP4, QUARK_FP8]), "two-stage"),
        (quark_config(QUARK_FP4 | {"scale_format": "e4m3"}), "scale_format is"),
        (quark_config(QUARK_FP8 | {"qscheme": "per_channel", "ch_axis": 1}), "ch_axis is 1"),
        (quark_config(QUARK_FP8, algo_config=[{"name": "rotation"}]), "rotations"),
        (quark_config(QUARK_FP8, export={"weight_format": "fake_quantized"}), "weight_format"),
        (
            quark_config(QUARK_FP8, layer_quant_config={"*mlp*": {"output_tensors": QUARK_FP8}}),
            "quantized outputs",
        ),
    ],
)
def test_a_config_is_refused_by_its_key(tmp_path, config, message):
    write(tmp_path, {"norm.weight": ONE}, config)
    assert_refused(open_checkpoint, tmp_path, "config.json", message)


def sound(kind):
    """A checkpoint's tensors and its quantization_config."""
    if kind in ("fp8", "unlabelled"):
        return fp8_tensors("m", weight_in("fp8_block", 192, 160)), FP8 if kind == "fp8" else None
    if kind == "gpt-oss":
        return gpt_oss_tensors("m.down_proj", stack_in("mxfp4")), GPT_OSS
    if kind == "own":
        layer = sm.nn.QuantLinear(32, 4, False, act="fp8_tensor")
        layer.input_scale = 2.0
        return layer.state_dict(prefix="m."), None
    w = weight_in("nvfp4")
    if kind == "modelopt":
        names, config = ("weight", "weight_scale_2", "input_scale"), modelopt("NVFP4")
    else:
        names = ("weight_packed", "weight_global_scale", "input_global_scale")
        config = compressed(NVFP4, NVFP4 | {"dynamic": "local"})
    tensors = {f"m.{name}": t for name, t in zip(names, (w.data, ONE, ONE), strict=True)}
    return tensors | {"m.weight_scale": w.scale}, config


def damaged(folder, kind, changes):
    """Each change is a new tensor, a function of the old one, or None to drop it."""
    tensors, config = sound(kind)
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    return write(folder, {name: t for name, t in tensors.items() if t is not None}, config)


def as_dtype(dtype):
    return lambda t: t.float().to(dtype)


def with_first(value):
    def change(t):
        t = t.clone()
        (t.view(torch.uint8) if t.itemsize == 1 else t).view(-1)[0] = value
        return t

    return change


def reworded(old, new):
    return lambda t: text_as_tensor(bytes(t.tolist()).decode().replace(old, new))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("fp8", {"m.weight_scale_inv": None}, "m.weight is a .* weight with no scale"),
        ("fp8", {"m.weight": None}, "m.weight_scale_inv is a scale that nothing uses"),
        (
            "fp8",
            {"m.weight": as_dtype(torch.bfloat16)},
            "nothing uses.* m.weight is torch.bfloat16",
        ),
        ("fp8", {"m.weight": as_dtype(torch.int8)}, "m.weight has dtype torch.int8"),
        ("fp8", {"m.weight": torch.flatten}, r"m.weight has shape \[30720\]"),
        ("fp8", {"m.weight_scale_inv": torch.ones(3, 2)}, r"shape \[3, 2\]; expected \[2, 2\]"),
        ("fp8", {"m.weight_scale_inv": torch.flatten}, r"_inv has shape \[4\]"),
        ("fp8", {"m.weight_scale_inv": ONE}, r"_inv has shape \[1\]"),
        ("fp8", {"m.weight_scale_inv": as_dtype(torch.int32)}, "_inv has dtype torch.int32"),
        ("fp8", {"m.weight_scale": torch.ones(2, 2)}, "m.weight_scale is a scale that nothing"),
        ("fp8", {"m.input_scale": ONE}, "m.input_scale .* nothing uses.*dynamic fp8_group"),
        ("fp8", {"m.output_scale": ONE}, "m.output_scale .*quantized outputs"),
        ("fp8", {"m.smoothing": ONE}, "m.smoothing is a part that nothing uses"),
        ("fp8", {"attn.k_scale": ONE}, "attn.k_scale is a scale that nothing uses.*KV cache"),
        ("fp8", {"n.weight": torch.ones(2, 2), "n.scale": torch.ones(1, 1)}, "n.scale is a scale"),
        ("fp8", {"m.weight_zero_point": ONE}, "m.weight_zero_point is"),
        (
            "fp8",
            {"e.up_proj": torch.ones(2, 2, 2).to(torch.float8_e4m3fn)},
            "e.up_proj .* no scale",
        ),
        ("unlabelled", {}, "m.weight_scale_inv .* nothing uses; expected a quantization_config"),
        ("unlabelled", {"m.weight_scale_inv": None}, "m.weight .* no scale"),
        ("unlabelled", {"n.qweight": ONE.int()}, "n.qweight belongs to GPTQ or AWQ"),
        ("unlabelled", {"n.weight.quant_map": ONE}, "belongs to bitsandbytes"),
        ("compressed", {"m.weight_scale": None}, "m.(input|weight)_global_scale is a scale that"),
        ("compressed", {"m.weight_global_scale": None}, "expected m.weight_global_scale"),
        ("compressed", {"m.input_global_scale": None}, "lacks a scale.*static nvfp4"),
        ("compressed", {"m.input_global_scale": None, "m.input_scale": ONE}, "m.input_scale is"),
        ("compressed", {"m.weight": torch.ones(40, 160)}, "m.weight is beside m.weight_packed"),
        ("compressed", {"m.weight_g_idx": ONE.int()}, "m.weight_g_idx .* activation ordering"),
        ("compressed", {"n.weight_packed": ONE.int()}, "n.weight_packed .* no scale"),
        ("modelopt", {"m.weight_scale_2": torch.ones(2)}, r"_2 has shape \[2\]; expected one"),
        ("modelopt", {"m.weight_scale": lambda t: t.view(torch.uint8)}, "dtype torch.uint8"),
        ("modelopt", {"m.weight_scale": torch.t}, r"\[10, 40\]; expected \[40, 10\]"),
        ("modelopt", {"m.pre_quant_scale": torch.ones(160)}, "m.pre_quant_scale belongs to AWQ"),
        ("gpt-oss", {"m.down_proj_scales": None}, "m.down_proj_blocks .* no scale"),
        ("gpt-oss", {"m.down_proj_blocks": None}, "m.down_proj_scales .* nothing uses"),
        ("gpt-oss", {"m.down_proj_blocks": lambda t: t.flatten(2)}, r"\[E, N, K / 32, 16\]"),
        ("gpt-oss", {"m.down_proj_scales": lambda t: t[:2]}, r"expected \[3, 40, 5\]"),
        ("own", {"m.weight_format": None}, "m.weight_data has no format"),
        ("own", {"m.weight_format": reworded('"version": 1', '"version": 2')}, "Upgrade scalemul"),
        ("own", {"m.weight_format": reworded("[4, 32]", "[4, 31]")}, "has shape"),
        ("own", {"m.weight_format": reworded("e4m3", "e3m4")}, "m.weight_format: element is"),
        ("own", {"m.input_format": reworded("tensor", "row")}, "m.input_format: act is"),
        ("own", {"m.input_format": None}, "m.input_scale_bits is a scale that nothing uses"),
        ("own", {"m.weight_scale": as_dtype(torch.float32)}, "expected torch.int32"),
    ],
)
def test_opening_refuses_tensors_that_do_not_fit(tmp_path, kind, changes, message):
    assert_refused(open_checkpoint, damaged(tmp_path, kind, changes), "model.safetensors", message)


@pytest.mark.parametrize(
    ("kind", "name", "change", "message"),
    [
        ("fp8", "m.weight", with_first(0xFF), "holds NaN in 1 of"),
        ("fp8", "m.weight_scale_inv", with_first(torch.nan), "holds NaN or Inf in 1 of"),
        ("fp8", "m.weight_scale_inv", with_first(torch.inf), "holds NaN or Inf in 1 of"),
        ("gpt-oss", "m.down_proj_scales", with_first(0xFF), "holds NaN or Inf in 1 of"),
        ("modelopt", "m.weight_scale", with_first(0x7F), "holds NaN"),
        ("modelopt", "m.weight_scale", with_first(0xB8), "has a minus sign"),
        ("modelopt", "m.weight_scale", lambda t: t.float() * 1.01, "would be rounded"),
        ("modelopt", "m.weight_scale_2", with_first(0), "holds 0.0"),
        ("modelopt", "m.input_scale", with_first(-2), "holds -2.0"),
        ("compressed", "m.weight_global_scale", with_first(torch.inf), "holds inf"),
        ("compressed", "m.weight_global_scale", with_first(1e-44), "holds .*reciprocal"),
        ("compressed", "m.input_global_scale", with_first(torch.nan), "holds nan"),
        ("compressed", "m.weight_zero_point", ONE, "is not all zero.*zero points"),
    ],
)
def test_reading_refuses_values_that_would_be_wrong(tmp_path, kind, name, change, message, device):
    damaged(tmp_path, kind, {name: change})
    with pytest.raises(sm.CheckpointError, match=f"model.safetensors: {name} {message}"):
        sm.load_weights(tmp_path, device=device)


@pytest.mark.parametrize(
    ("element", "code"),
    [("e4m3", 0x7F), ("e5m2", 0x7C), ("e5m2", 0xFC), ("e4m3fnuz", 0x80), ("e5m2fnuz", 0x80)],
)
def test_one_code_that_is_not_finite_among_all_that_are(tmp_path, element, code):
    codes, config = (
        finite_codes(element)[None],
        FP8 | {"fmt": element[:4], "weight_block_size": None},
    )
    tensors = {"m.weight": codes.view(FP8_DTYPES[element]), "m.weight_scale": ONE}
    loaded = sm.load_weights(write(tmp_path, tensors, config))["m.weight"]
    assert torch.equal(loaded.data.view(torch.uint8), codes)
    codes[0, 9] = code
    assert_refused(sm.load_weights, write(tmp_path, tensors, config), "model.safetensors", "NaN")


def test_a_skip_list_is_checked_against_whole_names(tmp_path):
    tensors = fp8_tensors("0.mlp.gate_proj", weight_in("fp8_block"))
    write(tmp_path, tensors, FP8 | {"modules_to_not_convert": ["0.mlp.gate", "*.gate"]})
    assert sm.load_weights(tmp_path)["0.mlp.gate_proj.weight"].format.name == "fp8_block"
    write(tmp_path, tensors, FP8 | {"ignored_layers": ["0.mlp.gate_proj"]})
    assert_refused(open_checkpoint, tmp_path, "model.safetensors", "nothing uses.*ignored_layers")


def test_groups_that_the_tensors_cannot_tell_apart(tmp_path):
    w, dynamic = weight_in("fp8_row"), {"type": "float", "dynamic": True}
    config = compressed_config({"weights": ROW}, {"weights": ROW, "input_activations": dynamic})
    write(tmp_path, {"m.weight": w.data, "m.weight_scale": w.scale}, config)
    assert_refused(open_checkpoint, tmp_path, "model.safetensors", "m.weight fits fp8_row .* and")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"version": 2}', "scalemul.version is 2; expected 1. Upgrade scalemul"),
        ('{"version": 1, "multipliers": {"m": "1"}}', "multipliers.m is"),
        ("{", "scalemul cannot be read"),
    ],
)
def test_a_record_of_multipliers_that_is_not_understood(tmp_path, record, message):
    write(tmp_path, *sound("compressed"), metadata={"scalemul": record})
    assert_refused(open_checkpoint, tmp_path, "model.safetensors", message)


def test_bad_arguments(tmp_path):
    checkpoint = open_checkpoint(write(tmp_path, *sound("gpt-oss")))
    with pytest.raises(sm.FormatError, match="index is 3; expected one of the 3 items"):
        checkpoint.read("m.down_proj.weight", index=3)
    with pytest.raises(sm.CheckpointError, match="has no absent"):
        checkpoint.read("absent")
    with pytest.raises(sm.FormatError, match="device is 'cuda:99'"):
        sm.load_weights(tmp_path, device="cuda:99")
    with pytest.raises(sm.CheckpointError, match="name is a NoneType"):
        sm.load_weights(None)
