"""Which files hold a checkpoint's tensors, and whether they agree with its index."""

import glob
import os
import re
from pathlib import Path, PurePosixPath

from scalemul._checkpoints.location import Location
from scalemul._checkpoints.settings import Settings, read_settings
from scalemul._checkpoints.tensor_file import Stored, read_header
from scalemul._errors import CheckpointError

_WEIGHTS, _INDEX = ".safetensors", ".safetensors.index.json"
_NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_NEVER_READ = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".gguf")


def read_headers(location: Location, config: Settings) -> dict[str, Stored]:
    """Every stored tensor, by its name."""
    names = _starting_files(location, config)
    if not names[0].endswith(_INDEX):
        tensors = _merged([location.folder / name for name in names])
    else:
        tensors = _indexed(location, read_settings(location.folder / names[0]))
    if not tensors:
        raise CheckpointError(f"{location.folder / names[0]} has no tensors; expected a model's")
    return tensors


def _starting_files(location: Location, config: Settings) -> list[str]:
    """An index, or the weights themselves. The order of preference is transformers'."""
    folder = location.folder
    if location.file is not None:
        if not location.file.endswith((_WEIGHTS, _INDEX)):
            raise CheckpointError(
                f"{location.name} is not named *{_WEIGHTS}; expected such a file, its index or "
                "its folder"
            )
        return [location.file]
    if config.get("transformers_weights", str, ""):
        named = _checked_path(config, "transformers_weights", (_WEIGHTS, _INDEX))
        location.fetch([glob.escape(named)])
        _check_present(folder / named, f"{config.file.name} names it in transformers_weights")
        return [named]
    location.fetch([f"model{_WEIGHTS}"])
    if (folder / f"model{_WEIGHTS}").exists() and not _is_one_shard_of_several(folder):
        return [f"model{_WEIGHTS}"]
    if (folder / f"model{_INDEX}").exists():
        return [f"model{_INDEX}"]
    if not (names := _names_ending(folder, _INDEX)):
        location.fetch([f"*{_WEIGHTS}"], ignore=["*/*"])
        names = _names_ending(folder, _WEIGHTS)
    return _only_set(location, names)


def _is_one_shard_of_several(folder: Path) -> bool:
    """As when a speculative head's file has been added to model.safetensors, with an index."""
    homes = read_settings(folder / f"model{_INDEX}").section("weight_map").values.values()
    return {home == f"model{_WEIGHTS}" for home in homes} == {True, False}


def _only_set(location: Location, names: list[str]) -> list[str]:
    """With no usual name to go by, there must be one file or one run of numbered shards."""
    if not names:
        others = _names_ending(location.folder, _NEVER_READ)
        found = f", only {others[0]}, which is never opened" if others else ""
        raise CheckpointError(
            f"{location.name} has no model{_WEIGHTS}{found}; expected weights in safetensors"
        )
    runs = {match and (match[1], match[3]) for match in map(_NUMBERED.fullmatch, names)}
    if len(runs) == 1 and (match := _NUMBERED.fullmatch(names[0])):
        stem, first, count = match.groups()
        for number in range(1, int(count) + 1):
            shard = location.folder / f"{stem}-{number:0{len(first)}}-of-{count}{_WEIGHTS}"
            _check_present(shard, f"{names[0]} is one of {int(count)}")
    elif len(names) > 1:
        raise CheckpointError(
            f"{location.name} has {names[0]} and {names[1]} but no model{_INDEX}; expected that "
            "index, or the path of one file"
        )
    return names


def _indexed(location: Location, index: Settings) -> dict[str, Stored]:
    if not (homes := index.section("weight_map")):
        raise index.error("weight_map", "an object with each tensor's file")
    first_keys: dict[str, str] = {}
    for key in homes.values:
        first_keys.setdefault(homes.get(key, str, ""), key)
    names = {text: _checked_path(homes, key, (_WEIGHTS,)) for text, key in first_keys.items()}
    location.fetch([glob.escape(name) for name in names.values()])
    paths = {text: location.folder / name for text, name in names.items()}
    for text, path in paths.items():
        _check_present(path, f"{index.file.name} puts {first_keys[text]} in it")
    tensors = _merged(list(dict.fromkeys(paths.values())))
    for key, text in homes.values.items():
        if key not in tensors:
            raise CheckpointError(
                f"{paths[text]}: {key} is missing; expected it there, as {index.file.name} says"
            )
        if tensors[key].file.path != paths[text]:
            raise tensors[key].error("is in this file", f"it in {text}, as {index.file.name} says")
    for key, tensor in tensors.items():
        if key not in homes.values:
            raise tensor.error(f"is not in {index.file.name}", "every tensor of a shard there")
    return tensors


def _merged(paths: list[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in paths:
        for name, tensor in read_header(path).items():
            if name in tensors:
                raise tensor.error(f"is also in {tensors[name].file.path.name}", "it in one shard")
            tensors[name] = tensor
    return tensors


def _checked_path(settings: Settings, key: str, suffixes: tuple[str, ...]) -> str:
    """Only the text is judged, since the files of a Hub snapshot are links that lead out of it."""
    text = settings.get(key, str, "")
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", text):
        raise settings.error(key, "a path that stays inside the checkpoint's folder")
    if not text.endswith(suffixes):
        raise settings.error(key, "weights in safetensors only")
    return str(path)


def _check_present(path: Path, reason: str) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises for a name that is too long
        raise CheckpointError(f"{path} is missing; expected it, since {reason}")


def _names_ending(folder: Path, suffixes: str | tuple[str, ...]) -> list[str]:
    # Archives from macOS hold a hidden "._" twin of each file.
    return sorted(path.name for path in folder.glob("[!.]*") if path.name.endswith(suffixes))
