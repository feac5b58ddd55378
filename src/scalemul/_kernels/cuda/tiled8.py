"""tiled8.cu, the TMA and wgmma kernel for batches and prompts of 8-bit activations."""

import torch

from scalemul._formats.signature import SignatureGrids
from scalemul._kernels import signatures
from scalemul._kernels.cuda import tile_choice, tile_launch
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.tile_config import TiledConfig
from scalemul._kernels.cuda.tiles8 import Tile8
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction

FP8 = signatures.at_every_granularity(["e4m3", "e5m2"])
_INT8 = signatures.at_every_granularity(["int8"])


def instruction_of(problem: Problem, rows: int) -> Instruction:
    a, b = (problem.signature[role].element.replace("int8", "s8") for role in "ab")
    return Instruction("wgmma", (64, rows, 32), a, b)


def config_lines(problem: Problem, rows: int) -> list[str]:
    wgmma = instruction_of(problem, rows)
    part = "int" if wgmma.a == "s8" else "float"
    return [f"using Part = {part};", tile_launch.wgmma_function(wgmma, a_in_registers=False)]


def source_for(problem: Problem, config: TiledConfig[Tile8]) -> Source:
    return tile_launch.source_for(
        "tiled8",
        problem,
        config.tile,
        f"constexpr bool IS_STREAMED = {config.streamed:d}, IS_SPLIT = {config.splits > 1:d};",
        *config_lines(problem, config.tile.rows),
    )


def _build(problem: Problem, config: TiledConfig[Tile8], device: torch.device) -> Launch:
    source = source_for(problem, config)
    return tile_launch.build(source, problem, config, device, is_persistent=config.splits == 1)


SPEC = KernelSpec(
    name="cuda_tiled8",
    op="matmul",
    signatures=SignatureGrids((FP8, FP8), (_INT8, _INT8)),
    traits=tile_launch.TRAITS,
    rejects=tile_launch.rejects,
    configure=tile_choice.choose,
    candidates=tile_choice.candidates_to_time,
    instruction=lambda problem, config: instruction_of(problem, config.tile.rows),
    build=_build,
    priority=TUNED,
    batch_invariant=True,
    _reads_tiles=True,
)
