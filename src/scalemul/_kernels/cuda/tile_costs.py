"""Estimates a tiled kernel's time, in SM cycles.

The constants were fitted to the ranks of H100 timings, of 11 weights at M from 16 to 4096. A time
is two parts back to back and one part after an ordinary kernel. On three other weights the least
estimate was 1 to 2% slower than the best configuration, on average.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tensor_format import is_microscaled
from scalemul._kernels.cuda.product import SCALE_BLOCK, codes_per_byte, k_blocks
from scalemul._kernels.cuda.tile_config import TiledConfig, starts_early, usable_sms
from scalemul._selection.problem import Problem

FIXED_CYCLES = 2000
SHARED_X_FACTOR = 0.98  # it saves power, which limits a long product
# Two teams with short stages hide each other's widening best, until L2 holds a long K back.
SHORT_STAGES_FACTOR, SHORT_STAGES_DEPTH = 0.78, 32
LATE_START_FACTOR = 0.925  # see starts_early


class _Costs(NamedTuple):
    # Cycles for one scale block of a tile. A kilo is 1024 of its sums.
    per_kilo: float
    per_row: float
    per_token: float
    least_per_kilo: float  # once wgmma hides all else
    uneven_factor: float  # where its rows cross from one scale to the next
    idle_alone: float  # waits that only another warpgroup can fill
    to_fill_stage: float
    # Bytes a cycle.
    into_sm: float
    from_l2_per_sm: float
    from_dram: float
    shallow_factor: float  # on that time, with half an SM's shared memory
    # Cycles for each kilo of a finished tile.
    to_store: float
    between_tiles: float
    to_gather: float
    # Once.
    to_meet: float  # for a split across blocks
    to_start_late: float  # with no room to start under the previous kernel
    # Started early, blocks double up on the SMs that free first while others idle. Clusters of two
    # small blocks do not.
    stacking_factor: float
    apart_factor: float  # for a split of several token tiles, whose blocks share fewer loads


_FP32_SCALES = _Costs(
    38.8, 4.46, 0, 0, 1, 132, 1660, 88, 66, 1940, 1, 116, 241, 352, 1430, 1700, 1.1, 1
)
_BYTE_SCALES = _Costs(
    23.9, 3.46, 0.36, 54.7, 1, 102, 1660, 430, 77, 1470, 1, 167, 477, 321, 1470, 785, 1.1, 1
)
_EIGHT_BITS = _Costs(
    18.2, 0.94, 1.29, 30, 1.006, 48, 1700, 73, 193, 2210, 1.04, 215, 85, 402, 504, 1970, 1.35, 1.19
)

# Of a configuration, the scale blocks that its ring holds, and M.
Estimate = Callable[[TiledConfig[Any], float, int], float]


def estimator(problem: Problem) -> Estimate:
    """For the problem's weight and formats, at any M."""
    x, w, target = problem.signature["a"], problem.signature["b"], problem.target
    costs = _EIGHT_BITS if x.scale else _BYTE_SCALES if is_microscaled(w) else _FP32_SCALES
    x_bytes, w_bytes = x.dtype.itemsize, 1 / codes_per_byte(problem) + is_microscaled(w) / 32
    n, length, sms = problem.n, k_blocks(problem), target.processors
    weight_time = n * problem.k * w_bytes / costs.from_dram

    def cycles(config: TiledConfig[Any], ring: float, m: int) -> float:
        tokens, rows, teams = config.tile.tokens, config.tile.rows, config.teams
        cluster, sharers, resident = config.cluster, config.sharers, config.resident
        blocks = ceil_div(m, tokens) * ceil_div(n, rows * sharers) * cluster
        per_sm = ceil_div(blocks, usable_sms(target, cluster))
        rounds, depth = ceil_div(per_sm, resident), ceil_div(length, config.splits)
        kilos, loaded = tokens * rows / 1024, min(tokens, m)

        busy = costs.per_kilo * kilos + costs.per_row * rows + costs.per_token * tokens
        busy = max(busy, costs.least_per_kilo * kilos)
        busy *= costs.uneven_factor if SCALE_BLOCK % rows else 1
        alone = busy / config.tile.groups + costs.idle_alone
        math = depth * max(per_sm * teams * busy, rounds * alone)
        spreads = cluster == 2 and config.tile.groups == 1
        if resident > per_sm and 2 * blocks > sms and not spreads:
            math *= costs.stacking_factor
        columns, x_column, w_column = teams * depth * SCALE_BLOCK, x_bytes * loaded, w_bytes * rows
        into_sm = per_sm * columns * (x_column + w_column) / costs.into_sm
        l2 = blocks * columns * (x_column / sharers + w_column) / (costs.from_l2_per_sm * sms)
        latency = depth * rounds * costs.to_fill_stage / ring
        dram = weight_time * (costs.shallow_factor if resident > 1 else 1)
        # They overlap, but not perfectly.
        main_loop: float = (math**4 + into_sm**4 + l2**4 + dram**4 + latency**4) ** 0.25
        main_loop *= SHARED_X_FACTOR if sharers > 1 else 1
        main_loop *= costs.apart_factor if config.splits > 1 and m > tokens else 1
        main_loop *= 1 if starts_early(problem, config, m) else LATE_START_FACTOR
        if config.tile.stage_k < SCALE_BLOCK and teams > 1 and depth <= SHORT_STAGES_DEPTH:
            main_loop *= SHORT_STAGES_FACTOR

        leaving = costs.to_store * kilos
        if config.splits > 1:
            sent = kilos if x.scale else loaded * rows / 1024
            leaving = per_sm * teams * sent * costs.to_gather + costs.to_meet * (cluster > sharers)
        leaving += (rounds - 1) * resident * kilos * costs.between_tiles
        starting = FIXED_CYCLES + costs.to_start_late * (2 * blocks > sms * resident)
        return main_loop + float(leaving) + starting

    return cycles
