"""Loads a dense language model through transformers, from safetensors and with no remote code."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from scalemul._errors import CheckpointError, ScalemulError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ScalemulError(
            f"transformers cannot be imported ({error}); expected scalemul's `transformers` "
            'extra: pip install ".[transformers]" in its source folder'
        ) from error
    return transformers


def load_config(name: str) -> Any:
    could_be_on_the_hub = not name.startswith((".", "/")) and name.count("/") < 2
    if not name or not (could_be_on_the_hub or Path(name).is_dir()):
        raise CheckpointError(f"{name!r} is not a folder; expected a model's folder or Hub name")
    with blaming(name, "a folder or a Hugging Face Hub name with a model's config.json"):
        return import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_dense_model(name: str) -> tuple[Any, Any]:
    """The model, on the CPU in a 16-bit dtype, and its tokenizer. `name` may be a folder."""
    config, transformers = load_config(name), import_transformers()
    for part in (config, config.get_text_config()):
        if getattr(part, "quantization_config", None):
            raise _already_quantized(name, "its config.json has a quantization_config")
    with blaming(name, "a tokenizer beside the model"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    with blaming(name, "a causal language model in safetensors files"):
        _check_safetensors(name, config)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float16 if config.dtype == torch.float16 else torch.bfloat16,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # newer releases would otherwise fetch code from the Hub
            output_loading_info=True,
        )
    # transformers only warns of these two, and the model would then write nonsense.
    if scales := sorted(key for key in report["unexpected_keys"] if "_scale" in key):
        raise _already_quantized(name, f"it holds {scales[0]}")
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"{name} lacks {len(missing)} of its tensors, {missing[0]} first; expected them all"
        )
    return model.eval(), tokenizer


def _check_safetensors(name: str, config: Any) -> None:
    """`use_safetensors` alone still opens a pickle that the config or the index names, and asks
    the Hub to convert a repository that has only pickles."""
    cached_file = import_transformers().utils.cached_file
    named = getattr(config, "transformers_weights", None)
    for file in [named] if named else [_SINGLE, _INDEX]:
        if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            break
    else:
        raise CheckpointError(f"{name} has no {named or _SINGLE}; expected weights in safetensors")
    files = [file]
    if file.endswith(".index.json"):
        files = list(json.loads(Path(path).read_bytes())["weight_map"].values())
    for file in files:
        if not file.endswith(".safetensors"):
            raise CheckpointError(f"{name} keeps weights in {file}; expected safetensors only")


def _already_quantized(name: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is already quantized ({evidence}); expected BF16, FP16 or FP32 weights"
    )


@contextlib.contextmanager
def blaming(name: str, expected: str) -> Iterator[None]:
    try:
        yield
    except ScalemulError:
        raise
    except Exception as error:  # the Hub client, tokenizers and safetensors share no base error
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise CheckpointError(f"cannot load {name} ({reason}); expected {expected}") from error
