"""tiled.cu, the TMA and wgmma kernel for batches and prompts of 16-bit activations."""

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
    x, w = problem.signature["a"], problem.signature["b"]
    multiplier = "OverlappingMultiplier" if config.tile.overlaps(problem) else "PausingMultiplier"
    return tile_launch.source_for(
        "tiled",
        problem,
        config,
        f"using Codes = {product.codes_type(w, x.dtype)};",
        _scaling_line(problem),
        f"template <class> struct {multiplier}; using Multiplier = {multiplier}<Scaling>;",
        tile_launch.wgmma_macro(_instruction(problem, config), a_in_registers=True),
    )


def _scaling_line(problem: Problem) -> str:
    if (scaling := scaling_of(problem)) != "ByBytes":
        return f"using Scaling = struct {scaling};"
    scale = product.byte_scale_type(problem.signature["b"])
    return f"template <class> struct ByBytes; using Scaling = ByBytes<{scale}>;"


def _instruction(problem: Problem, config: TiledConfig[Tile]) -> Instruction:
    x, w, tile = problem.signature["a"], problem.signature["b"], config.tile
    sizes = tile.rows, tile.tokens, tile.stage_k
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
    instruction=_instruction,
    build=_build,
    priority=TUNED,
    _reads_tiles=True,
    _reads_packing=product.reads_packing,
)
