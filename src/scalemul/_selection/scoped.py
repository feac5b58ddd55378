"""A value that a `with` block sets for its own thread or task."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


class Scoped(Generic[T]):
    def __init__(self, name: str, default: T) -> None:
        self._value = ContextVar(name, default=default)
        self._replaced: ContextVar[tuple[T, ...]] = ContextVar(f"{name}_replaced", default=())
        self.get = self._value.get  # every call reads it, so no Python frame comes between

    def set_to(self, value: T) -> AbstractContextManager[None]:
        return _Block(self, value)


@dataclass(frozen=True)
class _Block(Generic[T]):
    """Not made by contextlib, whose decorators end before a coroutine or generator has run."""

    scoped: Scoped[T]
    value: T

    def __enter__(self) -> None:
        self.scoped._replaced.set((*self.scoped._replaced.get(), self.scoped.get()))
        self.scoped._value.set(self.value)

    def __exit__(self, *error: object) -> None:
        replaced = self.scoped._replaced.get()
        self.scoped._value.set(replaced[-1])
        self.scoped._replaced.set(replaced[:-1])
