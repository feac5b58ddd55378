"""Each variant of each dialect, written from its documented layout, loads to the exact values."""

import json
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file

import scalemul as sm
from checkpointing import (
    FIXTURES,
    FP8,
    GPT_OSS,
    assert_holds,
    compressed_config,
    fp8_tensors,
    gpt_oss_tensors,
    quark_config,
    stack_in,
    stored_scale,
    weight_in,
    write,
)
from oracle import values_of
from scalemul._checkpoints.exact_scales import encode_multipliers
from scalemul._checkpoints.reading import open_checkpoint
from scalemul.nn._quant_stack import QuantStack

ROW = {"type": "float", "strategy": "channel"}
TOKEN = {"type": "float", "strategy": "token", "dynamic": True}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def opened(folder, *args, **kwargs):
    return open_checkpoint(write(folder, *args, **kwargs))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8]
)
@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"])
def test_fp8_scales_of_any_name_and_dtype(tmp_path, name, dtype):
    w = weight_in("fp8_block", 192, 576)
    exponents = w.scale.log2().floor()
    w = sm.QTensor(w.data, exponents.exp2(), "fp8_block")
    is_byte = dtype.itemsize == 1
    scale = (exponents + 127).to(torch.uint8).view(dtype) if is_byte else w.scale.to(dtype)
    checkpoint = opened(tmp_path, {"m.weight": w.data, f"m.{name}": scale}, FP8)
    (entry,) = checkpoint.entries.values()
    assert (entry.name, entry.shape, entry.act) == ("m.weight", (192, 576), "fp8_group")
    assert (entry.dtype, entry.nbytes) == (w.data.dtype, w.data.nbytes + scale.nbytes)
    assert_holds(checkpoint.read("m.weight"), w)


@pytest.mark.parametrize(
    ("config", "format", "act"),
    [
        ({"weight_block_size": [64, 32]}, "e4m3[64x32]", "e4m3[1x32]"),
        ({"weight_block_size": [128.0, 128.0], "scale_fmt": "ue8m0"}, "fp8_block", "fp8_group"),
        ({"weight_block_size": [128, 128]}, "e4m3fnuz[128x128]", "fp8_group"),
        ({"weight_block_size": [128, 128], "fmt": "e5m2"}, "e5m2[128x128]", "fp8_group"),
        ({}, "fp8_block", "fp8_group"),
        ({}, "fp8_tensor", "fp8_row"),
        ({"weight_block_size": None}, "fp8_tensor", "fp8_row"),
        ({"weight_block_size": [1, 32]}, "mxfp8", "mxfp8"),
        ({"weight_block_size": [1, 32]}, "e4m3[1x32]", "e4m3[1x32]"),
        ({"quant_method": "mxfp8"}, "mxfp8", "mxfp8"),
    ],
)
def test_fp8_blocks_come_from_the_config(tmp_path, config, format, act):
    w = weight_in(format, 192, 160)
    checkpoint = opened(tmp_path, fp8_tensors("m", w), {"quant_method": "fp8"} | config)
    assert_holds(checkpoint.read("m.weight"), w)
    assert checkpoint.entries["m.weight"].act == act


@pytest.mark.parametrize("name", ["activation_scale", "input_scale", "act_scale", "qscale_act"])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_static_fp8_keeps_each_layers_own_scales(tmp_path, name, shape, device):
    layers, tensors = {"q": weight_in("fp8_tensor"), "k": weight_in("fp8_tensor", seed=1)}, {}
    for (module, w), scale in zip(layers.items(), (0.375, 5.0), strict=True):
        tensors |= {f"{module}.weight": w.data, f"{module}.weight_scale": w.scale.reshape(shape)}
        tensors[f"{module}.{name}"] = torch.full(shape, scale, dtype=torch.bfloat16)
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    weights = sm.load_weights(write(tmp_path, tensors, config), device=device)
    assert list(weights) == ["k.weight", "k.input_scale", "q.weight", "q.input_scale"]
    for (module, w), scale in zip(layers.items(), (0.375, 5.0), strict=True):
        assert_holds(weights[f"{module}.weight"], w)
        expected = torch.tensor(scale, device=device)
        torch.testing.assert_close(weights[f"{module}.input_scale"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2], ids=str)
