"""The tile shapes that tiled.cu is compiled for, and what each asks of an SM."""

import math
from dataclasses import dataclass

from scalemul._formats.tensor_format import block_of, is_microscaled
from scalemul._kernels.cuda.product import codes_per_byte, is_prepared, is_scaled_along_k
from scalemul._kernels.cuda.tile_memory import Memory
from scalemul._selection.problem import Problem
from scalemul._targets import Target


def scaling_of(problem: Problem) -> str:
    """Which of widening_scales.cuh applies the weight's scales."""
    w = problem.signature["b"]
    if is_microscaled(w):
        return "ByBytes"
    if not is_scaled_along_k(w):
        return "ByRow"
    return "ByGroup" if block_of(w)[0] == 1 else "ByBlock"


@dataclass(frozen=True)
class Tile:
    """`tokens` of x by `rows` of the weight. All else in a compiled variant follows from these."""

    tokens: int
    rows: int

    @property
    def groups(self) -> int:
        """Warpgroups that multiply."""
        return self.rows // 64

    @property
    def trades_registers(self) -> bool:
        """Its accumulators take so many registers that the loaders must give theirs up."""
        return self.tokens * self.groups > 256

    @property
    def stage_k(self) -> int:
        """Half a scale block where whole ones would leave the ring too few stages."""
        return 64 if self.tokens > 160 else 128

    @property
    def threads(self) -> int:
        """Two warps load, but registers are traded by the warpgroup."""
        return self.groups * 128 + (128 if self.trades_registers else 64)

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks an SM has the registers for."""
        return 2 if self.tokens <= (96 if self.groups == 1 else 64) else 1

    @property
    def store_tokens(self) -> int:
        """Tokens in one TMA store of the output."""
        return 64 if self.tokens in (64, 128) else math.gcd(self.tokens, 32)

    @property
    def store_buffers(self) -> int:
        return 3 if self.stage_k == 64 else 2

    def overlaps(self, problem: Problem) -> bool:
        """Whether a warpgroup widens under its own wgmma. That holds each stage for longer."""
        scaling = scaling_of(problem)
        return scaling == "ByBytes" or (scaling == "ByRow" and self.blocks_per_sm == 1)

    def constants(self, problem: Problem) -> dict[str, int]:
        """For config.cuh."""
        is_crowded = self.groups * self.blocks_per_sm > 2
        return {
            "TOKENS": self.tokens,
            "ROWS": self.rows,
            "GROUPS": self.groups,
            "UNBROKEN_WIDTH": 0,
            "STAGE_K": self.stage_k,
            "STORE_TOKENS": self.store_tokens,
            "STORE_BUFFERS": self.store_buffers,
            "THREADS": self.threads,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "MOST_TEAMS": self.blocks_per_sm,
            "TRADE_REGISTERS": self.trades_registers,
            # Three or four warpgroups hide each other's waits, and have no registers to spare.
            "READ_AHEAD": self.stage_k == 128 and not is_crowded,
            "TAKE_TURNS": self.groups > 1 and not is_crowded and not self.overlaps(problem),
        }

    @property
    def store_box(self) -> tuple[int, int]:
        return self.store_tokens, 64

    def memory(self, problem: Problem) -> Memory:
        staging = self.groups * self.store_buffers * self.store_tokens * 128
        staged = self.stage_k // block_of(problem.signature["b"])[1] * is_prepared(problem)
        per_row = {"ByGroup": 4, "ByBlock": 1, "ByRow": 0, "ByBytes": staged}[scaling_of(problem)]
        operands = (2 * self.tokens + self.rows // codes_per_byte(problem)) * self.stage_k
        return Memory(operands, self.rows * per_row, staging)


_LONG = (Tile(128, 128), Tile(160, 128), Tile(192, 128), Tile(256, 128))
_SHORT_AND_NARROW = (Tile(32, 64), Tile(64, 64), Tile(96, 64))
_SHORT = (Tile(32, 128), Tile(64, 128), Tile(96, 128))
EVERY_TILE = (*_SHORT_AND_NARROW, *_SHORT, Tile(128, 64), Tile(128, 192), *_LONG)


def tiles_for(n: int, target: Target) -> tuple[Tile, ...]:
    """At most eight for a weight, which bounds how many kernels all its M can compile."""
    short = _SHORT if n > 128 * target.processors else _SHORT_AND_NARROW
    # Where 64 rows, whole or split in two, do not fill the card, a third size of tile often can.
    waves = n / 64 / target.processors
    filler = Tile(128, 64) if waves <= 0.5 or 0.75 < waves <= 1 else Tile(128, 192)
    return (*short, filler, *_LONG)
