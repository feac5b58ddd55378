"""What the tiled kernels share on the host: their demands, their arguments and their launch."""

import ctypes
from typing import Any, NamedTuple

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.tiles import TILE_SIDE
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.product_argument import ProductArgument
from scalemul._kernels.cuda.ragged_product import StackArgument
from scalemul._kernels.cuda.tile_config import TiledConfig, stages_of, starts_early
from scalemul._kernels.cuda.tile_memory import RING_ALIGNMENT
from scalemul._selection.expert_problems import GroupedProblem
from scalemul._selection.problem import Problem
from scalemul._selection.spec import Launch
from scalemul._targets.instruction import Instruction
from scalemul._targets.table import GPUS

BAND = 8
MIN_PREFETCH_K = 256
PREFETCH_TOKENS = 64
SLAB_BYTES = 128  # TMA's widest swizzle

TRAITS = product.TRAITS | {"features": ("wgmma", "tma")}


class Tiling(NamedTuple):
    """The Tiling of tile_schedule.cuh, which explains the fields."""

    stages: int
    splits: int
    sharers: int
    streamed: int
    loaded_tokens: int
    band: int
    token_tiles: int
    row_groups: int
    split_blocks: int
    long_splits: int
    last_token: int
    team_shift: int = 0
    team_bytes: int = 0
    fours: int = 0
    run: int = 0


def tiling_for(problem: Problem, config: TiledConfig[Any]) -> Tiling:
    # A sharer's half of x must start where the swizzle does, every 8 rows.
    tokens = problem.m if config.sharers == 1 else ceil_div(problem.m, 16) * 16
    memory, stages = config.tile.memory(problem), stages_of(problem, config)
    fours = config.tile.fours(problem.m)
    return Tiling(
        stages,
        config.splits,
        config.sharers,
        config.streamed,
        min(tokens, config.tile.tokens),
        BAND,
        *config.tile_counts(problem),
        *divmod(product.k_blocks(problem), config.splits),
        max(0, problem.m - config.tile.tokens),
        config.teams.bit_length() - 1,
        ceil_div(memory.total(stages, config.streamed), RING_ALIGNMENT) * RING_ALIGNMENT,
        fours,
        ceil_div(fours, config.splits // config.teams),
    )


def rejects(problem: Problem) -> str | None:
    if (found := problem.target.shared_memory) < (needed := GPUS["sm_90"].shared_memory):
        return f"its tiles need {needed >> 10} KiB of shared memory, not {found >> 10}"
    return product.rejects(problem)


def source_for(name: str, problem: Problem, tile: Any, *lines: str) -> Source:
    constants = tile.constants(problem) | tile.memory(problem).constants()
    return product.source_for(name, problem, constants, *lines)


def wgmma_function(
    instruction: Instruction, a_in_registers: bool, b_is_transposed: bool = False
) -> str:
    """multiply_async(d, a, b, adds). It names each accumulator, so each width has its own."""
    part, register = ("s32", "r") if instruction.a == "s8" else ("f32", "f")
    m, n, k = instruction.shape
    count = n // 2
    sums = [f'"+{register}"(d[{i}])' for i in range(count)]
    left = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
    *numbers, b, adds = (f"%{i}" for i in range(count + len(left) + 2))
    d, a = ",".join(numbers[:count]), ",".join(numbers[count:])
    # Floats have a sign for each operand, and 16-bit ones a transposition for each in memory.
    options = "" if instruction.a == "s8" else ", 1, 1"
    if instruction.a in ("f16", "bf16"):
        options += ", 0" * (not a_in_registers) + f", {b_is_transposed:d}"
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, {adds}, 0; wgmma.mma_async.sync.aligned."
        f"m{m}n{n}k{k}.{part}.{instruction.a}.{instruction.b} {{{d}}}, "
        f"{'{' + a + '}' if a_in_registers else a}, {b}, p{options}; }}"
    )
    operands = f'{",".join(sums)} : {",".join(left)}, "l"(b), "r"(int(adds))'
    sums_type, left_type = (
        "int" if part == "s32" else "float",
        "const u32 (&a)[4]" if a_in_registers else "u64 a",
    )
    head = f"DEVICE void multiply_async({sums_type} (&d)[{count}], {left_type}, u64 b, bool adds)"
    return f'{head} {{ asm volatile("{text}" : {operands}); }}'


def _weight_map(driver: Any, problem: Problem, rows: int, columns: int) -> Any:
    n, row_stride, side = problem.n, problem.b.strides[0], TILE_SIDE
    k, columns = (size // product.codes_per_byte(problem) for size in (problem.k, columns))
    if not product.lies_in_tiles(problem):
        return driver.TensorMap((n, k), [row_stride], 1, (rows, columns))
    # With K outermost, a box lands with its rows evenly spaced, as wgmma wants them.
    shape, box = (k // side, n // side, side**2), (columns // side, rows // side, side**2)
    return driver.TensorMap(shape, [side**2, side * row_stride], 1, box, is_swizzled=False)


def _prefetch_k(problem: Problem, config: TiledConfig[Any]) -> int:
    """Only short tiles wait on memory, and of 4-bit ones only those that can start early."""
    is_short = config.tile.tokens <= PREFETCH_TOKENS
    long = product.PREFETCH_BYTES // (problem.n * config.splits) * is_short
    if product.codes_per_byte(problem) == 2:
        return long // 32 * 16 * (config.resident > 1)
    return max(long // 16 * 16, MIN_PREFETCH_K)


def build(
    source: Source,
    problem: Problem,
    config: TiledConfig[Any],
    device: torch.device,
    is_persistent: bool,
) -> Launch:
    """A persistent block goes on to further tiles."""
    driver = product.load_driver()
    tile, tiling = config.tile, tiling_for(problem, config)
    m, n, k, x_bytes = problem.m, problem.n, problem.k, problem.signature["a"].dtype.itemsize
    operands: ProductArgument | StackArgument
    if isinstance(problem, GroupedProblem):  # whose groups cut K
        operands, groups = StackArgument(problem), problem.groups
    else:
        prefetch_k, is_one_band = _prefetch_k(problem, config), tiling.token_tiles <= BAND
        operands, groups = ProductArgument(problem, prefetch_k, is_one_band), 1
    with driver.on_device(device.index):
        x_box = tiling.loaded_tokens // config.sharers, SLAB_BYTES // x_bytes
        x_map = driver.TensorMap((m, k), problem.a.strides[:1], x_bytes, x_box)
        w_map = _weight_map(driver, problem, tile.rows, tile.stage_k)
        y_map = x_map  # any other output needs no map, but the argument must be there
        if config.streamed:
            y_map = driver.TensorMap((groups * m, n), problem.out.strides[:1], 2, tile.store_box)
    clusters = groups * tiling.token_tiles * tiling.row_groups
    if is_persistent:
        clusters = min(clusters, problem.target.processors * config.resident // config.cluster)

    def fill(*arguments: Any) -> None:
        x_at, w_at, y_at = operands.fill(*arguments)
        x_map.point_at(x_at)
        w_map.point_at(w_at)
        if config.streamed:
            y_map.point_at(y_at)

    return driver.Launcher(
        source,
        device.index,
        [
            operands.bytes,
            (ctypes.c_int * len(tiling))(*tiling),
            x_map.bytes,
            w_map.bytes,
            y_map.bytes,
        ],
        fill,
        grid=(clusters, config.cluster),
        threads=tile.threads * config.teams,
        shared_bytes=tiling.team_bytes * config.teams,
        cluster=config.cluster,
        early_start=starts_early(problem, config, m),
    )