@pytest.mark.parametrize("is_inside", [True, False])
def test_fp4_experts_in_an_fp8_file(tmp_path, dtype, is_inside):
    expert, other, key = weight_in("mxfp4"), weight_in("fp8_block"), {"expert_dtype": "fp4"}
    tensors = {"experts.0.w1.weight": expert.data.view(dtype), "experts.0.w1.scale": expert.scale}
    tensors |= {"wq.weight": other.data, "wq.scale": other.scale}
    write(tmp_path, tensors, FP8 | key) if is_inside else write(tmp_path, tensors, FP8, **key)
    weights = sm.load_weights(tmp_path)
    assert_holds(weights["experts.0.w1.weight"], expert)
    assert_holds(weights["wq.weight"], other)


GROUPS_OF_32 = {"type": "float", "strategy": "group", "group_size": 32}
QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


@pytest.mark.parametrize(
    ("config", "format", "act"),
    [
        ({"quant_method": "fp8"}, "fp8_tensor", "fp8_tensor"),
        (FP8, "mxfp4", "fp8_group"),
        (quark_config(QUARK_MX, QUARK_MX), "mxfp4", "mxfp4"),
        (
            compressed_config(
                {"weights": GROUPS_OF_32, "input_activations": GROUPS_OF_32 | {"dynamic": True}},
                format="mxfp8-quantized",
            ),
            "mxfp8",
            "mxfp8",
        ),
    ],
    ids=["activation_scheme", "expert_dtype", "is_dynamic", "scale_dtype"],
)
def test_a_key_that_the_rest_implies_may_be_missing(tmp_path, config, format, act):
    w, is_static = weight_in(format), act == "fp8_tensor"
    tensors = {"m.weight": w.data, "m.weight_scale": stored_scale(w)}
    tensors |= {"m.input_scale": torch.tensor(0.5)} if is_static else {}
    checkpoint = opened(tmp_path, tensors, config)
    assert_holds(checkpoint.read("m.weight"), w)
    entry = checkpoint.entries["m.weight"]
    assert (entry.act, entry.is_static) == (act, is_static)


def test_expert_dtype_is_judged_only_where_experts_are_packed(tmp_path):
    w = weight_in("fp8_block")
    checkpoint = opened(tmp_path, fp8_tensors("m", w), FP8, expert_dtype="bfloat16")
    assert_holds(checkpoint.read("m.weight"), w)
    with pytest.raises(sm.CheckpointError, match='expert_dtype is "int4"; expected "fp4"'):
        opened(tmp_path, fp8_tensors("m", weight_in("mxfp4")), FP8, expert_dtype="int4")


def test_an_fp8_embedding_has_one_scale_among_blocks(tmp_path):
    w = weight_in("fp8_tensor", 300, 16)
    tensors = {"table.weight": w.data, "table.weight_scale": w.scale.view(1)}
    checkpoint = opened(tmp_path, tensors, FP8 | {"modules_to_convert": ["table"]})
    assert_holds(checkpoint.read("table.weight"), w)
    assert checkpoint.entries["table.weight"].act is None


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(96, 32), (64, 32), (64, 64)])
@pytest.mark.parametrize("format", ["e4m3[16x32]", "fp8_tensor"])
def test_stacks_load_as_e_n_k_even_when_square(tmp_path, format, hidden, inner, is_turned, device):
    stacks = {
        "e.gate_up_proj": stack_in(format, 3, 2 * inner, hidden),
        "e.down_proj": stack_in(format, 3, hidden, inner),
    }
    tensors, inputs = {}, torch.tensor([0.5, 3.0, 7.0])
    for name, w in stacks.items():
        data, scale = (part.mT if is_turned else part for part in (w.data, w.scale))
        tensors |= {name: data, f"{name}_scale_inv": scale, f"{name}_activation_scale": inputs}
    block = None if format == "fp8_tensor" else [16, 32]
    config = FP8 | {"weight_block_size": block, "activation_scheme": "static"}
    checkpoint = opened(tmp_path, tensors, config)
    for name, w in stacks.items():
        assert checkpoint.entries[f"{name}.weight"].shape == w.shape
        assert_holds(whole := checkpoint.read(f"{name}.weight", device), w)
        assert whole.data.is_contiguous()
        one = checkpoint.read(f"{name}.weight", device, 2)
        assert torch.equal(values_of(one).cpu(), values_of(w)[2])
        assert torch.equal(checkpoint.input_scale(f"{name}.weight"), inputs)


