"""When a measurement overrules the heuristics."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

NOISE = 0.03  # two timings of one kernel can differ by this much


class _Timed(Protocol):
    @property
    def us(self) -> float: ...


_Entry = TypeVar("_Entry", bound=_Timed)


def ranked(entries: Sequence[_Entry]) -> list[_Entry]:
    """Reorders `entries`, which are as the heuristics rank them. Only a clear lead moves one up."""
    rest, order = list(entries), []
    while rest:
        fastest = min(range(len(rest)), key=lambda index: rest[index].us)
        leads_clearly = rest[fastest].us * (1 + NOISE) < rest[0].us
        order.append(rest.pop(fastest if leads_clearly else 0))
    return order
