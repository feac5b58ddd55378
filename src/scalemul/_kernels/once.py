"""A cache for compiled kernels that many threads can fill at a time."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

_Result = TypeVar("_Result")


def once(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like functools.cache, but a thread waits for another that has the same arguments."""
    cached = functools.cache(function)
    locks: dict[Hashable, threading.Lock] = {}

    @functools.wraps(function)
    def locked(*arguments: Hashable) -> _Result:
        with locks.setdefault(arguments, threading.Lock()):
            return cached(*arguments)

    return locked