@pytest.mark.parametrize("is_turned", [False, True])
def test_ungated_stacks_go_by_the_hidden_size(tmp_path, is_turned):
    w = stack_in("fp8_block", 2, 160, 64)
    data, scale = (part.mT if is_turned else part for part in (w.data, w.scale))
    tensors = {"e.up_proj": data, "e.up_proj_scale_inv": scale}
    assert_holds(opened(tmp_path, tensors, FP8, hidden_size=64).read("e.up_proj.weight"), w)
    with pytest.raises(sm.CheckpointError, match=r"e.up_proj has shape .* \[E, K, N\]"):
        opened(tmp_path, tensors, FP8)


def test_gpt_oss_under_both_namings(tmp_path, device):
    w, bias = stack_in("mxfp4", 3, 10, 96), torch.randn(3, 10).bfloat16()
    tensors = gpt_oss_tensors("experts.gate_up_proj", w) | {"experts.gate_up_proj_bias": bias}
    checkpoint = opened(tmp_path / "a", tensors, GPT_OSS, shards=3)
    assert list(checkpoint.entries) == ["experts.gate_up_proj.weight", "experts.gate_up_proj_bias"]
    assert_holds(checkpoint.read("experts.gate_up_proj.weight", device), w)
    one = checkpoint.read("experts.gate_up_proj.weight", index=1)
    assert torch.equal(values_of(one), values_of(w)[1])
    assert one.data.untyped_storage().nbytes() == 10 * 48
    assert torch.equal(checkpoint.read("experts.gate_up_proj_bias", index=2), bias[2])
    names = ("mlp.mlp1_weight.blocks", "mlp.mlp1_weight.scales", "mlp.mlp1_bias")
    weights = sm.load_weights(
        write(tmp_path / "b", dict(zip(names, tensors.values(), strict=True)))
    )
    assert list(weights) == ["mlp.mlp1.weight", "mlp.mlp1_bias"]
    assert_holds(weights["mlp.mlp1.weight"], w)


@pytest.mark.parametrize("k", [160, 157])
def test_int8_that_is_packed_into_words(tmp_path, k):
    w = weight_in("int8_row", k=k)
    codes = torch.nn.functional.pad(w.data.long() + 128, (0, -k % 4)).unflatten(1, (-1, 4))
    words = (codes << torch.arange(0, 32, 8)).sum(-1).to(torch.int32)
    tensors = {"m.weight_packed": words, "m.weight_scale": w.scale}
    tensors["m.weight_shape"] = torch.tensor(w.shape)
    config = compressed_config({"weights": {"group_size": -1}}, format="pack-quantized")
    assert_holds(opened(tmp_path, tensors, config).read("m.weight"), w)


def test_where_targets_are_classes_the_tensors_decide(tmp_path):
    layers = {"a": weight_in("fp8_row"), "b": weight_in("int8_row"), "embed": weight_in("fp8_row")}
    tensors = {f"{name}.weight": w.data for name, w in layers.items()}
    tensors |= {f"{name}.weight_scale": w.scale for name, w in layers.items()}
    config = compressed_config(
        {"weights": ROW, "input_activations": TOKEN},
        {"weights": {"strategy": "channel"}, "targets": ["Conv1D"]},
        {"weights": ROW, "targets": ["Embedding"]},
    )
    checkpoint = opened(tmp_path, tensors, config)
    for name, w in layers.items():
        assert_holds(checkpoint.read(f"{name}.weight"), w)
    assert [entry.act for entry in checkpoint.entries.values()] == ["fp8_row", None, None]


