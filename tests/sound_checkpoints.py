"""Small checkpoints of every dialect, for the tests that damage them."""

import json
import shutil

import torch

import scalemul as sm
from checkpointing import (
    FIXTURES,
    FP8,
    GPT_OSS,
    fp8_tensors,
    gpt_oss_tensors,
    stack_in,
    write,
)

PRODUCED = ("modelopt_mixed", "modelopt_nvfp4_experts", "quark_mixed", "quark_fp8_kv")
SAVED = ("nvfp4", "int8_group", "fp8_row")
MODELS = (*PRODUCED, *SAVED, "fine_grained", "own")
NAMES = (*MODELS, "gpt_oss")


def write_each(root):
    """A folder for each of NAMES. Those of MODELS hold a whole model."""
    for name in PRODUCED:
        shutil.copytree(FIXTURES / name, root / name, ignore=shutil.ignore_patterns("*.st"))
    config = json.loads((FIXTURES / "quark_fp8_row" / "config.json").read_text())
    del config["quantization_config"]
    weights = sm.load_weights(FIXTURES / "quark_fp8_row")
    dense, blocks = {}, {}
    for name, w in weights.items():
        dense[name] = w if isinstance(w, torch.Tensor) else w.dequantize(torch.bfloat16)
        if isinstance(w, sm.QTensor):
            blocks |= fp8_tensors(
                name.removesuffix(".weight"), sm.quantize(dense[name], "fp8_block")
            )
    write(root / "dense", dense, **config)
    write(root / "fine_grained", dense | blocks, FP8, shards=2, **config)
    for format in SAVED:
        model = sm.from_pretrained(root / "dense", device="cpu", format=format, progress=False)
        sm.save_pretrained(model, root / format)
    model = sm.from_pretrained(FIXTURES / "modelopt_nvfp4", device="cpu", progress=False)
    write(root / "own", model.state_dict(), **config)
    write(
        root / "gpt_oss", gpt_oss_tensors("experts.down_proj", stack_in("mxfp4", 2, 4, 64)), GPT_OSS
    )
    return root
