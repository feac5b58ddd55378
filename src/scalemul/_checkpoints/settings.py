"""A checkpoint's JSON, read key by key, so that each error can name its file and key."""

import contextlib
import json
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from scalemul._errors import CheckpointError
from scalemul._formats.json_text import parse_json, read_json

T = TypeVar("T")
MAX_BYTES = 128 << 20  # an index takes about 100 bytes a tensor
# Those of config.json that describe the files of weights, and not the model.
STORAGE_KEYS = ("quantization_config", "compression_config", "transformers_weights")
_KINDS = {
    bool: "true or false",
    dict: "an object",
    float: "a number",
    int: "a whole number",
    list: "a list",
    str: "a string",
}


@dataclass(frozen=True)
class Settings:
    """A JSON object. A key that is null counts as absent, and unknown keys are never looked at."""

    file: Path
    values: dict[str, Any]
    path: str = ""  # of this object within the file

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: type[T], default: T) -> T:
        if (value := self.values.get(key)) is None:
            return default
        if kind is int:
            value = _whole(value)
        if type(value) is not kind:
            raise self.error(key, _KINDS[kind])
        return value

    def section(self, key: str) -> "Settings":
        """The object at `key`, which is empty if there is none."""
        return Settings(self.file, self.get(key, dict, {}), f"{self.path}{key}.")

    def sections(self) -> Iterator[tuple[str, "Settings"]]:
        return ((key, self.section(key)) for key in self.values)

    def strings(self, key: str) -> list[str]:
        values = self.get(key, list, [])
        if not all(isinstance(value, str) for value in values):
            raise self.error(key, "a list of strings")
        return values

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        """What the word at `key` stands for, in any case. With no default, it must be there."""
        word = self.get(key, str, default or "").lower()
        for name, meaning in choices.items():
            if name.lower() == word:
                return meaning
        raise self.error(key, "one of " * (len(choices) > 1) + ", ".join(choices))

    def require(self, key: str, *allowed: object) -> None:
        """`key` may be absent, but no other value is implemented."""
        value = self.values.get(key)
        if (
            value is not None
            and (value.lower() if isinstance(value, str) else value) not in allowed
        ):
            raise self.error(key, " or ".join(map(json.dumps, allowed)))

    def check_version(self, known: int) -> None:
        if (version := self.get("version", int, 0)) != known:
            hint = ". Upgrade scalemul to load it" * (version > known)
            raise self.error("version", f"{known}{hint}")

    def refuse(self, key: str, feature: str) -> None:
        """`key` must be absent, false or empty."""
        if self.values.get(key):
            raise self.unimplemented(key, feature, "none")

    def unimplemented(self, key: str, feature: str, expected: str) -> CheckpointError:
        return self.error(key, f"{expected}, since scalemul does not implement {feature}")

    def error(self, key: str, expected: str) -> CheckpointError:
        found = _shown(self.values[key]) if key in self.values else "missing"
        where, expected = _clipped(self.path + key, 300), _clipped(expected, 400)
        return CheckpointError(f"{self.file}: {where} is {found}; expected {expected}")


def read_settings(file: Path) -> Settings:
    """Empty if there is no such file."""
    with contextlib.suppress(OSError):  # reading gives it again
        if not file.exists() and not file.is_symlink():
            return Settings(file, {})
    return _settings_from(lambda: read_json(file, MAX_BYTES), file, "")


def parse_settings(text: bytes | str, file: Path, key: str) -> Settings:
    """`key` says where in `file` the text lies."""
    return _settings_from(lambda: parse_json(text), file, key)


def _settings_from(read: Callable[[], Any], file: Path, key: str) -> Settings:
    source = f"{file}: {key}" if key else file
    try:
        values = read()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise CheckpointError(f"{source} cannot be read ({reason}); expected JSON") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{source} holds {_shown(values)}; expected a JSON object")
    return Settings(file, values, key and f"{key}.")


def without_keys(values: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """At any depth, since a model's parts have configs of their own."""
    return {
        key: without_keys(value, keys) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in keys
    }


def _whole(value: object) -> object:
    """JSON does not tell 128.0 from 128."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _shown(value: object) -> str:
    return _clipped(json.dumps(value), 80)


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