@pytest.mark.parametrize(
    "placed",
    [
        lambda config: {"text_config": {"quantization_config": config}},
        lambda config: {"compression_config": config},
        lambda config: {"compression_config": {"quantization_config": config}},
        lambda config: {"quantization_config": config | {"quant_method": None, "new": [1]}},
        lambda config: {"quantization_config": config | {"sparsity_config": {"format": "dense"}}},
    ],
)
def test_where_a_config_may_lie(tmp_path, placed):
    w, weights = weight_in("e4m3[16x32]"), {"strategy": "block", "block_structure": "16x32"}
    tensors = {"m.weight": w.data, "m.weight_scale": w.scale}
    tensors["m.weight_zero_point"] = torch.zeros_like(w.scale).to(w.data.dtype)
    config = compressed_config({"weights": weights | {"type": "FLOAT", "actorder": "weight"}})
    checkpoint = opened(tmp_path, tensors, **placed(config))
    assert list(checkpoint.entries) == ["m.weight"]
    assert_holds(checkpoint.read("m.weight"), w)


def nvfp4_checkpoint(folder, divisor, multipliers=None):
    w, divisor = weight_in("nvfp4", 2, 32), torch.tensor([divisor])
    tensors = {"m.weight_packed": w.data, "m.weight_scale": w.scale}
    tensors |= {"m.weight_global_scale": divisor, "m.input_global_scale": 2 * divisor}
    group = {"weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}}
    metadata = multipliers and encode_multipliers(multipliers)
    return write(folder, tensors, compressed_config(group), metadata=metadata)


def global_scales(folder):
    weights = sm.load_weights(folder)
    return weights["m.weight"].global_scale.item(), weights["m.input_scale"].item()


@pytest.mark.parametrize("divisor", [3.0, 2688 / 0.0625, 16777215.0, 1e-30, 1e30])
def test_a_divisor_becomes_the_nearest_multiplier(tmp_path, divisor):
    found, of_input = global_scales(nvfp4_checkpoint(tmp_path, divisor))
    exact = 1 / Fraction(torch.tensor(divisor).item())
    neighbours = torch.tensor(found).nextafter(torch.tensor([0, torch.inf])).tolist()
    assert all(abs(Fraction(found) - exact) < abs(Fraction(each) - exact) for each in neighbours)
    assert of_input == found / 2


def test_a_recorded_multiplier_is_used_only_while_it_fits(tmp_path):
    g = torch.tensor(1.7000000476837158).nextafter(torch.tensor(2.0))
    while 1 / (1 / g) == g:
        g = g.nextafter(torch.tensor(2.0))
    record = {"m.weight_global_scale": g.item()}
    assert global_scales(nvfp4_checkpoint(tmp_path, (1 / g).item()))[0] != g.item()
    assert global_scales(nvfp4_checkpoint(tmp_path, (1 / g).item(), record))[0] == g.item()
    assert global_scales(nvfp4_checkpoint(tmp_path, 4.0, record)) == (0.25, 0.125)


def test_version_1_of_the_record_of_multipliers():
    assert global_scales(FIXTURES / "exact_scales_v1") == (1 + 2.0**-23, 0.5 + 2.0**-24)


def test_modelopt_lists_experts_by_their_parent(tmp_path):
    blocks, rows = weight_in("fp8_block", 256, 384), weight_in("mxfp8")
    tensors = {"a.weight": blocks.data, "a.weight_scale": blocks.scale.view(2, 1, 3, 1)}
    tensors |= {"b.weight": blocks.data, "b.weight_scale": blocks.scale}
    tensors |= {"experts.7.up.weight": rows.data, "experts.7.up.weight_scale": stored_scale(rows)}
    layers = {"a": {"quant_algo": "fp8_pb_wo"}, "experts": {"quant_algo": "MXFP8"}}
    side = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": ["c*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": side}))
    weights = sm.load_weights(write(tmp_path, tensors))
    for found, w in zip(weights.values(), (blocks, blocks, rows), strict=True):
        assert_holds(found, w)


@pytest.mark.parametrize(
    ("spec", "format"),
    [
        ({"qscheme": "per_block", "block_size": [16, 64]}, "e4m3[16x64]"),
        ({"qscheme": "per_group", "group_size": 128, "ch_axis": -1}, "fp8_group"),
        ({"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}, "mxfp8"),
        ({"qscheme": "per_tensor", "dtype": "fp8_e5m2"}, "e5m2[tensor]"),
    ],
)
def test_quark_layouts(tmp_path, spec, format):
    w = weight_in(format)
    tensors = {"m.weight": w.data, "m.weight_scale": stored_scale(w)}
    config = quark_config({"dtype": "fp8_e4m3"} | spec, algo_config=[{"name": "awq"}])
    assert_holds(opened(tmp_path, tensors, config).read("m.weight"), w)


@pytest.mark.parametrize(
    "declared",
    [
        FP8 | {"kv_cache_scheme": "static"},
        compressed_config(kv_cache_scheme={"type": "float"}),
        compressed_config({"input_activations": {"type": "float"}, "targets": ["LlamaAttention"]}),
        {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"},
        quark_config(None, export={"kv_cache_group": ["*k_proj"]}),
    ],
)
def test_cache_scales_are_dense_entries_where_declared(tmp_path, declared):
    scales = {f"attn.{name}": torch.tensor(0.5) for name in ("k_proj.output_scale", "v_scale")}
    checkpoint = opened(tmp_path, scales | {"norm.weight": torch.ones(3)}, declared)
    assert (checkpoint.cache_scales, checkpoint.dialect) == (list(scales), None)
    assert checkpoint.read("attn.v_scale") == 0.5


@pytest.mark.parametrize("config", [None, FP8, GPT_OSS, compressed_config({"weights": ROW})])
def test_dense_tensors_whose_names_say_scale(tmp_path, config):
    names = ["layer_scale", "logit_scale", "router.scale", "router.per_expert_scale", "hc_scale"]
    names += ["attn.q_scale", "per_layer_input_scale", "correct_output_scale", "inv_timescales"]
    tensors = {name: torch.rand(4) for name in names} | {"router.weight": torch.rand(4, 8)}
    tensors |= {"attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8), "ids": torch.arange(3)}
    weights = sm.load_weights(write(tmp_path, tensors, config))
    torch.testing.assert_close(weights, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("format", ["fp8_block", "int8_row", "e5m2fnuz[tensor]", "mxfp4", "nvfp4"])
def test_a_state_dict_of_our_own_modules(tmp_path, format):
    shard = weight_in(format, 192, 160).narrow(0, 100, 60).narrow(1, 26, 110)
    model = torch.nn.ModuleDict({"m": sm.nn.QuantLinear(110, 60, act="nvfp4")})
    model["s"] = QuantStack((3, 40, 160), False, format, "fp8_tensor", "cpu", None)
    model["m"].weight, model["s"].weight = shard, (stack := stack_in(format))
    model["m"].input_scale, model["s"].input_scale = 0.3, torch.tensor([0.5, 3.0, 7.0])
    checkpoint = opened(tmp_path, model.state_dict(), FP8, shards=2)  # a config that is stale
    assert list(checkpoint.entries) == ["m.bias", "m.weight", "s.weight"]
    for name, w in (("m", shard), ("s", stack)):
        assert_holds(checkpoint.read(f"{name}.weight"), w)
        assert checkpoint.entries[f"{name}.weight"].act == model[name].act
        assert torch.equal(checkpoint.input_scale(f"{name}.weight"), model[name].input_scale)
    assert torch.equal(values_of(checkpoint.read("s.weight", index=1)), values_of(stack)[1])


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4", "nvfp4"])
def test_a_bare_layer_of_zeros(tmp_path, format):
    layer = sm.nn.QuantLinear.from_linear(torch.nn.Linear(64, 8, bias=False), format)
    layer.weight = sm.quantize(torch.zeros(8, 64), format)
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    weights = sm.load_weights(tmp_path / "layer.safetensors")
    assert list(weights) == ["weight"]
    assert_holds(weights["weight"], layer.weight)
