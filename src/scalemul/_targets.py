"""What selection knows of a device. It comes from a table or a query, never from a timing."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch

from scalemul._errors import FormatError

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    backend: Literal["cuda", "hip", "other"]
    processors: int = 0  # SMs or compute units
    shared_memory: int = 0  # the most bytes that one block can have

    def __post_init__(self) -> None:
        if self.backend != "other" and min(self.processors, self.shared_memory) < 1:
            raise FormatError(
                f"processors is {self.processors} and shared_memory is {self.shared_memory}; "
                "expected 1 or more of each on a GPU"
            )

    def __str__(self) -> str:
        return self.name


# A name stands for the architecture's best-known card; a device reports its own processor count.
TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "other"),
        Target("sm_90", "cuda", 132, 227 * KIB),
        Target("gfx950", "hip", 256, 160 * KIB),
    )
}

TargetLike = Target | torch.device | str


@functools.cache
def _detect_gpu(index: int) -> Target:
    card: Any = torch.cuda.get_device_properties(index)  # torch's stubs lack some of its fields
    processors = card.multi_processor_count
    if torch.version.hip:
        name = card.gcnArchName.partition(":")[0]
        shared_memory = TARGETS[name].shared_memory if name in TARGETS else 64 * KIB
        return Target(name, "hip", processors, shared_memory)
    name = f"sm_{card.major}{card.minor}"
    return Target(name, "cuda", processors, card.shared_memory_per_block_optin)


def as_target(target: TargetLike | None) -> Target:
    """Resolves a name or a device. None means the current GPU, or the CPU if there is none."""
    if isinstance(target, Target):
        return target
    if target is None:
        target = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(target, str) and target in TARGETS:
        return TARGETS[target]
    try:
        device = torch.device(target)
    except (RuntimeError, TypeError):
        raise FormatError(
            f"target is {target!r}; expected a torch device or one of {', '.join(TARGETS)}"
        ) from None
    if device.type != "cuda":
        return Target(device.type, "other")
    if (device.index or 0) >= torch.cuda.device_count():
        raise FormatError(
            f"target is {target!r}, which this machine lacks; expected a device that it has or "
            f"one of {', '.join(TARGETS)}"
        )
    return _detect_gpu(torch.cuda.current_device() if device.index is None else device.index)
