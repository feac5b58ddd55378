"""Plans and launches decode.cu, the mma.sync kernel for a few tokens."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import SignatureGrids
from scalemul._formats.tensor_format import block_of, is_microscaled
from scalemul._kernels import signatures
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction, infer_instruction

MAX_TOKENS = 16
DEPTH = 2  # slices that a warp has in flight

# For each count of tokens, the (rows, warps, slice_k, blocks_per_sm) that have enough registers.
_SHAPES = {
    8: ((16, 16, 64, 2), (16, 8, 64, 4), (16, 4, 128, 4), (16, 8, 128, 2), (32, 4, 64, 4)),
    16: ((16, 8, 128, 2), (16, 4, 128, 4), (32, 4, 64, 4), (32, 8, 64, 2), (16, 16, 128, 1)),
}


@dataclass(frozen=True)
class DecodeConfig:
    tokens: int
    rows: int  # of the weight, for one block
    warps: int
    slice_k: int  # what a warp loads at once
    blocks_per_sm: int
    prefetch_k: int  # in bytes
    depth: int = DEPTH
    stages_x: int = 0  # activations go through shared memory

    def __str__(self) -> str:
        return f"{self.rows} rows to a block, K split among {self.warps} warps"


def _configure(problem: Problem) -> DecodeConfig:
    """Spreads the weight over as many warps as the card holds at once, each with its loads out."""
    row_tiles_per_sm = ceil_div(problem.n, 16) / problem.target.processors
    if product.codes_per_byte(problem) == 2:
        prefetch_k = max(product.PREFETCH_BYTES // problem.n, 512)
        return DecodeConfig(8 if problem.m <= 8 else 16, 32, 8, 128, 2, prefetch_k, 2, 1)
    is_short = row_tiles_per_sm <= 2
    tokens, rows = 8 if problem.m <= 8 else 16, 16
    if tokens == 8:
        warps, slice_k = 16 if is_short else 8, 64
    elif row_tiles_per_sm <= 4:  # 16 tokens take twice the registers, so half the warps fit
        warps, slice_k = 8 if is_short else 4, 128
    else:  # taller blocks read x half as often
        rows, warps, slice_k = 32, 4, 64
    prefetch_k = max(product.PREFETCH_BYTES // problem.n, problem.k // 4 if is_short else 512)
    config = DecodeConfig(tokens, rows, warps, slice_k, 2 if is_short else 4, prefetch_k)
    return _fitted(problem, config)


def _row_scales(problem: Problem) -> int:
    return 2 if block_of(problem.signature["b"])[0] == 1 else 1


def _fitted(problem: Problem, config: DecodeConfig) -> DecodeConfig:
    features = problem.target.features
    if "early_start" not in features:  # there is no earlier kernel to prefetch under
        config = replace(config, prefetch_k=0)
    if "nvfp4" in features and config.tokens == 16:  # Blackwell's code would spill the long slice
        config = replace(config, slice_k=64)
    if "nvfp4" in features and config.tokens == 8 and _row_scales(problem) == 2:  # and these too
        config = replace(config, blocks_per_sm=config.blocks_per_sm // 2)
    return config


def _candidates(problem: Problem) -> Iterator[DecodeConfig]:
    chosen = _configure(problem)
    prefetches = sorted({chosen.prefetch_k, chosen.prefetch_k // 4, 0})
    for shape, prefetch_k in itertools.product(_SHAPES[chosen.tokens], prefetches):
        yield _fitted(problem, DecodeConfig(chosen.tokens, *shape, prefetch_k))


def _instruction(problem: Problem, config: DecodeConfig) -> Instruction | None:
    x, w = problem.signature["a"], problem.signature["b"]
    tile = config.rows, config.tokens, config.slice_k
    return infer_instruction(problem.target, w, x, tile=tile, warps=config.warps)


def _step_lines(problem: Problem, config: DecodeConfig) -> list[str]:
    """Those of config.cuh that name a step of decode_steps.cuh."""
    x, w = problem.signature["a"], problem.signature["b"]
    if x.scale is None:
        return [
            f"using Codes = {product.codes_type(w, x.dtype)};",
            "using Step = WidenWeights<Codes, W_IS_PREPARED>;",
        ]
    instruction = _instruction(problem, config)
    assert instruction is not None
    if instruction.a == "f16":
        x_codes, w_codes = (product.codes_type(each, torch.float16) for each in (x, w))
        return [f"using Step = WidenBoth<{x_codes}, {w_codes}>;"]
    part, ptx, register = ("int", "s32", "r") if x.element == "int8" else ("float", "f32", "f")
    operands = f"{ptx}.{instruction.a}.{instruction.b}.{ptx}"
    return [
        f'EIGHT_BIT_MMA(Mma, {part}, "{operands}", "+{register}");',
        "using Step = AsStored<Mma>;",
    ]


def _scaling_line(problem: Problem) -> str:
    """The one that names a way of decode_scales.cuh."""
    if is_microscaled(w := problem.signature["b"]):
        scale = product.byte_scale_type(w)
        return f"template <class> struct ByteScales; using Scaling = ByteScales<{scale}>;"
    return (
        f"template <int> struct FloatScales; using Scaling = FloatScales<{_row_scales(problem)}>;"
    )


def _line_bytes(problem: Problem, config: DecodeConfig) -> tuple[int, int]:
    """A token's shared memory, for one warp and for the block. See decode_shape.cuh."""
    staged = config.depth * config.slice_k * problem.signature["a"].dtype.itemsize
    line = max(128, config.rows * 4, staged * bool(config.stages_x))
    return line, line * config.warps + 16 * product.codes_per_byte(problem)


