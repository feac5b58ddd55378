"""The tile shapes that tiled.cu is compiled for, and what each asks of an SM."""

import math
from dataclasses import dataclass, field

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import block_of, is_microscaled
from scalemul._kernels.cuda.product import codes_per_byte, is_prepared, is_scaled_along_k
from scalemul._kernels.cuda.tile_memory import Memory
from scalemul._selection.problem import Problem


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
    short_stages: bool = field(default=False, kw_only=True)

    shortest_ring = 2  # scale blocks; with fewer, reading ahead would hang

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
        return 64 if self.tokens > 160 or self.short_stages else 128

    @property
    def threads(self) -> int:
        """Two warps load, but registers are traded by the warpgroup."""
        return self.groups * 128 + (128 if self.trades_registers else 64)

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks of one team an SM has the registers for."""
        if self.groups == 1:
            return 4 if self.tokens <= 32 else 2
        return 2 if self.groups == 2 and self.tokens <= 64 else 1

    def takes(self, problem: Problem, splits: int, teams: int, resident: int) -> bool:
        """Two tiles pay only in teams, and short stages only if those pause between blocks."""
        needs_teams = self.short_stages or self.tokens == 16
        if (needs_teams and teams == 1) or (self.short_stages and self.overlaps(problem)):
            return False
        return teams * resident <= self.teams_per_sm(problem)

    def fours(self, m: int) -> int:
        """How many of a thread's fours of sums lie inside y; see tile_split_sums.cuh."""
        return ceil_div(min(m, self.tokens), 8)

    def teams_per_sm(self, problem: Problem) -> int:
        """Byte scales take more registers, but for those of prepared 4-bit codes."""
        per_byte = codes_per_byte(problem)
        if scaling_of(problem) != "ByBytes" or (is_prepared(problem) and per_byte == 2):
            return self.blocks_per_sm
        is_heavy = self.groups > 1 and self.tokens > 32 and per_byte == 1
        return min(self.blocks_per_sm, 1 if is_heavy else 2)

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
        has_registers = self.blocks_per_sm == 1 or self.tokens >= 128
        return scaling == "ByBytes" or (scaling == "ByRow" and has_registers)

    def multiplier(self, problem: Problem) -> str:
        """Which of widening_multiplier.cuh it has."""
        is_small = self.groups == 1 and self.tokens <= 64
        if is_small and scaling_of(problem) == "ByBytes" and is_prepared(problem):
            return "EagerMultiplier"
        return "OverlappingMultiplier" if self.overlaps(problem) else "PausingMultiplier"

    def constants(self, problem: Problem) -> dict[str, int]:
        """For config.cuh."""
        teams = self.teams_per_sm(problem)
        is_crowded = self.groups * teams > 2
        return {
            "TOKENS": self.tokens,
            "ROWS": self.rows,
            "GROUPS": self.groups,
            "UNBROKEN_WIDTH": 0,
            "STAGE_K": self.stage_k,
            "STORE_TOKENS": self.store_tokens,
            "STORE_BUFFERS": self.store_buffers,
            "THREADS": self.threads,
            "BLOCKS_PER_SM": teams,
            "MOST_TEAMS": teams,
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


_TOKENS_BY_ROWS = {
    64: (16, 32, 48, 64, 96, 128),
    192: (64, 128),
    128: (32, 64, 96, 112, 128, 144, 160, 176, 192, 208, 256),
}
EVERY_TILE = (
    Tile(128, 64, short_stages=True),
    *(Tile(tokens, rows) for rows, each in _TOKENS_BY_ROWS.items() for tokens in each),
)
