"""One format for each operand role: what a kernel claims and what a call asks for."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

from scalemul._formats.tensor_format import FormatLike, TensorFormat, as_format


@dataclass(frozen=True)
class FormatSignature:
    """Pairs of role and format. Build one with `format_signature`; read it as `signature["a"]`."""

    roles: tuple[tuple[str, TensorFormat], ...]

    def __post_init__(self) -> None:
        roles = sorted((role, as_format(format, role)) for role, format in dict(self.roles).items())
        object.__setattr__(self, "roles", tuple(roles))

    def __getitem__(self, role: str) -> TensorFormat:
        return dict(self.roles)[role]

    def __str__(self) -> str:
        return ", ".join(f"{role}={format}" for role, format in self.roles)


def format_signature(**roles: FormatLike) -> FormatSignature:
    """The signature with these formats, as in `format_signature(a="bf16", b="fp8_block")`."""
    return FormatSignature(tuple((role, as_format(format, role)) for role, format in roles.items()))


def every_signature(**roles: Iterable[FormatLike]) -> frozenset[FormatSignature]:
    return frozenset(
        format_signature(**dict(zip(roles, formats, strict=True)))
        for formats in product(*roles.values())
    )
