"""Whether two strided tensors share a byte. Views of one fused tensor interleave and share none."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Footprint = tuple[tuple[int, int], ...]  # each axis's step in bytes, and its last index


class _Axis(NamedTuple):
    """Adds `step` times any index from `low` to `high`."""

    step: int
    low: int
    high: int


def footprint_of(t: Tensor) -> Footprint:
    """Of a tensor that is not empty. An element's bytes are one more axis."""
    axes = [(step * t.itemsize, size - 1) for step, size in zip(t.stride(), t.shape, strict=True)]
    return tuple(axis for axis in (*axes, (1, t.itemsize - 1)) if all(axis))


def share_a_byte(a: Footprint, b: Footprint, distance: int) -> bool:
    """`b` starts `distance` bytes after `a`: is that an offset in `a` less an offset in `b`?"""
    ranges = {step: [0, 0] for step, _ in a + b}
    for step, last in a:
        ranges[step][1] += last
    for step, last in b:
        ranges[step][0] -= last
    return _reaches([_Axis(step, *ranges[step]) for step in sorted(ranges, reverse=True)], distance)


def _reaches(axes: Sequence[_Axis], distance: int) -> bool:
    """Where the axes nest, as those of views do, each leaves only an index or two to try."""
    if not axes:
        return distance == 0
    if distance % math.gcd(*(axis.step for axis in axes)):
        return False
    (step, low, high), *rest = axes
    least, most = sum(a.step * a.low for a in rest), sum(a.step * a.high for a in rest)
    first, last = max(low, -((most - distance) // step)), min(high, (distance - least) // step)
    return any(_reaches(rest, distance - step * index) for index in range(first, last + 1))
