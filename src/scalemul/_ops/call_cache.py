"""The bounded dicts in which eager calls look themselves up.

They are plain dicts, and each op has its own lookup inline, since every call pays for that.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

from scalemul._selection import registry
from scalemul._selection.plan import MAX_CACHED_PLANS

_Call = TypeVar("_Call")


def call_cache() -> dict[Hashable, Any]:
    """One that is emptied whenever a kernel chosen earlier may no longer be the right one."""
    calls: dict[Hashable, Any] = {}
    registry.clear_on_change(calls.clear)
    return calls


def cache_call(calls: dict[Hashable, _Call], key: Hashable, call: _Call) -> _Call:
    if len(calls) >= MAX_CACHED_PLANS:
        calls.clear()  # atomic, and a call is quick to prepare again
    calls[key] = call
    return call
