"""Chooses a grouped TMA kernel's tile. The host knows only how many rows a group has on average.

The rules come from H100 timings of three layers. Gathering x costs more than loading it by TMA, so
most tiles are tall: they bring it fewer times.
"""

from scalemul._kernels.cuda.ragged_product import rows_per_group
from scalemul._kernels.cuda.ragged_tiles import RaggedTile, RaggedTile8
from scalemul._selection.expert_problems import GroupedProblem

SHORT = RaggedTile(32, 128, (16, 32), resident=2)
MIDDLING = RaggedTile(96, 192, (16, 32, 48, 64, 80, 96))
LONG = RaggedTile(160, 192, (32, 64, 96, 128, 160))
PAIRED = RaggedTile(256, 128, (64, 128, 192, 224, 256), sharers=2)

SHORT8, LONG8 = RaggedTile8(64, 128), RaggedTile8(256, 128)
GATED8 = RaggedTile8(128, 256, halves=2)
PAIRED8 = RaggedTile8(128, 256, halves=2, sharers=2)


def _can_pair(problem: GroupedProblem) -> bool:
    return not problem.source_rows and problem.target.processors > 1


def _gains_by_pairs(problem: GroupedProblem, rows: int) -> bool:
    """They spare L2, but take their tiles in a fixed order, so those must be many and alike."""
    is_large = rows_per_group(problem) >= 768 and problem.k >= 2048
    return _can_pair(problem) and is_large and problem.n % (2 * rows) == 0


def tiles_for(problem: GroupedProblem) -> tuple[RaggedTile, ...]:
    return SHORT, MIDDLING, LONG, *(PAIRED,) * _can_pair(problem)


def tiles8_for(problem: GroupedProblem) -> tuple[RaggedTile8, ...]:
    return (GATED8,) if problem.activation else (SHORT8, LONG8, *(PAIRED8,) * _can_pair(problem))


def choose(problem: GroupedProblem) -> RaggedTile:
    if _gains_by_pairs(problem, PAIRED.rows):
        return PAIRED
    rows = rows_per_group(problem)
    return SHORT if rows <= 8 else MIDDLING if rows <= 72 else LONG


def choose8(problem: GroupedProblem) -> RaggedTile8:
    if problem.activation:
        return GATED8
    if _gains_by_pairs(problem, PAIRED8.rows):
        return PAIRED8
    return SHORT8 if rows_per_group(problem) <= 8 else LONG8
