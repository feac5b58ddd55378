"""Writes checkpoints of each dialect, from its documented layout or with its producer's library."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import scalemul as sm
from oracle import MICROSCALED, make_microscaled, make_weight, values_of

FIXTURES = Path(__file__).parent / "fixtures" / "checkpoints"
INDEX = "model.safetensors.index.json"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router"]}


def write(folder, tensors, quantization=None, *, shards=1, metadata=None, **config):
    """Tensors are dealt to the shards in turn, so a weight and its scale land in different ones."""
    folder.mkdir(parents=True, exist_ok=True)
    config |= {} if quantization is None else {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    homes = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        held = {name: t.contiguous().clone() for name, t in tensors.items() if homes[name] == file}
        save_file(held, folder / file, metadata)
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return folder


def edit_json(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


def weight_in(format, n=40, k=160, seed=0):
    """A weight whose neighbouring scales are far apart."""
    if format in MICROSCALED:
        return make_microscaled(n, k, format, seed=seed)
    like = sm.quantize(torch.ones(2, 2), format).format
    return make_weight(n, k, block=like.scale.block, element=like.element, seed=seed)


def stack_in(format, count=3, n=40, k=160):
    matrices = [weight_in(format, n, k, seed) for seed in range(count)]
    data, scale, *whole = map(torch.stack, zip(*(w._parts for w in matrices), strict=True))
    return sm.QTensor(data, scale, matrices[0].format, global_scale=whole[0] if whole else None)


def stored_scale(w):
    """Exponents as bytes, as most producers store them."""
    return w.scale.view(torch.uint8) if w.scale.dtype == torch.float8_e8m0fnu else w.scale


def fp8_tensors(module, w):
    return {f"{module}.weight": w.data, f"{module}.weight_scale_inv": stored_scale(w)}


def gpt_oss_tensors(module, w):
    return {f"{module}_blocks": w.data.unflatten(-1, (-1, 16)), f"{module}_scales": stored_scale(w)}


def compressed_config(*groups, **more):
    groups = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | more


def quark_config(weight, inputs=None, **more):
    layer = {"weight": weight, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": layer} | more


def assert_holds(found, w):
    """`found` is a QTensor with exactly the values of `w`, in its format."""
    assert (found.format, found.shape) == (w.format, w.shape)
    assert torch.equal(values_of(found).cpu(), values_of(w))


def compress(model, folder, groups, ignore=(), **config):
    """Has compressed-tensors quantize `model`, save it and decompress it again, in place.

    `groups` maps a preset's name to its targets. Static inputs get a peak of 3.
    """
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    recipe = quantization.QuantizationConfig(config_groups=dict(groups), ignore=list(ignore))
    quantization.apply_quantization_config(model, recipe)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            _calibrate(layer, "weight", layer.weight.data, scheme.weights)
            if scheme.input_activations:
                peak = torch.full((1, 16), 3.0, dtype=layer.weight.dtype)
                _calibrate(layer, "input", peak, scheme.input_activations)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write(folder, model.state_dict(), **config)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return folder


def _calibrate(layer, role, values, args):
    """The library leaves observing to its callers, and makes scales of the peaks that they give."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    whole, peak = None, values.abs().max()
    if hasattr(layer, f"{role}_global_scale"):
        whole = generate_gparam(-peak.float(), peak.float())
        getattr(layer, f"{role}_global_scale").data.copy_(whole)
    if (scale := getattr(layer, f"{role}_scale", None)) is None:
        return
    n, k = values.shape
    sides = {"tensor": (n, k), "block": args.block_structure}
    block = sides.get(args.strategy, (1, args.group_size or k))
    peaks = torch.nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0]
    found, _ = calculate_qparams(-peaks, peaks, args, global_scale=whole)
    scale.data.copy_(found.view(scale.shape))