def source_for(problem: Problem, config: DecodeConfig) -> Source:
    constants = {
        "TOKENS": config.tokens,
        "ROWS": config.rows,
        "WARPS": config.warps,
        "SLICE_K": config.slice_k,
        "DEPTH": config.depth,
        "BLOCKS_PER_SM": config.blocks_per_sm,
    }
    constants["WARP_LINE_BYTES"], constants["TOKEN_BYTES"] = _line_bytes(problem, config)
    tokens = "ThroughShared" if config.stages_x else "IntoRegisters"
    lines = (
        *_step_lines(problem, config),
        _scaling_line(problem),
        f"using Tokens = struct {tokens};",
    )
    return product.source_for("decode", problem, constants, *lines)


def _yields_to(problem: Problem) -> str | None:
    """With 9 to 16 tokens of 8 bits, that one is up to 12% faster on an H100."""
    return "cuda_tiled8" if problem.signature["a"].scale and problem.m > 8 else None


def _build(problem: Problem, config: DecodeConfig, device: torch.device) -> Launch:
    driver = product.load_driver()
    operands = product.ProductArgument(problem, config.prefetch_k, w_read_once=True)
    return driver.Launcher(
        source_for(problem, config),
        device.index,
        [operands.bytes],
        operands.fill,
        grid=(ceil_div(problem.n, config.rows), 1),
        threads=config.warps * 32,
        shared_bytes=problem.m * _line_bytes(problem, config)[1],
        early_start="early_start" in problem.target.features,
    )


SPEC = KernelSpec(
    name="cuda_decode",
    op="matmul",
    signatures=SignatureGrids(
        (signatures.HALVES + signatures.COMMON, signatures.COMMON),
        *signatures.HALVES_BY_MICROSCALED,
    ),
    traits=product.TRAITS | {"features": "mma", "max_m": MAX_TOKENS},
    rejects=product.rejects,
    configure=_configure,
    candidates=_candidates,
    instruction=_instruction,
    build=_build,
    priority=TUNED + 1,
    _reads_tiles=True,
    _reads_packing=product.reads_packing,
    _yields_to=_yields_to,
)
