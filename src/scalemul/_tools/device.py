"""The `--device` of every command."""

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
