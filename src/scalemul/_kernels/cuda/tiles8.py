"""The tile shapes that tiled8.cu is compiled for, and what each asks of an SM."""

import math
from dataclasses import dataclass

import torch

from scalemul._formats.tensor_format import block_of
from scalemul._kernels.cuda.product import SCALE_BLOCK, is_scaled_along_k
from scalemul._kernels.cuda.tile_memory import Memory
from scalemul._selection.problem import Problem

MAX_EXACT_K = 2**17 - 1  # more products of -128 x -128 would overflow an int32
MOST_SPLIT_SUMS = 192 * 128  # a larger tile has too many sums to send


@dataclass(frozen=True)
class Tile8:
    """`tokens` of x by `rows` of the weight. All else in a compiled variant follows from these."""

    tokens: int
    rows: int

    stage_k = SCALE_BLOCK
    shortest_ring = 3  # scale blocks, of which a stretch holds two

    @property
    def groups(self) -> int:
        """Warpgroups that multiply."""
        return 2 if self.tokens == 256 else self.tokens // 64

    @property
    def threads(self) -> int:
        return (self.groups + 1) * 128

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks an SM has the registers for."""
        return 2 if self.groups == 1 else 1

    def takes(self, problem: Problem, splits: int, teams: int, resident: int) -> bool:
        can_split = self.tokens * self.rows <= MOST_SPLIT_SUMS
        return teams == 1 and resident <= self.blocks_per_sm and (splits == 1 or can_split)

    def fours(self, m: int) -> int:
        """How many fours of sums a thread has, whatever M; see tile_split_sums.cuh."""
        return self.tokens * self.rows // (512 * self.groups)

    @property
    def overlap(self) -> int:
        """Blocks in a stretch with two pieces under way, or 0 if a second piece would not fit."""
        return 0 if self.tokens * self.rows > 128 * 128 else 4 if self.groups == 1 else 8

    @property
    def store_box(self) -> tuple[int, int]:
        return 64, math.gcd(self.rows, 64)

    def sharing_rows(self, problem: Problem) -> int:
        """How many of its rows are sure to have one scale."""
        return math.gcd(self.rows, block_of(problem.signature["b"])[0], problem.b.block_offset[0])

    def scale_counts(self, problem: Problem) -> tuple[int, int]:
        """How many of x's scales and of w's a stage holds.

        Multiplied together, extreme scales can cancel. So if one operand's step along K, the
        other's go with them, but for a scale for each row of w, which would slow the loop.
        """
        x, w = problem.signature["a"], problem.signature["b"]
        sharing_rows = self.sharing_rows(problem)
        if not is_scaled_along_k(x) and not is_scaled_along_k(w):
            return 0, 0
        is_applied_last = sharing_rows == 1 and not is_scaled_along_k(w)
        return self.tokens, 0 if is_applied_last else self.rows // sharing_rows

    def constants(self, problem: Problem) -> dict[str, int]:
        """For config.cuh."""
        x_scales, w_scales = self.scale_counts(problem)
        is_integer = problem.signature["a"].element == "int8"
        sums_exactly = is_integer and x_scales == w_scales == 0 and problem.k <= MAX_EXACT_K
        # Sums of 128 positive FP8 products can be off by 1e-3, which only BF16's rounding hides.
        run_k = 128 if is_integer or problem.out_dtype == torch.bfloat16 else 64
        overlap = self.overlap if run_k == SCALE_BLOCK else min(self.overlap, 2)
        if self.rows == 128 and w_scales > 1 and self.blocks_per_sm == 2:  # too few registers
            overlap = 0
        promotion_is_long = is_integer or w_scales == self.rows
        return {
            "TOKENS": self.tokens,
            "ROWS": self.rows,
            "GROUPS": self.groups,
            "HALVES": 1,
            "REQUANTIZES": False,
            "STAGE_K": self.stage_k,
            "STORE_ROWS": self.store_box[1],
            "THREADS": self.threads,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "MOST_TEAMS": 1,
            "TRADE_REGISTERS": True,
            "X_SCALES": x_scales,
            "W_SCALES": w_scales,
            "SUMS_EXACTLY": sums_exactly,
            "RUN_K": run_k,
            "OVERLAP": overlap,
            "TAKE_TURNS": self.groups > 1 and not self.overlap and not promotion_is_long,
        }

    def memory(self, problem: Problem) -> Memory:
        x_scales, w_scales = self.scale_counts(problem)
        return Memory(
            operands=(self.tokens + self.rows) * self.stage_k,
            scales=(x_scales + w_scales + 3) // 4 * 16,
            staging=self.tokens * self.rows * 2,
            factors=4 * (2 * self.rows + self.tokens - x_scales),
        )


_SIZES = {
    64: (32, 48, 64, 96, 128),
    128: (48, 64, 80, 96, 112, 128, 160, 192),
    192: (96, 128),
    256: (64, 96, 128),
}
EVERY_TILE = tuple(Tile8(tokens, rows) for tokens, each in _SIZES.items() for rows in each)
