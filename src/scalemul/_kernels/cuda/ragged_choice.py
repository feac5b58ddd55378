"""Chooses a grouped TMA kernel's tile. The host knows only how many rows a group has on average."""

from scalemul._kernels.cuda.ragged_product import rows_per_group
from scalemul._kernels.cuda.ragged_tiles import RaggedTile, RaggedTile8
from scalemul._selection.expert_problems import GroupedProblem

TILES = (
    RaggedTile(32, 128, (16, 32), resident=2),
    RaggedTile(64, 256, (16, 32, 48, 64)),
    RaggedTile(96, 192, (16, 32, 48, 64, 80, 96)),
    RaggedTile(160, 192, (32, 64, 96, 128, 160)),
)
TILES8 = (RaggedTile8(64, 128), RaggedTile8(64, 256, halves=2), RaggedTile8(256, 128))
GATED_TILES8 = (RaggedTile8(64, 256, halves=2), RaggedTile8(128, 256, halves=2))


def choose(problem: GroupedProblem) -> RaggedTile:
    rows = rows_per_group(problem)
    return TILES[(rows > 4) + (rows > 40) + (rows > 100)]


def choose8(problem: GroupedProblem) -> RaggedTile8:
    rows = rows_per_group(problem)
    if problem.activation:
        return GATED_TILES8[rows > 8]
    return TILES8[(rows > 4) + (rows > 32)]
