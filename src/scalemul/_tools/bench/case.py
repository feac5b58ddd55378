"""What becomes of a contender on one case: its fault, or the best of its ways."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from scalemul._errors import NoKernelFoundError
from scalemul._tools.bench.accuracy import WrongResultError
from scalemul._tools.bench.report import Result
from scalemul._tools.errors import describe


def failure(error: Exception) -> Result:
    if isinstance(error, NoKernelFoundError):  # its last line is the kernel's own reason
        return Result(status="skipped", reason=str(error).splitlines()[-1].strip())
    if isinstance(error, WrongResultError):
        return Result(status="wrong", reason=f"wrong result: {error}")
    return Result(status="failed", reason=describe(error))


def best_of(tried: dict[str, Result]) -> Result:
    best = min(tried.values(), key=lambda result: result.get("us", float("inf")))
    if len(tried) > 1:
        best["set_aside"] = {
            kernel: result["us"] if result["status"] == "ok" else result["reason"]
            for kernel, result in tried.items()
            if result is not best
        }
    return best


class DeviceFaultError(RuntimeError):
    """No later call in this process can work."""


def traced(error: Exception) -> Result:
    """A failure, with the line that raised it, since a peer's assertion may have no message."""
    result = failure(error)
    if result["status"] == "failed" and (frames := traceback.extract_tb(error.__traceback__)):
        file = "/".join(Path(frames[-1].filename).parts[-2:])
        result["reason"] += f" [{file}:{frames[-1].lineno}: {frames[-1].line}]"
    return result


@contextlib.contextmanager
def noted(name: str, faults: dict[str, Result], device: torch.device) -> Iterator[None]:
    """A contender may raise anything. That goes in `faults`, and the others run on if they can."""
    try:
        yield
        _wait(device)
    except Exception as error:
        faults[name] = traced(error)
        try:
            _wait(device)
        except Exception as fault:
            raise DeviceFaultError(f"{name} left the device unusable: {describe(fault)}") from error


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
