"""Saving a report, and reading it back."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scalemul._errors import ScalemulError
from scalemul._tools.bench.report import VERSION


def check_report_file(path: Path | None, role: str = "report") -> None:
    """Raises now what writing it would raise after the run."""
    if path is None:
        return
    problem = None
    if not path.parent.is_dir():
        problem = "a file in a folder that exists"
    elif path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        problem = "a file that can be written"
    if problem:
        raise ScalemulError(f"the {role} file is {str(path)!r}; expected {problem}")


def write_report(report: Mapping[str, Any], path: Path) -> None:
    """A run that is killed while it writes leaves the report before, whole."""
    text, target = json.dumps(report, indent=1) + "\n", path.resolve()
    try:
        if path.is_file() and os.access(target.parent, os.W_OK):
            draft = target.with_name(f".scalemul-{os.getpid()}.json")
            draft.write_text(text)
            shutil.copymode(target, draft)
            draft.replace(target)
        else:
            path.write_text(text)
    except OSError as error:
        raise ScalemulError(f"cannot write the report: {error}") from error


def read_report(path: Path) -> Any:
    try:
        report = json.loads(path.read_bytes())
        version = report["version"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise ScalemulError(f"{path} is not a report from `bench --json`: {error!r}") from error
    if version != VERSION:
        raise ScalemulError(f"{path} has version {version!r}; expected {VERSION}")
    return report
