"""A few signatures that stand for the tens of thousands which a kernel may claim.

Everything here works on grids, and so never lists a large claim.
"""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sized
from typing import NamedTuple

from scalemul._formats.signature import FormatSignature, SignatureGrids, format_signature
from scalemul._formats.tensor_format import (
    ELEMENTS,
    GRANULARITIES,
    NAMED_FORMATS,
    Block,
    TensorFormat,
    block_of,
    is_microscaled,
)
from scalemul._selection.problem import OP_ROLES

FEW_SIGNATURES = 64  # up to this many, each one stands for itself
FEW_FORMATS = 32  # up to this many on one side of a grid, each one is used

FormatTest = Callable[[TensorFormat], bool]
SignatureTest = Callable[[FormatSignature], bool]


def format_rank(format: TensorFormat) -> tuple[object, ...]:
    """Those with byte scales come last."""
    element = list(ELEMENTS).index(format.element)
    if format.scale is None:
        return False, element, ()
    return is_microscaled(format), element, (format.scale.element == "e4m3", *block_of(format))


def signature_rank(signature: FormatSignature) -> list[tuple[object, ...]]:
    return [format_rank(format) for _, format in signature.roles]


def has_pairs(op: str) -> bool:
    """Whether its signatures are an `a` and a `b`, which may be too many to list."""
    return OP_ROLES[op] == ("a", "b")


def has_any(signature: FormatSignature, test: FormatTest) -> bool:
    return any(test(format) for _, format in signature.roles)


def as_grids(signatures: Collection[FormatSignature]) -> SignatureGrids:
    """In a plain set, the formats of `a` that go with the same ones of `b` form a grid."""
    if isinstance(signatures, SignatureGrids):
        return signatures
    partners, sharing = defaultdict(list), defaultdict(list)
    for signature in signatures:
        partners[signature["a"]].append(signature["b"])
    for a in sorted(partners, key=format_rank):
        sharing[tuple(sorted(partners[a], key=format_rank))].append(a)
    return SignatureGrids(*((a, b) for b, a in sharing.items()))


def narrowed(claim: SignatureGrids, a_test: FormatTest, b_test: FormatTest) -> SignatureGrids:
    """Those whose formats both pass."""
    grids = (([*filter(a_test, a)], [*filter(b_test, b)]) for a, b in claim.grids)
    return SignatureGrids(*filter(all, grids))


def with_any(claim: SignatureGrids, test: FormatTest) -> SignatureGrids:
    """Those with a format that passes, in either role."""
    by_a = narrowed(claim, test, lambda b: True)
    return SignatureGrids(*by_a.grids, *narrowed(claim, lambda a: not test(a), test).grids)


def covering(
    claim: SignatureGrids,
    first: Iterable[FormatSignature] = (),
    is_usable: SignatureTest = lambda signature: True,
) -> list[FormatSignature]:
    """Those of `first` that are claimed, then all others if they are few, or a fixed sample.

    A grid may hold signatures that its kernel always declines, so a sample has only usable ones.
    """
    chosen = dict.fromkeys(signature for signature in first if signature in claim)
    if len(claim) <= FEW_SIGNATURES:
        return list(chosen | dict.fromkeys(claim))
    for a, b in claim.grids:
        sample = _Sample(a, b, is_usable)
        for signature in chosen:
            if signature["a"] in a and signature["b"] in b and is_usable(signature):
                sample.note(signature["a"], signature["b"])
        chosen |= dict.fromkeys(sample.completed())
    return list(chosen)


class _Choice(NamedTuple):
    """A format, in a form that is quick to count."""

    element: str
    block: Block | TensorFormat | None
    is_a_goal: bool


class _Sample:
    """Of one grid. Each signature that it adds meets as many open goals as it can.

    The goals are every pair of elements, every pair of named granularities, and on each side every
    block, every named format, and every format if there are few. The microscaled formats count as
    one element, each with a block of its own.
    """

    def __init__(
        self, a: Collection[TensorFormat], b: Collection[TensorFormat], is_usable: SignatureTest
    ) -> None:
        self._is_usable = is_usable
        # In their own order, equal blocks would always meet each other.
        shuffler = random.Random(0)
        self._sides = [
            {_choice(each, side): each for each in shuffler.sample(list(side), len(side))}
            for side in (a, b)
        ]
        self._uses: Counter[Hashable] = Counter()
        self._added: list[FormatSignature] = []

    def note(self, a: TensorFormat, b: TensorFormat) -> None:
        self._count(_choice(a, self._sides[0]), _choice(b, self._sides[1]))

    def completed(self) -> list[FormatSignature]:
        a_elements, b_elements = (_grouped(side, "element") for side in self._sides)
        for a, b in itertools.product(a_elements, b_elements):
            if not self._uses["elements", a, b]:
                self._add(a_elements[a], b_elements[b])
        a_blocks, b_blocks = (_grouped(side, "block") for side in self._sides)
        for a, b in itertools.product([None, *GRANULARITIES.values()], repeat=2):
            if a in a_blocks and b in b_blocks and not self._uses["blocks", a, b]:
                self._add(a_blocks[a], b_blocks[b])
        every_a, every_b = self._sides
        for choice in every_a:
            if self._need(0, choice):
                self._add([choice], every_b)
        for choice in every_b:
            if self._need(1, choice):
                self._add(every_a, [choice])
        return self._added

    def _add(self, some_a: Iterable[_Choice], some_b: Iterable[_Choice]) -> None:
        for a, b in itertools.product(self._ranked(0, some_a), self._ranked(1, some_b)):
            signature = format_signature(a=self._sides[0][a], b=self._sides[1][b])
            if self._is_usable(signature):
                self._count(a, b)
                self._added.append(signature)
                return

    def _count(self, a: _Choice, b: _Choice) -> None:
        self._uses.update([("elements", a.element, b.element), ("blocks", a.block, b.block)])
        self._uses.update([(0, a), (1, b), (0, a.block), (1, b.block)])

    def _ranked(self, role: int, choices: Iterable[_Choice]) -> list[_Choice]:
        """The neediest first, and only one of each block, which bounds a search in vain."""
        order = sorted(choices, key=lambda each: (-self._need(role, each), self._uses[role, each]))
        return [group[0] for group in _grouped(order, "block").values()]

    def _need(self, role: int, choice: _Choice) -> int:
        is_unused = choice.is_a_goal and (role, choice) not in self._uses
        return is_unused + ((role, choice.block) not in self._uses)


def _choice(format: TensorFormat, side: Sized) -> _Choice:
    if is_microscaled(format):
        return _Choice("microscaled", format, True)
    is_a_goal = len(side) <= FEW_FORMATS or format.name in NAMED_FORMATS
    return _Choice(format.element, format.scale.block if format.scale else None, is_a_goal)


def _grouped(choices: Iterable[_Choice], field: str) -> dict[Hashable, list[_Choice]]:
    groups = defaultdict(list)
    for choice in choices:
        groups[getattr(choice, field)].append(choice)
    return groups
