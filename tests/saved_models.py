"""What the tests of `save_pretrained` and of `scalemul quantize` share."""

import json

import pytest
import tokenizers
import torch
import transformers

import scalemul as sm
from tiny_models import logits_of, tiny_model

FORMATS = [
    *(f"{element}_{block}" for element in ("fp8", "int8") for block in ("tensor", "row")),
    *(f"{element}_{block}" for element in ("fp8", "int8") for block in ("group", "block")),
    *("mxfp8", "mxfp4", "nvfp4"),
]


def wide_llama():
    """As wide as SmolLM2 and tied like it, so that some groups of 128 are partial and some not."""
    sizes = {"hidden_size": 576, "intermediate_size": 256, "num_hidden_layers": 1}
    return tiny_model("llama", torch.bfloat16, tie_word_embeddings=True, **sizes)


def tiny_tokenizer(stem="w"):
    vocabulary = {f"{stem}{index}": index for index in range(64)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=f"{stem}0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def load(folder, device="cpu"):
    return sm.from_pretrained(folder, device=device, progress=False)


def in_transformers(folder, dtype):
    """With no help from scalemul. Its first pass decompresses it."""
    pytest.importorskip("compressed_tensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, use_kernels=False, output_loading_info=True
    )
    assert not any(report.values()), report
    logits_of(model)
    return model


def assert_same_model(found, expected):
    found_state, expected_state = found.state_dict(), expected.state_dict()
    assert found_state.keys() == expected_state.keys()
    for key, tensor in expected_state.items():
        assert found_state[key].dtype == tensor.dtype, key
        assert torch.equal(found_state[key], tensor), key
    assert torch.equal(logits_of(found), logits_of(expected))
