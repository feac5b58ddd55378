"""How a tiled kernel spreads a product over the card."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda.tiles import Tile
from scalemul._kernels.cuda.tiles8 import Tile8
from scalemul._selection.problem import Problem
from scalemul._targets import Target

SMS_PER_GROUP = 16  # a cluster must lie within one group of SMs (a GPC)
# With a deeper ring some blocks get more than their share of L2, and a split waits for the slowest.
SPLIT_RING_BYTES = 144 << 10

AnyTile = TypeVar("AnyTile", Tile, Tile8)


@dataclass(frozen=True)
class TiledConfig(Generic[AnyTile]):
    tile: AnyTile
    splits: int  # teams that divide a tile's K
    sharers: int  # blocks that share one load of x
    resident: int  # blocks that fit on an SM together
    streamed: bool  # the output leaves by TMA
    teams: int = 1  # in a block; see tile_kernel.cuh

    @property
    def cluster(self) -> int:
        return self.splits // self.teams * self.sharers

    def tile_counts(self, problem: Problem) -> tuple[int, int]:
        """A cluster's tiles along the tokens and along the rows."""
        rows = self.tile.rows * self.sharers
        return ceil_div(problem.m, self.tile.tokens), ceil_div(problem.n, rows)

    def __str__(self) -> str:
        split = f", K split {self.splits} ways" * (self.splits > 1)
        split += f" ({self.teams} in a block)" * (self.teams > 1)
        shared = ", x shared by pairs" * (self.sharers > 1)
        return f"tiles of {self.tile.tokens} tokens x {self.tile.rows} rows{split}{shared}"


def stages_of(problem: Problem, config: TiledConfig[Any]) -> int:
    """The slots in its ring."""
    memory = config.tile.memory(problem)
    stages = memory.stages(problem.target, config.resident, config.streamed, config.teams)
    if config.splits > 1 and config.tile.tokens >= 128:
        return min(stages, max(5, SPLIT_RING_BYTES // memory.operands))
    return stages


def starts_early(problem: Problem, config: TiledConfig[Any], m: int) -> bool:
    """Whether it may start under the previous kernel, with `m` tokens.

    Small tiles that fill the card and share most loads are up to 16% faster if they do not.
    """
    tile, token_tiles = config.tile, ceil_div(m, config.tile.tokens)
    is_small = isinstance(tile, Tile8) and tile.tokens * tile.rows <= 128 * 96
    is_alone = config.cluster == config.resident == 1
    fills_card = (
        0.9 <= token_tiles * ceil_div(problem.n, tile.rows) / problem.target.processors <= 1
    )
    shares_loads = problem.op == "matmul" and token_tiles >= 4 and problem.k >= 2560
    return not (is_small and is_alone and fills_card and shares_loads)


def can_stream(problem: Problem) -> bool:
    """Whether TMA can write the output: 16-bit rows that start and end on 16 bytes."""
    is_16_bit = problem.out_dtype.itemsize == 2
    return is_16_bit and problem.out.row_alignment(2) == 16 and problem.n % 8 == 0


def usable_sms(target: Target, cluster: int) -> int:
    """How many SMs whole clusters can fill. Groups differ by card, so count one as half."""
    if cluster <= 2:
        return target.processors // cluster * cluster
    groups = max(0, target.processors // SMS_PER_GROUP - 0.5)
    return int(groups * (SMS_PER_GROUP // cluster)) * cluster
