"""The `--device` of every command, with its name, its free memory and the host's cores."""

import contextlib
import os
import platform

import torch

from scalemul._errors import FormatError


def checked_device(name: str | None) -> torch.device:
    """With its index. None is the current GPU, or the CPU if there is none."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    name = "cpu" if name == "cpu:0" else choices[0] if name is None else name
    if name not in choices:
        raise FormatError(f"device is {name!r}; expected one of {', '.join(choices)}")
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else None


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU"
