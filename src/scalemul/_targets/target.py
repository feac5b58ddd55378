"""A card, with the versions of the libraries that drive it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from scalemul._errors import FormatError
from scalemul._targets.table import (
    GPUS,
    Backend,
    Version,
    architecture_of,
    is_known_name,
    plain_name,
)

LIBRARIES = {"cuda": "CUDA", "cublaslt": "cuBLASLt", "triton": "Triton"}
NOT_INSTALLED: Version = (0,)
MIN_SHARED_MEMORY = 48 << 10  # which every GPU has, and every kernel but cuda_tiled fits in
VALID_NAMES = f"cpu, {', '.join(GPUS)}, or an unlisted card's, such as sm_130 or gfx1201"

VersionLike = str | Sequence[int]


@dataclass(frozen=True, init=False)
class Target:
    """`Target("sm_120", cuda="12.8")`. Whatever is not given comes from the table.

    A version that is not given counts as new enough, and "0" means that the library is missing.
    """

    name: str
    backend: Backend
    processors: int  # SMs or compute units
    shared_memory: int  # the most bytes that one block can have
    card: str | None = field(kw_only=True)  # the product's name, which finds its tuned table
    cuda: Version | None = field(kw_only=True)
    cublaslt: Version | None = field(kw_only=True)
    triton: Version | None = field(kw_only=True)

    def __init__(
        self,
        name: str,
        backend: Backend | None = None,
        processors: int = 0,
        shared_memory: int = 0,
        *,
        card: str | None = None,
        cuda: VersionLike | None = None,
        cublaslt: VersionLike | None = None,
        triton: VersionLike | None = None,
    ) -> None:
        if not isinstance(name, str) or not (backend or is_known_name(plain_name(name))):
            raise FormatError(f"name is {name!r}; expected one of {VALID_NAMES}")
        if backend not in (None, "cuda", "hip", "other"):
            raise FormatError(f"backend is {backend!r}; expected cuda, hip or other")
        row = architecture_of(plain_name(name))
        backend = backend or row.backend
        sizes = {"processors": processors, "shared_memory": shared_memory}
        sizes = {what: size or getattr(row, what) for what, size in sizes.items()}
        for what, size in sizes.items():
            if not isinstance(size, int) or size < (backend != "other"):
                raise FormatError(f"{what} is {size!r}; expected 1 or more on a GPU")
        if backend != "other" and sizes["shared_memory"] < MIN_SHARED_MEMORY:
            raise FormatError(
                f"shared_memory is {shared_memory}; expected bytes, and {MIN_SHARED_MEMORY} or more"
            )
        versions = {"cuda": cuda, "cublaslt": cublaslt, "triton": triton}
        vars(self).update(
            {what: None if v is None else as_version(v, what) for what, v in versions.items()},
            name=plain_name(name),
            backend=backend,
            card=card,
            **sizes,
        )

    @property
    def features(self) -> frozenset[str]:
        """The number types and instructions that the hardware has."""
        return architecture_of(self.name).features

    @property
    def lanes(self) -> int:
        """Threads in a warp or wavefront."""
        return architecture_of(self.name).lanes

    def __str__(self) -> str:
        return self.name


def as_version(version: VersionLike, operand: str) -> Version:
    """The leading numbers, so that "3.6.0+git1a2b" is (3, 6, 0)."""
    text = ".".join(map(str, version)) if isinstance(version, tuple | list) else version
    if not isinstance(text, str) or not (
        match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})*)(?:[.+-]?[a-z].*|\+.+)?", text)
    ):
        raise FormatError(f"{operand} is {version!r}; expected a version such as '12.9'")
    return tuple(map(int, match[1].split(".")))


def why_too_old(target: Target, library: str, needed: Version) -> str | None:
    found = getattr(target, library)
    if found is None or found + (0,) * len(needed) >= needed:
        return None
    if found == NOT_INSTALLED:
        return f"{LIBRARIES[library]} is not installed"
    return f"needs {LIBRARIES[library]} {dotted(needed)} or later, not {dotted(found)}"


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
