"""Errors as the commands report them."""

import textwrap
from collections.abc import Sequence

from scalemul._errors import ScalemulError


def describe(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400)


def raise_first(faults: Sequence[str]) -> None:
    if faults:
        raise ScalemulError(faults[0] + f" (and {len(faults) - 1} more)" * (len(faults) > 1))
