"""Kernels from other packages, found through their entry points."""

import inspect
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from scalemul._selection.spec import KernelSpec

GROUP = "scalemul.kernels"
DISABLE_VARIABLE = "SCALEMUL_DISABLE_PLUGINS"


@dataclass
class Found:
    kernels: list[tuple[str, KernelSpec]] = field(default_factory=list)  # each with its plugin
    broken: dict[str, str] = field(default_factory=dict)


_lock = threading.Lock()
_loading = threading.local()
# A module registers its kernels only when first imported, so each entry point is read once.
_outcomes: dict[tuple[str, str], list[KernelSpec] | str] = {}
# By an entry point's module, what it registered while another plugin was importing it.
_registered_early: dict[str, list[KernelSpec]] = {}


def keep_for_the_plugin_being_loaded(spec: KernelSpec) -> bool:
    """A plugin's kernels are held back until it has loaded, so that a broken one leaves none."""
    if getattr(_loading, "specs", None) is None:
        return False
    _list_of_the_caller().append(spec)
    return True


def _list_of_the_caller() -> list[KernelSpec]:
    """A plugin that imports another does not own its kernels, nor lose them for it by failing."""
    for frame, module in _callers():
        if module == _loading.module or frame.f_code is _load.__code__:
            break
        if module in _registered_early:
            return _registered_early[module]
    return _loading.specs


def _callers() -> Iterator[tuple[FrameType, Any]]:
    """Innermost first, each with the name of the module if it is one that is being imported."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield frame, frame.f_globals.get("__name__") if frame.f_code.co_name == "<module>" else None


def load_all() -> Found | None:
    """The kernels of every plugin that is switched on. None if a plugin asks as it loads."""
    from importlib import metadata

    if getattr(_loading, "specs", None) is not None:
        return None
    disabled = {name.strip() for name in os.environ.get(DISABLE_VARIABLE, "").split(",")}
    found = Found()
    with _lock:
        entries = sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name)
        # The program itself is importing a plugin, whose kernels may not be defined yet.
        if {module for _, module in _callers()} & set(map(_module_of, entries)):
            return None
        for entry in entries:
            _registered_early.setdefault(_module_of(entry), [])
        for entry in entries:
            if disabled & {entry.name, "*"}:
                continue
            if is_new := (key := (entry.name, entry.value)) not in _outcomes:
                _outcomes[key] = _load(entry)
            if not isinstance(outcome := _outcomes[key], str):
                found.kernels += [(entry.name, spec) for spec in outcome]
                continue
            found.broken[entry.name] = outcome
            if is_new:
                message = (
                    f"scalemul skips the plugin {entry.name!r} ({entry.value}): {outcome}. "
                    f"{DISABLE_VARIABLE}={entry.name} switches it off"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    return found


def _module_of(entry: Any) -> str:
    """Unlike `entry.module`, it does not raise if the entry is malformed."""
    return re.split(r"[\s:\[]", entry.value)[0]


def _load(entry: Any) -> list[KernelSpec] | str:
    """Its kernels, or its fault. It may register them, be them, or be a function of either kind."""
    module, imported = _module_of(entry), set(sys.modules)
    registered = _registered_early[module] if module in imported else []
    _registered_early[module] = []
    _loading.module, _loading.specs = module, registered
    try:
        offered = entry.load()
        if callable(offered) and _takes_no_arguments(offered):
            offered = offered()
        # A launch whose module was imported earlier registered itself then.
        elif callable(offered) and not registered and offered.__module__ not in imported:
            return "it names a function that takes arguments, and registers no kernel"
        if offered is None or isinstance(offered, ModuleType) or callable(offered):
            offered = ()
        specs = list(offered) if isinstance(offered, Iterable) else [offered]
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    finally:
        _loading.specs = None
    if not all(isinstance(spec, KernelSpec) for spec in specs):
        return f"it gives {offered!r}; expected a KernelSpec or several"
    return registered + specs


def _takes_no_arguments(function: Any) -> bool:
    """As a decorated `launch` does not."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True
