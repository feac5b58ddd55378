"""Asking for a kernel without touching the call: for a block of code, or for a whole process."""

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from scalemul._errors import FormatError, NoKernelFoundError
from scalemul._selection import registry

VARIABLE = "SCALEMUL_KERNEL"

# The innermost override's kernel, and the value that it replaced.
_scoped: ContextVar[tuple[Any, ...]] = ContextVar("scalemul_kernel", default=())
# Every call looks the variable up, and through os.environ a miss would cost a microsecond.
_raw_environment = vars(os.environ)["_data"]
_RAW_VARIABLE = os.environ.encodekey(VARIABLE)


@dataclass(frozen=True)
class _Override:
    """Not made by contextlib, whose decorators end before a coroutine or generator has run."""

    kernel: str | None

    def __enter__(self) -> None:
        _scoped.set((self.kernel, _scoped.get()))

    def __exit__(self, *error: object) -> None:
        _scoped.set(_scoped.get()[1])


def kernel_override(kernel: str | None) -> AbstractContextManager[None]:
    """Inside it, calls from this thread or task that name no kernel run `kernel`.

    A call that the kernel cannot take is refused with its reason. None restores the free choice.
    """
    check_kernel_type(kernel)
    names = registry.kernel_names()
    if kernel not in (None, *names):
        raise NoKernelFoundError(f"kernel is {kernel!r}; expected one of {', '.join(names)}")
    return _Override(kernel)


def check_kernel_type(kernel: object) -> None:
    if kernel is not None and not isinstance(kernel, str):
        raise FormatError(f"kernel is {kernel!r}; expected a kernel's name or None")


def requested_kernel(kernel: str | None) -> str | None:
    """The call's own choice, else `kernel_override`'s, else the environment's."""
    if kernel is not None:
        return kernel
    if scoped := _scoped.get():
        return scoped[0]
    return os.environ[VARIABLE].strip() or None if _RAW_VARIABLE in _raw_environment else None


def override_behind(kernel: str | None) -> str | None:
    """The name of the override that asks for `kernel`, if one does."""
    if kernel is None or kernel != requested_kernel(None):
        return None
    return "kernel_override" if _scoped.get() else VARIABLE
