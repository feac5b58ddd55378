"""The tile shapes of the grouped TMA kernels, and what each asks of an SM."""

import math
from dataclasses import dataclass
from typing import Any

from scalemul._kernels.cuda import ragged_product
from scalemul._kernels.cuda.tile_memory import Memory
from scalemul._kernels.cuda.tiles import Tile
from scalemul._kernels.cuda.tiles8 import Tile8
from scalemul._selection.expert_problems import GroupedProblem

UNBROKEN_WIDTH = 192  # the least whose wgmma never stops
QUEUE_BYTES = 64  # the slots of tile_queue.cuh
GATE_STAGING_BYTES = 32 * (64 + 4) * 4  # a warpgroup's, in widening_gate.cuh


def copies_x(problem: GroupedProblem, tokens: int) -> bool:
    """Threads copy only the tokens that exist, and leave TMA free to start on the weights early."""
    return problem.source_rows > 0 or tokens <= 64


def x_box(tokens: int) -> int:
    """How many of a tile's tokens one TMA load brings."""
    return math.gcd(tokens, 64)


def _described(tile: Any) -> str:
    shared = ", x shared by pairs" * (tile.sharers > 1)
    return f"tiles of up to {tile.tokens} tokens x {tile.rows} rows{shared}"


def _constants(problem: GroupedProblem, tile: Any, grain: int) -> dict[str, int]:
    return ragged_product.constants(problem, tile.gate_side) | {
        "X_IS_COPIED": copies_x(problem, tile.tokens),
        "X_BOX": x_box(tile.tokens),
        "GRAIN": grain,
        "SHARERS": tile.sharers,
        "LEADS_SECOND": problem.leads_second,
        "MOST_TEAMS": 1,
        "TRADE_REGISTERS": True,
    }


@dataclass(frozen=True)
class RaggedTile(Tile):
    """`tokens` is the most that it holds, and `widths` are those that wgmma multiplies."""

    widths: tuple[int, ...]
    resident: int = 1  # blocks on an SM
    sharers: int = 1  # blocks that share one load of x

    gate_side = ragged_product.GATE_SIDE
    store_tokens = 32

    @property
    def threads(self) -> int:
        return (self.groups + 1) * 128

    @property
    def blocks_per_sm(self) -> int:
        return self.resident

    def constants(self, problem: Any) -> dict[str, int]:
        grain = math.gcd(*self.widths[1:], self.tokens)
        return (
            super().constants(problem)
            | _constants(problem, self, grain)
            | {"UNBROKEN_WIDTH": UNBROKEN_WIDTH}
        )

    def memory(self, problem: Any) -> Memory:
        memory = super().memory(problem)._replace(queue=QUEUE_BYTES)
        gated = memory._replace(staging=self.groups * GATE_STAGING_BYTES)
        return gated if problem.activation else memory

    def __str__(self) -> str:
        return _described(self)


@dataclass(frozen=True)
class RaggedTile8(Tile8):
    """With two `halves`, each warpgroup multiplies its 64 tokens by one and then by the other."""

    halves: int = 1
    sharers: int = 1

    @property
    def gate_side(self) -> int:
        return self.rows // 2

    @property
    def overlap(self) -> int:
        return 0 if self.rows > 128 else min(super().overlap, 2)

    def sharing_rows(self, problem: Any) -> int:
        """The ups may start anywhere in a block. Many scales would not fit in registers."""
        rows = super().sharing_rows(problem)
        if problem.activation and problem.signature["b"].scale.block[0] is not None:
            rows = math.gcd(rows, self.gate_side, problem.n // 2)
        return rows if rows * 4 >= self.rows else 1

    def constants(self, problem: Any) -> dict[str, int]:
        own = {"HALVES": self.halves, "REQUANTIZES": problem.requantized is not None}
        return super().constants(problem) | _constants(problem, self, 64) | own

    def memory(self, problem: Any) -> Memory:
        staging = self.tokens * self.rows * 2 * ragged_product.y_width(problem) // problem.n
        return super().memory(problem)._replace(staging=staging, queue=QUEUE_BYTES)

    def __str__(self) -> str:
        return _described(self)
