"""The kernels that selection chooses among, and what is remembered about them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, overload

from scalemul._errors import FormatError, ScalemulError
from scalemul._selection import plugins
from scalemul._selection.spec import KernelSpec, Launch
from scalemul._targets import Target

Key = tuple[str, str]  # an op and a name


@dataclass
class _State:
    kernels: dict[Key, KernelSpec] = field(default_factory=dict)
    plugin_of: dict[Key, str] = field(default_factory=dict)
    load_failures: dict[tuple[Key, str], str] = field(default_factory=dict)
    broken_plugins: dict[str, str] = field(default_factory=dict)
    plugins_are_loaded: bool = False


_state = _State()
_lock = threading.Lock()
_dependent_caches: list[Callable[[], None]] = []


def clear_on_change(clear: Callable[[], None]) -> None:
    """Has `clear` called whenever a choice made earlier may no longer be the right one."""
    _dependent_caches.append(clear)


def forget_choices() -> None:
    for clear in _dependent_caches:
        clear()


@overload
def register_kernel(spec: KernelSpec) -> KernelSpec: ...
@overload
def register_kernel(**fields: Any) -> Callable[[Launch], Launch]: ...
def register_kernel(spec: KernelSpec | None = None, **fields: Any) -> Any:
    """Adds a kernel to those that every later call chooses among.

    Given a KernelSpec's fields instead, it decorates the kernel's `launch(a, b, bias, out)`.
    """
    if spec is None and fields:
        return lambda launch: _register_launch(launch, fields)
    if not isinstance(spec, KernelSpec):
        raise FormatError(f"spec is a {type(spec).__name__}; expected a KernelSpec")
    if fields:
        raise FormatError(f"{min(fields)} is given beside a spec; expected one or the other")
    if not plugins.keep_for_the_plugin_being_loaded(spec):
        with _lock:
            _check_name_is_free(spec, _state.kernels, _state.plugin_of)
            _state.kernels[spec._key] = spec
        forget_choices()
    return spec


def unregister_kernel(spec: KernelSpec) -> None:
    with _lock:
        del _state.kernels[spec._key]
    forget_choices()


def _register_launch(launch: Launch, fields: dict[str, Any]) -> Launch:
    if not callable(launch):
        raise FormatError(f"launch is {launch!r}; expected a function")
    fields = {"name": getattr(launch, "__name__", None)} | fields
    register_kernel(KernelSpec(build=lambda problem, config, device: launch, **fields))
    return launch


def _check_name_is_free(
    spec: KernelSpec, kernels: dict[Key, KernelSpec], plugin_of: dict[Key, str], advice: str = ""
) -> None:
    if spec._key in kernels:
        by = f" by the plugin {plugin_of[spec._key]!r}" if spec._key in plugin_of else ""
        raise ScalemulError(f"a kernel named {spec.name!r} is already registered{by}{advice}")


def load_plugins() -> None:
    """All or none: a taken name raises, now and on every later call, until it is settled."""
    if _state.plugins_are_loaded or (found := plugins.load_all()) is None:
        return
    with _lock:
        kernels, plugin_of = dict(_state.kernels), dict(_state.plugin_of)
        for plugin, spec in found.kernels:
            if kernels.get(spec._key) is not spec:
                advice = (
                    f", and the plugin {plugin!r} brings another. Switch it off with "
                    f"{plugins.DISABLE_VARIABLE}={plugin}"
                )
                _check_name_is_free(spec, kernels, plugin_of, advice)
            kernels[spec._key], plugin_of[spec._key] = spec, plugin
        _state.kernels, _state.plugin_of = kernels, plugin_of
        _state.broken_plugins, _state.plugins_are_loaded = found.broken, True
    forget_choices()


def all_kernels() -> list[KernelSpec]:
    """Best first; among equals, the first registered. Plugins load here, not on import."""
    load_plugins()
    with _lock:
        return sorted(_state.kernels.values(), key=lambda spec: -spec.priority)


def kernels_for(op: str) -> list[KernelSpec]:
    return [spec for spec in all_kernels() if spec.op == op]


def kernel_names() -> list[str]:
    """Of every op, each once."""
    return list(dict.fromkeys(spec.name for spec in all_kernels()))


def plugin_of(spec: KernelSpec) -> str | None:
    return _state.plugin_of.get(spec._key)


def broken_plugins() -> dict[str, str]:
    """Each plugin that was skipped, with its fault."""
    load_plugins()
    return _state.broken_plugins


def load_failure(spec: KernelSpec, target: Target) -> str | None:
    return _state.load_failures.get((spec._key, target.name))


def record_load_failure(spec: KernelSpec, target: Target, reason: str) -> bool:
    """Takes the kernel out of selection for this target. Returns whether that is news."""
    with _lock:
        is_news = (spec._key, target.name) not in _state.load_failures
        _state.load_failures[spec._key, target.name] = reason
    forget_choices()
    return is_news
