"""The arguments with which `explain`, `support` and `kernels` describe a card."""

import argparse
import dataclasses
from typing import Any

from scalemul._targets import Target, as_target
from scalemul._targets.target import LIBRARIES

TARGET_HELP = "a name such as sm_120, gfx942 or cpu, or a device such as cuda:1"


def add_versions(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "library versions",
        "A device has the versions that are installed, and a named target has new enough ones. "
        "0 means not installed.",
    )
    for option, library in LIBRARIES.items():
        group.add_argument(f"--{option}", metavar="VERSION", help=f"the version of {library}")


def described_target(name: str | None, arguments: argparse.Namespace, **fields: Any) -> Target:
    """With the versions that were given, and those of `fields` that are not None."""
    fields |= {library: getattr(arguments, library) for library in LIBRARIES}
    given = {field: value for field, value in fields.items() if value is not None}
    return dataclasses.replace(as_target(name), **given)
