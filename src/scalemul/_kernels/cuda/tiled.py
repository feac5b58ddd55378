"""tiled.cu, the TMA and wgmma kernel for batches and prompts of 16-bit activations."""

from collections.abc import Sequence

import torch

from scalemul._formats.signature import SignatureGrids
from scalemul._kernels import signatures
from scalemul._kernels.cuda import product, tile_choice, tile_launch
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.tile_config import TiledConfig
from scalemul._kernels.cuda.tiles import Tile, scaling_of
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction, infer_instruction


def source_for(problem: Problem, config: TiledConfig[Tile]) -> Source:
    lines = config_lines(problem, config.tile, [config.tile.tokens])
    return tile_launch.source_for("tiled", problem, config.tile, *lines)


def config_lines(problem: Problem, tile: Tile, widths: Sequence[int]) -> list[str]:
    x, w = problem.signature["a"], problem.signature["b"]
    multiplier = tile.multiplier(problem)
    instructions = (instruction_of(problem, tile, width) for width in widths)
    return [
        f"using Codes = {product.codes_type(w, x.dtype)};",
        _scaling_line(problem),
        f"template <class> struct {multiplier}; using Multiplier = {multiplier}<Scaling>;",
        *(tile_launch.wgmma_function(each, a_in_registers=True) for each in instructions),
    ]


def _scaling_line(problem: Problem) -> str:
    if (scaling := scaling_of(problem)) != "ByBytes":
        return f"using Scaling = struct {scaling};"
    scale = product.byte_scale_type(problem.signature["b"])
    return f"template <class> struct ByBytes; using Scaling = ByBytes<{scale}>;"


def instruction_of(problem: Problem, tile: Tile, width: int) -> Instruction:
    x, w = problem.signature["a"], problem.signature["b"]
    sizes = tile.rows, width, tile.stage_k
    instruction = infer_instruction(problem.target, w, x, tile=sizes, warps=4 * tile.groups)
    assert instruction is not None
    return instruction


def _build(problem: Problem, config: TiledConfig[Tile], device: torch.device) -> Launch:
    source = source_for(problem, config)
    return tile_launch.build(source, problem, config, device, is_persistent=config.streamed)


SPEC = KernelSpec(
    name="cuda_tiled",
    op="matmul",
    signatures=SignatureGrids(
        (signatures.HALVES, signatures.COMMON), *signatures.HALVES_BY_MICROSCALED
    ),
    traits=tile_launch.TRAITS,
    rejects=tile_launch.rejects,
    configure=tile_choice.choose,
    candidates=tile_choice.candidates_to_time,
    instruction=lambda problem, config: instruction_of(problem, config.tile, config.tile.tokens),
    build=_build,
    priority=TUNED,
    batch_invariant=True,
    _reads_tiles=True,
    _reads_packing=product.reads_packing,
)
