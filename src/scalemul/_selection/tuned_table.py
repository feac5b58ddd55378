"""A card's measured choices, as `scalemul tune` stores them. Every later release must read these.

A table holds only data. Its configurations are matched against those that a kernel offers for the
problem, so no file can make a kernel run one that is unsound.
"""

import dataclasses
import functools
import itertools
import json
import os
import re
import reprlib
import uuid
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from scalemul._errors import ScalemulError
from scalemul._formats.blocks import ceil_div
from scalemul._formats.json_text import read_json
from scalemul._formats.tensor_format import DENSE_FORMATS, spelled_out
from scalemul._selection import registry
from scalemul._selection.layout_names import layout_name
from scalemul._selection.problem import Problem
from scalemul._selection.spec import KernelSpec
from scalemul._targets import Target

VERSION = 1
FOLDER_VARIABLE = "SCALEMUL_TUNED_DIR"
MAX_BYTES = 64 << 20
MAX_US = 1e12


class Timing(NamedTuple):
    kernel: str
    config: Any  # as `stored_form` gives it
    us: float


class Key(NamedTuple):
    op: str
    a: str
    b: str
    out: str
    layout: str
    m: int  # the largest of the token counts that every built-in tile cuts alike
    n: int
    k: int


# A kernel has one timing. The preferred comes first, and one that is barely faster may follow it.
Table = dict[Key, list[Timing]]


def key_of(problem: Problem) -> Key:
    step = 8 if problem.m <= 16 else 16
    return Key(
        problem.op,
        spelled_out(problem.signature["a"]),
        spelled_out(problem.signature["b"]),
        DENSE_FORMATS[problem.out_dtype].name,
        layout_name(problem),
        ceil_div(problem.m, step) * step,
        problem.n,
        problem.k,
    )


def stored_form(config: Any) -> Any:
    """A configuration as JSON values: a dataclass by its fields, and an odd object by its repr."""

    def plain(value: Any) -> Any:
        is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
        return dataclasses.asdict(value) if is_instance else repr(value)

    try:
        return json.loads(json.dumps(config, default=plain))
    except TypeError:  # a dict with keys that JSON lacks
        return repr(config)


def offered_config(spec: KernelSpec, problem: Problem, stored: Any) -> list[Any]:
    """The kernel's configuration that was stored, in a list that is empty if it offers none."""
    extended = []
    for config in itertools.chain([spec.configure(problem)], spec.candidates(problem)):
        form = stored_form(config)
        if form == stored:
            return [config]
        if _extends(form, stored) and _has_defaults_beyond(config, stored):
            extended.append(config)
    return extended[:1]


def _has_defaults_beyond(config: Any, stored: Any) -> bool:
    """A field that was added later meant its default, if it has one."""
    return not dataclasses.is_dataclass(config) or all(
        _has_defaults_beyond(getattr(config, field.name), stored[field.name])
        if field.name in stored
        else field.default in (dataclasses.MISSING, getattr(config, field.name))
        for field in dataclasses.fields(config)
    )


def _extends(form: Any, stored: Any) -> bool:
    """A later release may add fields to a configuration, at any depth."""
    if isinstance(form, dict) and isinstance(stored, dict):
        return all(name in form and _extends(form[name], stored[name]) for name in stored)
    return form == stored


def timings_for(problem: Problem) -> list[Timing]:
    """The best of each kernel that was tried on this problem, the preferred first."""
    return _table_in_use(problem.target).get(key_of(problem), [])


def path_for(target: Target) -> Path:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    folder = os.environ.get(FOLDER_VARIABLE) or f"{data}/scalemul/tuned"
    name = re.sub(r"[^A-Za-z0-9_]+", "-", target.card or target.name)
    # Cards of one name can differ in size, as an MI300X's partitions do.
    size = f"-{target.processors}" * (target.processors > 0)
    return Path(os.path.expanduser(folder), f"{name}{size}.json")  # noqa: PTH111 - never raises


def read(target: Target) -> Table:
    """The card's table, which is empty if it has none. One that cannot be used raises."""
    path = path_for(target)
    try:
        return _parse(read_json(path, MAX_BYTES), target)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise ScalemulError(f"the tuned table {path} cannot be used: {error}") from None


def write(target: Target, table: Table) -> Path:
    """Renames a finished file into place, so that no reader sees a part of it."""
    entries = [
        key._asdict() | {"timings": [timing._asdict() for timing in timings]}
        for key, timings in sorted(table.items())
    ]
    text = json.dumps({"version": VERSION, "card": _card_of(target), "entries": entries}, indent=1)
    path = path_for(target)
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with unfinished.open("w", encoding="utf-8") as file:
                print(text, file=file, flush=True)
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise ScalemulError(f"cannot write the tuned table {path}: {error}") from None
    forget_tables()
    return path


def forget_tables() -> None:
    _table_in_use.cache_clear()
    registry.forget_choices()


@functools.lru_cache(maxsize=64)
def _table_in_use(target: Target) -> Table:
    try:
        return read(target)
    except ScalemulError as error:
        warnings.warn(f"scalemul ignores a table, since {error}", RuntimeWarning, stacklevel=2)
        return {}


def _card_of(target: Target) -> dict[str, Any]:
    return {"name": target.card, "target": target.name, "processors": target.processors}


def _parse(stored: Any, target: Target) -> Table:
    version = stored.get("version") if isinstance(stored, dict) else None
    if type(version) is not int or version != VERSION:
        hint = ". Upgrade scalemul to use it" * (isinstance(version, int) and version > VERSION)
        raise ValueError(f"its version is {reprlib.repr(version)}; expected {VERSION}{hint}")
    if stored.get("card") != _card_of(target):
        card = repr(stored.get("card"))
        raise ValueError(f"it was measured on {card:.200}; expected {_card_of(target)}")
    if not isinstance(stored.get("entries"), list):
        raise ValueError("it has no list of entries")
    return dict(_parse_entry(entry, number) for number, entry in enumerate(stored["entries"], 1))


def _parse_entry(entry: Any, number: int) -> tuple[Key, list[Timing]]:
    try:
        key = Key(**{name: entry[name] for name in Key._fields})
        timings = [Timing(**timing) for timing in entry["timings"]]
        is_sound = (
            all(map(isinstance, key, Key.__annotations__.values()))
            and all(isinstance(each.kernel, str) and 0 <= each.us < MAX_US for each in timings)
            and len({each.kernel for each in timings}) == len(timings)
        )
    except (KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise ValueError(f"entry {number} is damaged")
    return key, timings
