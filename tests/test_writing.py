"""The files that the writer makes, read by compressed-tensors itself and by scalemul."""

import json
import re
import weakref

import pytest
import torch
from safetensors.torch import load_file

import scalemul as sm
from oracle import GRANULARITIES, make_microscaled, make_tensor, make_weight, values_of
from scalemul._checkpoints.reading import open_checkpoint
from scalemul._checkpoints.writing.shards import shard_bytes
from scalemul._checkpoints.writing.writer import Writer
from scalemul._qtensor.repacked import prepared

BLOCKS = [*GRANULARITIES.values(), (1, 32), (64, 32), (16, 1), (1, 1)]
MICROSCALED = ["mxfp8", "mxfp4", "nvfp4"]
ACTS = [
    *((act, None) for act in ("fp8_tensor", "fp8_row", "fp8_group", "int8_row", "int8[1x64]")),
    *((act, None) for act in ("mxfp8", "mxfp4")),
    *((act, 0.0123) for act in ("fp8_tensor", "int8_tensor", "nvfp4")),
]


def write(folder, weights, act=None, input_scale=None, ignore=(), **options):
    writer = Writer(folder, **options)
    for name, weight in weights.items():
        if isinstance(weight, sm.QTensor):
            writer.add_quantized(name, weight, act, input_scale)
        else:
            writer.add_dense(name, weight)
    writer.finish({"model_type": "test"}, ignore)
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def library_scheme(folder, module):
    """The one that the library would give a Linear of this name."""
    library = pytest.importorskip("compressed_tensors")
    stored = json.loads((folder / "config.json").read_text())["quantization_config"]
    config, layer = library.QuantizationConfig.model_validate(stored), torch.nn.Linear(1, 1)
    matching = [
        scheme
        for scheme in config.config_groups.values()
        if library.utils.is_match(module, layer, scheme.targets, config.ignore)
    ]
    assert len(matching) <= 1
    return matching[0] if matching else None


def library_values(folder, module):
    scheme = library_scheme(folder, module)
    from compressed_tensors.compressors import BaseCompressor

    parts = {
        name.removeprefix(f"{module}."): tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if name.startswith(f"{module}.")
    }
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]


def assert_library_reads(folder, module, weight):
    values = library_values(folder, module)
    assert values.dtype == (torch.bfloat16 if weight.format.name in MICROSCALED else torch.float32)
    assert torch.equal(values, values_of(weight).cpu().to(values.dtype))


