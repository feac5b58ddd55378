"""From what the user named to a local folder, which for a Hub name fills as files are asked for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scalemul._checkpoints import companions
from scalemul._errors import CheckpointError

_DESCRIPTIONS = ("config.json", "hf_quant_config.json", "*.safetensors.index.json", *companions.ALL)
# A `*` also matches a slash, and other folders hold other copies of the model.
_NESTED = ("*/*.json", "*/*.model", "*/*.spm", "*/*.tiktoken")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    file: str | None = None  # the weights or index, if the user named that and not its folder
    hub_options: dict[str, Any] | None = None

    def fetch(self, patterns: Sequence[str], ignore: Sequence[str] = ()) -> None:
        if self.hub_options is not None:
            # The folder is named after its commit, so a push meanwhile cannot mix two versions.
            options = self.hub_options | {"revision": self.folder.name}
            _download(self.name, patterns, ignore, options)


def locate(name: str | os.PathLike[str], **hub_options: Any) -> Location:
    if not isinstance(name, str | os.PathLike):
        raise CheckpointError(f"name is a {type(name).__name__}; expected a path or a Hub name")
    text = os.fsdecode(name)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path's raises for an unknown user
    if text and os.path.isdir(path):  # noqa: PTH112 - Path's raises for a name that is too long
        return Location(text, path)
    if os.path.isfile(path):  # noqa: PTH113
        return Location(text, path.parent, path.name)
    is_path = not isinstance(name, str) or text.startswith((".", "/", "~")) or text.count("/") > 1
    if not text or is_path or text.endswith(_FILE_SUFFIXES):
        raise CheckpointError(
            f"{text!r} is not a folder or a file; expected a model's folder or Hub name"
        )
    try:
        folder = _download(text, _DESCRIPTIONS, _NESTED, hub_options)
    except CheckpointError as error:
        # Offline, a cache that another library filled lacks the files that it had no use for.
        if (cached := getattr(error.__cause__, "snapshot_path", None)) is None:
            raise
        folder = Path(cached)
    return Location(text, folder, hub_options=hub_options)


def _download(
    name: str, patterns: Sequence[str], ignore: Sequence[str], options: dict[str, Any]
) -> Path:
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=list(patterns), ignore_patterns=list(ignore), **options
        )
    except Exception as error:  # the client's errors and its transports' share no base
        lines = [line for line in str(error).splitlines() if line.strip()]
        reason = " ".join(lines[:2]).rstrip(".") or type(error).__name__
        raise CheckpointError(
            f"cannot load {name} ({reason}); expected a folder, or a model on the Hugging Face Hub"
        ) from error
    return Path(str(folder))
