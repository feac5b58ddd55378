"""Checkpoints that the producers' own code wrote load to the values that it dequantizes them to."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import scalemul as sm
from checkpointing import (
    FIXTURES,
    GPT_OSS,
    compress,
    edit_json,
    gpt_oss_tensors,
    stack_in,
    write,
)
from oracle import assert_product, make_tensor, values_of
from scalemul._checkpoints.reading import open_checkpoint

DOWN = "model.layers.0.mlp.down_proj"
FP32_ULP, BF16_ULP = 2.0**-23, 2.0**-7


def varied(*shape):
    runs = torch.randn(*shape[:-1], shape[-1] // 16, 16)
    return (runs * 2.0 ** torch.randint(-6, 2, (*runs.shape[:-1], 1))).flatten(-2)


def linears(dtype, **shapes):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(k, n) for name, (n, k) in shapes.items()})
    for layer in model.values():
        layer.weight.data = varied(*layer.weight.shape)
    return model.to(dtype)


def assert_rounds_to(w, expected):
    """Producers round NVFP4's two scales into one before they apply it, and scalemul does not."""
    found = w.dequantize(expected.dtype)
    if w.format.name != "nvfp4":
        assert torch.equal(found, expected)
    elif expected.dtype == torch.float32:
        torch.testing.assert_close(found, expected, rtol=FP32_ULP, atol=0)
    else:
        torch.testing.assert_close(found, expected, rtol=BF16_ULP, atol=0)
        assert (found != expected).float().mean() < 0.05


@pytest.mark.parametrize(
    ("preset", "format", "act", "input_scale"),
    [
        ("FP8", "fp8_tensor", "fp8_tensor", 3 / 448),
        ("FP8_DYNAMIC", "fp8_row", "fp8_row", None),
        ("FP8_BLOCK", "fp8_block", "fp8_group", None),
        ("W8A8", "int8_row", "int8_row", None),
        ("W8A16", "int8_group", None, None),
        ("MXFP8", "mxfp8", "mxfp8", None),
        ("MXFP8A16", "mxfp8", None, None),
        ("MXFP4", "mxfp4", "mxfp4", None),
        ("MXFP4A16", "mxfp4", None, None),
        ("MXFP4XFP8", "mxfp4", "fp8_group", None),
        ("NVFP4", "nvfp4", "nvfp4", 3 / 2688),
        ("NVFP4A16", "nvfp4", None, None),
    ],
)
def test_compressed_tensors_presets(tmp_path, preset, format, act, input_scale):
    model = linears(torch.bfloat16, up=(192, 256), head=(8, 32))
    compress(model, tmp_path, {preset: ["Linear"]}, ["head"], shards=2)
    entry, weights = open_checkpoint(tmp_path).entries["up.weight"], sm.load_weights(tmp_path)
    assert (entry.format.name, entry.act, entry.is_static) == (format, act, bool(input_scale))
    assert_rounds_to(weights.pop("up.weight"), model["up"].weight)
    if input_scale:
        assert weights.pop("up.input_scale").item() == pytest.approx(input_scale, rel=2**-8)
    assert list(weights) == ["head.bias", "head.weight", "up.bias"]
    assert all(torch.equal(t, model.get_parameter(name)) for name, t in weights.items())

    def by_its_name(config):
        config["quantization_config"]["config_groups"] = {preset: ["Linear"]}

    edit_json(tmp_path / "config.json", by_its_name)
    assert open_checkpoint(tmp_path).entries["up.weight"] == entry


def test_compressed_tensors_mixed_groups_in_fp32(tmp_path):
    names = ("gate", "gate_proj", "up_proj", "down_proj", "q")
    model = linears(torch.float32, **dict.fromkeys(names, (48, 128)))
    groups = {"FP8_DYNAMIC": ["Linear"], "MXFP4": ["re:.*_proj$"], "W8A16": ["down_proj"]}
    weights = sm.load_weights(compress(model, tmp_path, groups, ["gate"]))
    assert torch.equal(weights["gate.weight"], model["gate"].weight)
    for name, format in zip(names[1:], ("mxfp4", "mxfp4", "int8_group", "fp8_row"), strict=True):
        assert weights[f"{name}.weight"].format.name == format
        assert_rounds_to(weights[f"{name}.weight"], model[name].weight)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W4AFP8", "MXFP6A16"])
