"""transformers through its public API: importing it, and reading a checkpoint's settings."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from scalemul._checkpoints.layer import MAX_EXPERTS
from scalemul._checkpoints.location import locate
from scalemul._checkpoints.reading import Checkpoint
from scalemul._checkpoints.settings import STORAGE_KEYS, Settings, read_settings, without_keys
from scalemul._errors import CheckpointError, ScalemulError

# The layers hold their own formats, and an implementation can name code to fetch from the Hub.
_NOT_PASSED_ON = (
    *STORAGE_KEYS,
    *(f"{start}{part}_implementation" for start in ("", "_") for part in ("attn", "experts")),
)
# transformers makes an object for each of these, before any shape can be compared.
_MAX_COUNTS = {
    r"(\w+_)?(n|num)_(\w+_)?layers?|(en|de)coder_layers|depths?": 1024,
    r"(\w+_)?(n|num)_(\w+_)?experts": MAX_EXPERTS,
    r"num_labels": 1 << 20,
}
BUILDABLE = "a config.json that this release of transformers can build"


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ScalemulError(
            f"transformers cannot be imported ({error}); expected scalemul's `transformers` "
            'extra: pip install ".[transformers]" in its source folder'
        ) from error
    return transformers


def model_config(checkpoint: Checkpoint) -> Any:
    return _as_config(
        checkpoint.name, Settings(checkpoint.folder / "config.json", checkpoint.config)
    )


def config_of(name: str) -> Any:
    """Of a folder or a Hub name, whose weights are neither needed nor downloaded."""
    return _as_config(name, read_settings(locate(name).folder / "config.json"))


def _as_config(name: str, settings: Settings) -> Any:
    transformers = import_transformers()
    values = without_keys(settings.values, _NOT_PASSED_ON)
    _check_counts(Settings(settings.file, values))
    with blaming(name, "a folder or a Hub name with a model's config.json"):
        if not settings:
            raise ValueError("it has no config.json")
        # Through a file, since transformers reads some configs right only from one.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(values))
            try:
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:
                raise ValueError(str(error).replace(folder, name)) from error
    config.name_or_path = name
    return config


def _check_counts(settings: Settings) -> None:
    """At any depth, since a model's parts have configs of their own."""
    for key, value in settings.values.items():
        if isinstance(value, dict):
            _check_counts(settings.section(key))
        counts = [n for n in (value if isinstance(value, list) else [value]) if type(n) is int]
        for pattern, most in _MAX_COUNTS.items():
            if max(counts, default=0) > most and re.fullmatch(pattern, key[-100:]):
                raise settings.error(key, f"at most {most}")


def generation_config(checkpoint: Checkpoint) -> Any:
    """None if the checkpoint has no such file."""
    if not (file := checkpoint.folder / "generation_config.json").is_file():
        return None
    with blaming(str(file), "a JSON object of generation settings"):
        return import_transformers().GenerationConfig.from_dict(read_settings(file).values)


def architecture(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the causal language model."""
    transformers = import_transformers()
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if is_model and getattr(found, "config_class", None) is type(config):
            return found
    return transformers.AutoModelForCausalLM


@contextlib.contextmanager
def blaming(name: str, expected: str) -> Iterator[None]:
    try:
        yield
    except (ScalemulError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the Hub client, tokenizers and transformers share no base error
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise CheckpointError(f"cannot load {name} ({reason:.400}); expected {expected}") from error
