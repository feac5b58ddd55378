"""What `triton_scaled` takes, and its tiles. It hands codes and scale bytes to `tl.dot_scaled`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from scalemul._formats.signature import SignatureGrids
from scalemul._formats.tensor_format import NAMED_FORMATS, TensorFormat, block_of
from scalemul._kernels import signatures
from scalemul._kernels.triton import ragged
from scalemul._kernels.triton.demands import padded
from scalemul._kernels.triton.tile_choice import MIN_SPLIT_K, SPLITS, PortableConfig
from scalemul._selection.problem import Problem
from scalemul._targets.instruction import Instruction, has_block_scaling, infer_instruction
from scalemul._targets.target import why_too_old

SIGNATURES = SignatureGrids((signatures.MX, signatures.MX), (signatures.NVFP4, signatures.NVFP4))
# Where Triton widens MX operands to BF16 itself. On sm_89, 3.6 does so with an sm_90 instruction.
EMULATED_ON = ("sm_90",)
ROWS = TILE_K = 128  # tcgen05 scales no fewer rows, and its scales come in fours along K


@dataclass(frozen=True)
class BlockScaledConfig(PortableConfig):
    """A tile whose scales go to the dot."""


def _scale_type(problem: Problem) -> str:
    scale = problem.signature["b"].scale
    assert scale is not None
    return scale.element


def _why_not_native(problem: Problem) -> str | None:
    target, scale = problem.target, _scale_type(problem)
    if not has_block_scaling(target, scale):
        return f"needs {'MX' if scale == 'e8m0' else 'NVFP4'} instructions, which {target} lacks"
    # An older Triton takes sm_121 for a card without them.
    return why_too_old(target, "triton", (3, 8)) if target.name == "sm_121" else None


def is_native(problem: Problem) -> bool:
    """Whether Triton gives the two formats to a block-scaled instruction of the card."""
    return problem.signature in SIGNATURES and _why_not_native(problem) is None


def dot_format(problem: Problem, role: str) -> TensorFormat:
    """Triton has no block-scaled mma for 4 bits by 8, so there the 4-bit codes become e4m3 ones."""
    elements = {format.element for _, format in problem.signature.roles}
    runs_mma = is_native(problem) and not problem.target.features & {"tcgen05", "mfma"}
    if runs_mma and len(elements) == 2 and problem.signature[role].element == "e2m1":
        return NAMED_FORMATS["mxfp8"]
    return problem.signature[role]


def rejects(problem: Problem) -> str | None:
    is_emulated = _scale_type(problem) == "e8m0" and problem.target.name in EMULATED_ON
    if not is_emulated and (reason := _why_not_native(problem)):
        return reason
    a, b = problem.a.block_offset[1], problem.b.block_offset[1]
    if (a - b) % block_of(problem.signature["b"])[1]:
        return (
            f"a and b start {a} and {b} columns into their scale blocks along the summed axis; "
            "it needs the same for both"
        )
    return None


def instruction_of(problem: Problem, config: PortableConfig) -> Instruction | None:
    """The weight is the left operand."""
    tile = config.rows, config.tokens, config.tile_k
    w, x = (dot_format(problem, role) for role in "ba")
    return infer_instruction(problem.target, w, x, tile=tile, warps=config.warps)


def choose(problem: Problem) -> BlockScaledConfig:
    target = problem.target
    fewest = 128 if "tcgen05" in target.features else 32  # its scales fill whole tiles of 128
    tokens = min(max(fewest, padded(ragged.deciding_tokens(problem))), 128)
    tiles = ragged.likely_tiles(problem, tokens, ROWS)
    room = min(2 * target.processors // tiles, ragged.splittable_k(problem) // MIN_SPLIT_K)
    splits = max(count for count in SPLITS if count <= max(room, 1))
    warps = 8 if tokens == 128 and target.lanes == 32 and "tcgen05" not in target.features else 4
    tile_k = TILE_K if is_native(problem) else TILE_K // 2
    config = BlockScaledConfig(tokens, ROWS, tile_k, warps, 2 if target.lanes == 64 else 3, splits)
    return replace(config, stages=min(config.stages, _most_stages(problem, config)))


def candidates(problem: Problem) -> Iterator[BlockScaledConfig]:
    """`choose`'s tile, with other pipelines and splits."""
    chosen = choose(problem)
    for stages, splits in itertools.product((2, 3, 4), SPLITS):
        can_split = (
            splits <= 2 * chosen.splits and ragged.splittable_k(problem) >= splits * MIN_SPLIT_K
        )
        if stages <= _most_stages(problem, chosen) and (splits == 1 or can_split):
            yield replace(chosen, stages=stages, splits=splits)


def _most_stages(problem: Problem, config: PortableConfig) -> int:
    """A stage holds a byte for each code at most. Codes that are changed need room for that too."""
    stage = (config.tokens + config.rows) * config.tile_k
    is_as_stored = all(dot_format(problem, role) == problem.signature[role] for role in "ab")
    spare = 2048 + (2 * stage if not is_native(problem) else 0 if is_as_stored else stage // 2)
    if any(ragged.is_trimmed(problem, role) for role in "ab"):
        spare = max(spare, 2048 + stage)
    return max(1, (problem.target.shared_memory - spare) // stage)
