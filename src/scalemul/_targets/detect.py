"""From a name or a device to its Target. Each device is asked for itself: cards can differ."""

import functools
import importlib.util
from typing import Any

import torch

from scalemul._errors import FormatError
from scalemul._targets.table import is_known_name, plain_name
from scalemul._targets.target import NOT_INSTALLED, VALID_NAMES, Target, VersionLike

TargetLike = Target | torch.device | str

_TRITON_WHEELS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
_CUBLAS_WHEELS = ("nvidia-cublas", "nvidia-cublas-cu12")


def as_target(target: TargetLike | None) -> Target:
    """Resolves a name or a device. None means the current GPU, or the CPU if there is none."""
    if isinstance(target, Target):
        return target
    if target is None:
        target = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(target, str) and is_known_name(plain_name(target)):
        return Target(target)
    try:
        device = torch.device(target)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type == "hip":  # torch reads that word, but calls AMD GPUs cuda
        raise FormatError(f"target is {target!r}; expected a torch device or one of {VALID_NAMES}")
    if device.type != "cuda":
        return Target(device.type, "other")
    if (device.index or 0) >= torch.cuda.device_count():
        raise FormatError(
            f"target is {target!r}, which this machine lacks; expected a device that it has or "
            f"one of {VALID_NAMES}"
        )
    return _detect_gpu(torch.cuda.current_device() if device.index is None else device.index)


def checked_device(device: Any) -> torch.device:
    """With its index, as a tensor's device has. None means the GPU, or the CPU if there is none."""
    default = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        where = torch.empty(0, device=default if device is None else device).device
    except (RuntimeError, TypeError, AssertionError, ImportError):  # backends fail in many ways
        where = None
    if where is None or where.type == "meta":
        raise FormatError(f"device is {device!r}; expected a device of this machine")
    return where


@functools.cache
def _detect_gpu(index: int) -> Target:
    card: Any = torch.cuda.get_device_properties(index)  # torch's stubs lack some of its fields
    has_triton = importlib.util.find_spec("triton") is not None
    is_amd = bool(torch.version.hip)
    return Target(
        card.gcnArchName if is_amd else f"sm_{card.major}{card.minor}",
        "hip" if is_amd else "cuda",
        card.multi_processor_count,
        0 if is_amd else card.shared_memory_per_block_optin,
        card=card.name,
        cuda=torch.version.cuda or NOT_INSTALLED,
        cublaslt=_wheel_version(_CUBLAS_WHEELS) or NOT_INSTALLED,
        triton=_wheel_version(_TRITON_WHEELS) if has_triton else NOT_INSTALLED,
    )


def _wheel_version(names: tuple[str, ...]) -> VersionLike | None:
    """From the wheel's metadata, because loading the library would delay the first call."""
    from importlib import metadata

    wheels = (wheel for name in names for wheel in metadata.distributions(name=name))
    return next((wheel.version for wheel in wheels), None)