def test_compressed_tensors_presets_that_are_refused(tmp_path, preset):
    compress(linears(torch.bfloat16, up=(32, 128)), tmp_path, {preset: ["Linear"]})
    with pytest.raises(sm.CheckpointError, match=r"config.json: .*(INT4|zero points|mxfp6)"):
        sm.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("name", "format", "act", "is_static"),
    [
        ("modelopt_fp8_kv", "fp8_tensor", "fp8_tensor", True),
        ("modelopt_fp8_row", "fp8_row", "fp8_row", False),
        ("modelopt_fp8_row_experts", "fp8_tensor", "fp8_row", False),
        ("modelopt_fp8_block", "e4m3[16x16]", None, False),
        ("modelopt_int8", "int8_row", None, False),
        ("modelopt_mxfp8", "mxfp8", "mxfp8", False),
        ("modelopt_mxfp4", "mxfp4", "mxfp4", False),
        ("modelopt_nvfp4", "nvfp4", "nvfp4", True),
        ("modelopt_nvfp4_a16", "nvfp4", None, False),
        ("modelopt_nvfp4_experts", "nvfp4", "nvfp4", True),
        ("modelopt_mixed", "nvfp4", "nvfp4", True),
        ("quark_fp8_kv", "fp8_tensor", "fp8_tensor", True),
        ("quark_fp8_row", "fp8_row", "fp8_row", False),
        ("quark_int8", "int8_tensor", "int8_tensor", True),
        ("quark_mxfp4", "mxfp4", "mxfp4", False),
        ("quark_mixed", "mxfp4", "mxfp4", False),
    ],
)
def test_modelopt_and_quark(name, format, act, is_static, device):
    folder = FIXTURES / name
    checkpoint, weights = open_checkpoint(folder), sm.load_weights(folder, device=device)
    assert checkpoint.dialect == name.partition("_")[0]
    assert {t.device.type for t in weights.values()} == {device}
    expected = load_file(folder / "expected.st")
    for key, values in expected.items():
        assert_rounds_to(weights[key].to("cpu"), values)
    (down,) = (key for key in expected if "down_proj" in key)
    entry, module = checkpoint.entries[down], down.removesuffix(".weight")
    assert (entry.format.name, entry.act, entry.is_static) == (format, act, is_static)
    assert len(checkpoint.cache_scales) == 2 * name.endswith("_kv")
    if is_static:
        stored = load_file(folder / "model.safetensors")
        scale = stored[module + ("_input_scale" if "experts" in name else ".input_scale")]
        assert torch.equal(checkpoint.input_scale(down), scale.float().expand(entry.shape[:-2]))


@pytest.mark.parametrize("name", ["modelopt_mixed", "quark_mixed"])
def test_a_loaded_weight_multiplies(name, device):
    w = sm.load_weights(FIXTURES / name, device=device)[f"{DOWN}.weight"]
    x = make_tensor((3, 64), device)
    assert_product(sm.linear(x, w), x, w)


@pytest.mark.parametrize("name", ["modelopt_fp8_kv", "modelopt_mixed", "modelopt_fp8_block"])
@pytest.mark.parametrize("kept", ["the side file", "the config", "a stub and the side file"])
def test_modelopt_is_described_by_either_file(tmp_path, name, kept):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    before = open_checkpoint(folder)
    if kept == "the config":
        (folder / "hf_quant_config.json").unlink()
    else:
        stub = {"quant_method": "modelopt"} if "stub" in kept else None
        (folder / "config.json").write_text(json.dumps({"quantization_config": stub}))
    after = open_checkpoint(folder)
    assert (after.entries, after.cache_scales) == (before.entries, before.cache_scales)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_transformers_fp8(tmp_path, scale_fmt):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    dense = {"q.weight": varied(96, 128), "experts.gate_up_proj": varied(2, 128, 192)}
    dense["experts.down_proj"] = varied(2, 192, 64)
    stored = Fp8Quantize(quantizer).convert(dense)
    weights = sm.load_weights(write(tmp_path, stored, config.to_dict()))
    assert len(weights) == 3
    for name in dense:
        parts = stored[name], stored[f"{name}_scale_inv"]
        expected = Fp8Dequantize(quantizer)._dequantize_one(*parts, torch.float32)
        assert_rounds_to(weights[name.removesuffix(".weight") + ".weight"], expected)


def test_transformers_mxfp4(tmp_path):
    pytest.importorskip("transformers")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = gpt_oss_tensors("experts.down_proj", stack_in("mxfp4"))
    (w,) = sm.load_weights(write(tmp_path, stored, GPT_OSS)).values()
    expected = convert_moe_packed_tensors(*stored.values(), dtype=torch.float32)
    assert torch.equal(values_of(w), expected.mT.double().cpu())


def test_the_example_in_the_docs(monkeypatch):
    monkeypatch.chdir(root := FIXTURES.parents[2])
    page, names = (root / "docs" / "checkpoints.md").read_text(), {}
    exec(page.split("```")[1].removeprefix("python"), names)
    assert (names["w"].format.name, names["w"].shape, names["scale"].shape) == (
        "nvfp4",
        (32, 64),
        (),
    )
