"""Asking for a kernel without touching the call: for a block of code, or for a whole process."""

import os
from contextlib import AbstractContextManager

from scalemul._errors import FormatError, NoKernelFoundError
from scalemul._selection import registry
from scalemul._selection.scoped import Scoped

VARIABLE = "SCALEMUL_KERNEL"

# Empty outside any override, since an override's kernel may be None.
_scoped: Scoped[tuple[str | None, ...]] = Scoped("scalemul_kernel", ())
# Every call looks the variable up, and through os.environ a miss would cost a microsecond.
_raw_environment = vars(os.environ)["_data"]
_RAW_VARIABLE = os.environ.encodekey(VARIABLE)


def kernel_override(kernel: str | None) -> AbstractContextManager[None]:
    """Inside it, calls from this thread or task that name no kernel run `kernel`.

    A call that the kernel cannot take is refused with its reason. None restores the free choice.
    """
    check_kernel_type(kernel)
    names = registry.kernel_names()
    if kernel not in (None, *names):
        raise NoKernelFoundError(f"kernel is {kernel!r}; expected one of {', '.join(names)}")
    return _scoped.set_to((kernel,))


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
