"""What each dialect says about its checkpoints, and the readings that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from scalemul._checkpoints.layer import Layer, Scheme, checked_layer
from scalemul._checkpoints.parts import Naming, Parts
from scalemul._checkpoints.patterns import Patterns
from scalemul._checkpoints.settings import Settings
from scalemul._errors import CheckpointError
from scalemul._formats.tensor_format import BLOCK_SIDES, NAMED_FORMATS

MXFP4, MXFP8, NVFP4 = (NAMED_FORMATS[name] for name in ("mxfp4", "mxfp8", "nvfp4"))
_SIDES = ", ".join(map(str, BLOCK_SIDES))


class Dialect(ABC):
    """Making one reads its config, and refuses whatever in that is not implemented."""

    name: ClassVar[str]
    namings: ClassVar[tuple[Naming, ...]]
    skip_keys: ClassVar[tuple[str, ...]] = ()  # list the modules that are left dense
    has_cache_scheme = False

    def __init__(self, settings: Settings, config: Settings) -> None:
        """`settings` describe the quantization, and lie in or beside the model's `config`."""
        self.settings = settings
        self._skip_lists = [Patterns(settings, key) for key in self.skip_keys]

    @abstractmethod
    def scheme(self, parts: Parts) -> Scheme: ...

    def layer(self, parts: Parts, is_transposed: bool) -> Layer:
        return checked_layer(parts, self.scheme(parts), is_transposed)

    def check_not_skipped(self, parts: Parts) -> None:
        """Loaders differ in how loosely they match, so only a match of the whole name counts."""
        for skipped in self._skip_lists:
            if text := skipped.match(parts.module):
                raise parts.scale.error(
                    "is a scale that nothing uses",
                    f"a dense weight, since {self.settings.file.name} has {text!r} in "
                    f"{self.settings.path}{skipped.key}",
                )


def fitting_scheme(
    parts: Parts, schemes: Sequence[Scheme], settings: Settings, likely: Sequence[Scheme] = ()
) -> Scheme:
    """Where a config leaves several open, the one that the tensors fit. `likely` go first."""
    if not schemes:
        expected = f"a scheme for {parts.module} in {settings.file.name}"
        raise parts.scale.error("is a scale that nothing uses", expected)
    for tried in (likely, schemes) if len(schemes) > 1 else ():
        fitting = [scheme for scheme in dict.fromkeys(tried) if _fits(parts, scheme)]
        if len(fitting) > 1:
            both = " and ".join(f"{each.format} with {each.act} inputs" for each in fitting[:2])
            raise parts.data.error(f"fits {both}", f"{settings.file.name} to say which it is")
        if fitting:
            return fitting[0]
    return (likely or schemes)[0]  # whose own check says what does not fit


def _fits(parts: Parts, scheme: Scheme) -> bool:
    try:
        checked_layer(parts, scheme)
    except CheckpointError:
        return False
    return True


def block_at(settings: Settings, key: str) -> tuple[int, int]:
    value = settings.values.get(key)
    if isinstance(value, str) and (sides := re.fullmatch(r"(\d{1,3})x(\d{1,3})", value)):
        value = [int(side) for side in sides.groups()]
    match value:
        case [rows, columns] if _is_side(rows) and _is_side(columns):
            return int(rows), int(columns)
    raise settings.error(key, f"[rows, columns], each one of {_SIDES}")


def group_at(settings: Settings, key: str) -> int:
    if not _is_side(size := settings.get(key, int, 0)):
        raise settings.error(key, f"one of {_SIDES}")
    return size


def _is_side(value: object) -> bool:
    return not isinstance(value, bool) and value in BLOCK_SIDES
