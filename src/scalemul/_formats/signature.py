"""One format for each operand role: what a kernel claims and what a call asks for."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import product
from typing import Any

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


class SignatureGrids(Set[FormatSignature]):
    """Every pair of an `a` and a `b` from any one of some grids, which must not overlap.

    A kernel that takes any two formats claims tens of thousands, too many to list on import.
    """

    def __init__(self, *grids: tuple[Iterable[TensorFormat], Iterable[TensorFormat]]) -> None:
        self.grids = tuple((dict.fromkeys(a), dict.fromkeys(b)) for a, b in grids)

    def __contains__(self, signature: object) -> bool:
        return isinstance(signature, FormatSignature) and any(
            signature["a"] in a and signature["b"] in b for a, b in self.grids
        )

    def __iter__(self) -> Iterator[FormatSignature]:
        for grid in self.grids:
            yield from (FormatSignature((("a", a), ("b", b))) for a, b in product(*grid))

    def __len__(self) -> int:
        return sum(len(a) * len(b) for a, b in self.grids)

    @classmethod
    def _from_iterable(cls, signatures: Iterable[Any]) -> frozenset[Any]:
        return frozenset(signatures)


def format_signature(**roles: FormatLike) -> FormatSignature:
    """The signature with these formats, as in `format_signature(a="bf16", b="fp8_block")`."""
    return FormatSignature(tuple((role, as_format(format, role)) for role, format in roles.items()))


def format_signatures(**roles: FormatLike | Iterable[FormatLike]) -> frozenset[FormatSignature]:
    """Every signature with one of each role's formats: `a=["bf16", "fp16"], b="fp8_block"`."""
    choices = [
        formats if isinstance(formats, Iterable) and not isinstance(formats, str) else [formats]
        for formats in roles.values()
    ]
    return frozenset(
        format_signature(**dict(zip(roles, formats, strict=True))) for formats in product(*choices)
    )
