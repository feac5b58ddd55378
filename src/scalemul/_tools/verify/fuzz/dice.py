"""The two sources of a problem's choices."""

import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple, TypeVar

from scalemul._tools.verify.cases import Gaps, View

_Option = TypeVar("_Option")
_ODD_VIEWS: tuple[View, ...] = ("whole", "odd", "step", "transposed")


class Die:
    def __init__(self, seed: str) -> None:
        self._random = Random(seed)

    def pick(self, options: Sequence[_Option]) -> _Option:
        return options[self.between(0, len(options) - 1)]

    def chance(self, share: float) -> bool:
        return self._random.random() < share

    def between(self, least: int, most: int) -> int:
        """Only `random()` is sure to give the same numbers in every release of Python."""
        return least + int(self._random.random() * (most - least + 1))

    def size(self, least: int, most: int, step: int = 1) -> int:
        """A multiple of `step`. Each octave is as likely, and many lie at the edge of a tile."""
        size = least * (most / least) ** self._random.random()
        if self.chance(0.25):
            side = self.pick((16, 32, 64, 128))
            size = round(size / side) * side + self.between(-1, 1) * step
        return step * min(max(round(size / step), math.ceil(least / step)), most // step)

    def aligned_view(self) -> View:
        """Rows that start on 16 bytes if those of the whole matrix do."""
        gaps = Gaps(16 * self.between(0, 9), 16 * self.between(0, 9))
        return self.pick(("whole", gaps))

    def any_view(self) -> View:
        return self.pick((*_ODD_VIEWS, Gaps(self.between(1, 40), self.between(1, 40))))

    def seed(self) -> int:
        return self.between(0, 2**31)


class Dice(NamedTuple):
    """`family` gives the same to all of a family, and so decides whatever costs a compile."""

    family: Die
    own: Die
    on_gpu: bool  # a CPU refuses wild offsets and ids
    turn: int

    def in_turn(self, options: Sequence[_Option]) -> _Option:
        """For the family. Unlike chance, it gives every seed nearly all of them."""
        return options[self.turn % len(options)]
