"""The errors that scalemul raises."""

from collections.abc import Mapping


class ScalemulError(Exception):
    """The base of every error that scalemul raises."""


class FormatError(ScalemulError, ValueError):
    """An operand's format, shape, dtype or device is not what the call needs."""


class NoKernelFoundError(ScalemulError):
    """No kernel takes these operands on this target. `rejected` holds each kernel's reason."""

    def __init__(self, *args: object, rejected: Mapping[str, str] | None = None) -> None:
        super().__init__(*args)
        self.rejected = dict(rejected or {})


class CheckpointError(ScalemulError):
    """A checkpoint or state dict cannot be loaded as it stands."""


class KernelLoadError(ScalemulError):
    """A kernel could not be compiled or loaded, so selection moves on to the next one."""