def assert_same_bits(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    for part in ("data", "scale", "global_scale"):
        if (bits := getattr(expected, part)) is not None:
            found, bits = (
                t.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
                for t in (getattr(actual, part), bits)
            )
            assert torch.equal(found, bits), part


@pytest.mark.parametrize("element", ["e4m3", "int8"])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("shape", [(64, 256), (150, 203)], ids=["whole", "partial"])
def test_fp32_scales_come_back(tmp_path, element, block, shape):
    weight = make_weight(*shape, block=block, element=element)
    write(tmp_path, {"a.b": weight})
    assert_same_bits(sm.load_weights(tmp_path)["a.b.weight"], weight)
    assert_library_reads(tmp_path, "a.b", weight)


@pytest.mark.parametrize("name", MICROSCALED)
def test_byte_scales_come_back(tmp_path, name):
    weight = make_microscaled(37, 96, name)
    write(tmp_path, {"a.b": weight})
    assert_same_bits(sm.load_weights(tmp_path)["a.b.weight"], weight)
    assert_library_reads(tmp_path, "a.b", weight)


@pytest.mark.parametrize(
    ("preset", "format", "act", "input_scale"),
    [
        ("FP8", "fp8_tensor", "fp8_tensor", 0.5),
        ("FP8_DYNAMIC", "fp8_row", "fp8_row", None),
        ("FP8_BLOCK", "fp8_block", "fp8_group", None),
        ("W8A8", "int8_row", "int8_row", None),
        ("W8A16", "int8_group", None, None),
        ("MXFP8", "mxfp8", "mxfp8", None),
        ("MXFP4", "mxfp4", "mxfp4", None),
        ("MXFP4A16", "mxfp4", "auto", None),
        ("NVFP4", "nvfp4", "nvfp4", 0.5),
        ("NVFP4A16", "nvfp4", None, None),
    ],
)
def test_the_config_is_the_librarys_own_preset(tmp_path, preset, format, act, input_scale):
    weight = sm.quantize(make_tensor((16, 256)), format)
    write(tmp_path, {"a": weight}, act, input_scale and torch.tensor(input_scale))
    scheme = library_scheme(tmp_path, "a")
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme

    expected = preset_name_to_scheme(preset, ["Linear"])
    expected.format = infer_module_format(torch.nn.Linear, expected)
    unread = {role: {"observer", "zp_dtype"} for role in ("weights", "input_activations")}
    assert scheme.model_dump(exclude=unread) == expected.model_dump(exclude=unread)


@pytest.mark.parametrize("element", ["e4m3", "int8"])
@pytest.mark.parametrize(("act", "scale"), ACTS)
def test_act_and_its_scale_come_back(tmp_path, element, act, scale):
    weight, scale = make_weight(8, 128, element=element), scale and torch.tensor(scale)
    write(tmp_path, {"a": weight}, act, scale)
    checkpoint = open_checkpoint(tmp_path)
    entry, x = checkpoint.entries["a.weight"], make_tensor((2, 128))
    assert sm.quantize(x, entry.act).format == sm.quantize(x, act).format
    assert entry.is_static == (scale is not None)
    assert scale is None or checkpoint.input_scale("a.weight") == scale
    assert_same_bits(checkpoint.read("a.weight"), weight)
    assert_library_reads(tmp_path, "a", weight)


def test_a_global_scale_is_stored_as_its_nearest_divisor_and_comes_back_exactly(tmp_path):
    one, scales = make_microscaled(2, 16, "nvfp4"), torch.rand(40) + 0.5
    assert (1 / (1 / scales) != scales).any()
    weights = {
        f"a{index}": sm.QTensor(one.data, one.scale, "nvfp4", global_scale=scale)
        for index, scale in enumerate(scales)
    }
    write(tmp_path, weights, max_shard_size=300)
    stored = {k: t for file in tmp_path.glob("*.safetensors") for k, t in load_file(file).items()}
    loaded = sm.load_weights(tmp_path)
    for name, weight in weights.items():
        assert stored[f"{name}.weight_global_scale"] == 1 / weight.global_scale
        assert_same_bits(loaded[f"{name}.weight"], weight)


def test_a_global_scale_of_zero(tmp_path):
    one = make_microscaled(2, 16, "nvfp4")
    write(tmp_path, {"a": sm.QTensor(one.data, one.scale, "nvfp4", global_scale=0.0)})
    assert not sm.load_weights(tmp_path)["a.weight"].dequantize().any()
    assert not library_values(tmp_path, "a").any()


def test_any_layout_is_stored_as_the_standard_one(tmp_path, device):
    fp8, fp4 = make_weight(256, 384, device), make_microscaled(32, 64, "nvfp4", device)
    int8 = make_weight(256, 384, device, element="int8")
    weights = {
        "prepared8": prepared(fp8),
        "prepared4": prepared(fp4),
        "swizzled": fp4.with_scale_layout("swizzled"),
        "turned": fp8.T,
        "turned_int8": int8.T,
        "cut": fp8.narrow(0, 128, 100).narrow(1, 256, 99),
        "cut_int8": int8.narrow(1, 128, 99),
        "fnuz": sm.quantize(make_tensor((130, 200), device), "e4m3fnuz[128x128]"),
        "same": fp8,
        "again": fp8,
    }
    write(tmp_path, weights)
    loaded = sm.load_weights(tmp_path)
    for name, weight in weights.items():
        assert torch.equal(
            values_of(loaded[f"{name}.weight"]), weight.dequantize(torch.float64).cpu()
        )
    assert loaded["fnuz.weight"].format.element == "e4m3"


def test_each_layer_of_a_mixed_model_finds_its_own_group(tmp_path):
    block, row = make_weight(8, 128), make_weight(8, 128, block=(1, None), element="int8")
    weights = {"l.1.q": block, "l.10.q": row, "l.1.gate_proj": make_microscaled(8, 32, "mxfp4")}
    weights |= {f"l.1.experts.{e}.up": row for e in range(11)}
    weights |= {"l.2.experts.0.up": block, "l.2.experts.1.up": row}
    dense = ["l.1.gate", "l.10.experts.0.up", "l.2.experts.2.up"]
    stored = {f"{name}.weight": make_tensor((8, 128)) for name in dense}
    config = write(tmp_path, weights | stored, ignore=dense)
    assert config["format"] == "mixed-precision"
    assert sum(len(group["targets"]) for group in config["config_groups"].values()) == 6
    loaded = sm.load_weights(tmp_path)
    for name, weight in weights.items():
        assert_same_bits(loaded[f"{name}.weight"], weight)
        assert_library_reads(tmp_path, name, weight)
    assert [library_scheme(tmp_path, name) for name in dense] == [None] * 3


def test_one_partial_group_respells_its_whole_scheme(tmp_path):
    weights = {f"k{k}": make_weight(4, k, block=(1, 128)) for k in (256, 576)}
    (group,) = write(tmp_path, weights)["config_groups"].values()
    assert (group["targets"], group["weights"]["block_structure"]) == (["Linear"], [1, 128])


def with_scale(weight, value):
    scale = weight.scale.clone()
    scale[0, 0] = value
    return sm.QTensor(weight.data, scale, weight.format)


FP8, NVFP4 = make_weight(256, 256), make_microscaled(16, 32, "nvfp4")


@pytest.mark.parametrize(
    ("weight", "act", "scale", "message"),
    [
        (make_weight(8, 8, element="e5m2"), None, None, "a.weight is e5m2[128x128], which"),
        (make_microscaled(8, 32, "mxfp8_e5m2"), None, None, "expected e4m3, int8 or e2m1"),
        (make_weight(8, 8, block=(None, 1)), None, None, "expected scales that run along K"),
        (NVFP4.T, None, None, "expected scales that run along K"),
        (FP8.narrow(0, 64, 128), None, None, "a.weight starts at [64, 0] inside a block"),
        (make_microscaled(8, 48, "mxfp4"), None, None, "48 columns; expected a multiple of 32"),
        (sm.quantize(torch.ones(2, 4, 8), "fp8_row"), None, None, "has shape [2, 4, 8]"),
        (make_weight(256, 256, element="e4m3fnuz"), None, None, "a.weight cannot be stored"),
        (with_scale(FP8, torch.nan), None, None, "a.weight has 1 NaN or Inf scales"),
        (
            sm.QTensor(NVFP4.data, NVFP4.scale, "nvfp4", global_scale=1e-42),
            None,
            None,
            "a.weight_global_scale would be 1 / 1e-42",
        ),
        (FP8, "fp8_block", None, "the act of a is fp8_block, which"),
        (FP8, "e5m2[row]", None, "the act of a is e5m2[row], which"),
        (NVFP4, "nvfp4", None, "the act of a is nvfp4 with no input_scale"),
        (FP8, "fp8_row", 1.0, "a has an input_scale and its act is fp8_row"),
        (FP8, None, 1.0, "a has an input_scale and act=None"),
        (FP8, "fp8_tensor", -1.0, "a.input_scale is -1.0; expected one positive number"),
    ],
)
def test_what_the_standard_cannot_say_is_refused(tmp_path, weight, act, scale, message):
    with pytest.raises(sm.FormatError, match=re.escape(message)):
        write(tmp_path, {"a": weight}, act, scale and torch.tensor(scale))
    assert not any(tmp_path.iterdir())


def test_shards_keep_to_their_size_and_a_layer_together(tmp_path):
    weights = {f"l{index}": make_weight(10, 100, block=(1, None)) for index in range(5)}
    weights["large"] = make_tensor((100, 100))
    write(tmp_path, weights, max_shard_size="2.1KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    names = [f"model-0000{number}-of-00004.safetensors" for number in (1, 2, 3, 4)]
    shards = {name: load_file(tmp_path / name) for name in names}
    assert len(list(tmp_path.iterdir())) == 6
    sizes = [sum(t.nbytes for t in shard.values()) for shard in shards.values()]
    assert sizes == [2080, 2080, 1040, 20000]
    assert index["metadata"]["total_size"] == sum(sizes)
    assert index["weight_map"] == {key: name for name in names for key in shards[name]}


def test_only_one_shard_is_held(tmp_path):
    writer, alive = Writer(tmp_path, 3 * 400), weakref.WeakSet()
    for index in range(20):
        tensor = torch.zeros(100)
        alive.add(tensor.untyped_storage())
        writer.add_dense(f"t{index}", tensor)
        assert len(alive) == index % 3 + 1


def test_dense_views_and_shared_memory(tmp_path):
    base = make_tensor((6, 4))
    tensors = {"a": base, "b": base, "c": base.T, "d": base[2:], "e": base[0, 0], "f": base[:0]}
    assert write(tmp_path, tensors) is None
    torch.testing.assert_close(sm.load_weights(tmp_path), tensors, rtol=0, atol=0)


def test_sizes():
    sizes = [7, "7", "2GB", "1.5 kb", "3MiB"]
    assert list(map(shard_bytes, sizes)) == [7, 7, 2 * 10**9, 1500, 3 << 20]
    for size in (0, -1, True, None, "", "GB", "5 parsecs", "0.1", float("inf")):
        with pytest.raises(sm.FormatError, match=f"max_shard_size is {size!r}; expected"):
            shard_bytes(size)
