"""What every Triton kernel needs: a GPU, a release of Triton, and sizes that it can take."""

import contextlib
from collections.abc import Iterator

from scalemul._errors import KernelLoadError
from scalemul._targets import Target
from scalemul._targets.target import why_too_old

FIRST_TRITON = 3, 6
TRAITS = {"backends": ("cuda", "hip"), "versions": {"triton": ".".join(map(str, FIRST_TRITON))}}
MOST_PROGRAMS = 2**31 - 1  # a grid's size


def check_triton_version(target: Target) -> None:
    """For a kernel that no spec's TRAITS stand before."""
    if reason := why_too_old(target, "triton", FIRST_TRITON):
        raise KernelLoadError(reason)


@contextlib.contextmanager
def importing_triton() -> Iterator[None]:
    """Without Triton the kernel does not load, and so another runs."""
    try:
        yield
    except ImportError as error:
        raise KernelLoadError(f"Triton cannot be imported ({error})") from error


def padded(count: int) -> int:
    """To a power of two, as each side of a tile must be."""
    return 1 << max(count - 1, 0).bit_length()
