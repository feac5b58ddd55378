"""The architectures. Adding a GPU is adding a row."""

import re
from dataclasses import dataclass
from typing import Literal

KIB = 1024

Backend = Literal["cuda", "hip", "other"]
Version = tuple[int, ...]


@dataclass(frozen=True)
class Architecture:
    backend: Backend
    features: frozenset[str]
    processors: int = 0  # of its best-known card; a device reports its own
    shared_memory: int = 0  # the most bytes that one block can have
    lanes: int = 1
    first_cuda: Version = ()  # the first NVRTC that compiles for it


def _nvidia(features: str, processors: int, shared_kib: int, cuda: Version = ()) -> Architecture:
    every = frozenset(f"fp32 fp16 {features}".split())
    return Architecture("cuda", every, processors, shared_kib * KIB, 32, cuda)


def _amd(features: str, processors: int, shared_kib: int, lanes: int = 64) -> Architecture:
    every = frozenset(f"fp32 fp16 {features}".split())
    return Architecture("hip", every, processors, shared_kib * KIB, lanes)


# A feature is a number type that the hardware has, a matrix instruction, or one of: "tma" (tensor
# copies), "early_start" (programmatic dependent launch) and "tcgen05_int8".
_AMPERE = "bf16 int8 mma"
_ADA = f"{_AMPERE} e4m3 e5m2"
_HOPPER = f"{_ADA} tma early_start"
_BLACKWELL = f"{_HOPPER} mx nvfp4"

GPUS = {
    "sm_80": _nvidia(_AMPERE, 108, 163, (11, 4)),  # A100
    "sm_86": _nvidia(_AMPERE, 82, 99, (11, 4)),  # RTX 3090
    "sm_89": _nvidia(_ADA, 142, 99, (11, 8)),  # L40S
    "sm_90": _nvidia(f"{_HOPPER} wgmma", 132, 227, (12, 0)),  # H100
    "sm_100": _nvidia(f"{_BLACKWELL} tcgen05 tcgen05_int8", 148, 227, (12, 8)),  # B200
    "sm_103": _nvidia(f"{_BLACKWELL} tcgen05", 148, 227, (12, 9)),  # B300
    "sm_120": _nvidia(_BLACKWELL, 170, 99, (12, 8)),  # RTX 5090
    "sm_121": _nvidia(_BLACKWELL, 48, 99, (12, 9)),  # GB10
    "gfx942": _amd("bf16 int8 mfma e4m3fnuz e5m2fnuz", 304, 64),  # MI300X
    "gfx950": _amd("bf16 int8 mfma e4m3 e5m2 mx", 256, 160),  # MI350X
}
FEATURES = frozenset({"wmma"}).union(*(gpu.features for gpu in GPUS.values()))
NO_GPU = Architecture("other", frozenset({"fp32", "fp16", "bf16"}))

# Cards that exist without a row, or may yet: any other name is taken for a slip.
_UNLISTED_NAME = re.compile(r"sm_(7[025]|8[78]|1\d\d)|gfx(90[8a]|9[4-6]\d|1[0-3]\d[0-9a-f])")


def is_known_name(name: str) -> bool:
    return name == "cpu" or name in GPUS or bool(_UNLISTED_NAME.fullmatch(name))


def plain_name(name: str) -> str:
    """ "sm_90a" and "gfx942:sramecc+:xnack-" without their suffixes."""
    return re.sub(r"^(sm_\d+)[af]$|^(gfx\w+):.*", r"\1\2", name)


def architecture_of(name: str) -> Architecture:
    """A card with no row gets what its whole family has, and sizes that are modest for it."""
    if name in GPUS:
        return GPUS[name]
    if match := re.fullmatch(r"sm_(\d+)", name):
        number = int(match[1])
        if number < 80:
            return _nvidia("", 40, 64)
        features = _AMPERE if number < 89 else _ADA
        return _nvidia(features + " tcgen05" * (100 <= number <= 110), 64, 99)
    if re.fullmatch("gfx9..", name):
        return _amd("bf16 mfma", 104, 64)
    if re.fullmatch("gfx1[1-9]..", name):
        return _amd("bf16 int8 wmma" + " e4m3 e5m2" * (name >= "gfx12"), 48, 64, lanes=32)
    return _amd("", 40, 64, lanes=32) if name.startswith("gfx") else NO_GPU
