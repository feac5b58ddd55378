"""Plans and launches decode.cu, the mma.sync kernel for a few tokens."""

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import SignatureGrids
from scalemul._formats.tensor_format import block_of, is_microscaled
from scalemul._kernels import signatures
from scalemul._kernels.cuda import decode_choice, product
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.decode_choice import DecodeConfig, pipeline_of
from scalemul._kernels.cuda.product_argument import ProductArgument
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction, infer_instruction

MAX_TOKENS = 16
MIN_TILED_CODES = 1 << 22  # a smaller weight does not repay the tiled kernel's start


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
    row_scales = 2 if block_of(w)[0] == 1 else 1
    return f"template <int> struct FloatScales; using Scaling = FloatScales<{row_scales}>;"


def source_for(
    problem: Problem,
    config: DecodeConfig,
    name: str = "decode",
    more: dict[str, int] | None = None,
    *more_lines: str,
) -> Source:
    pipeline = pipeline_of(problem, config)
    constants = {
        "TOKENS": config.tokens,
        "ROWS": config.rows,
        "WARPS": config.warps,
        "SLICE_K": config.slice_k,
        "DEPTH": pipeline.depth,
        "BLOCKS_PER_SM": config.blocks_per_sm,
        "X_IS_STAGED": pipeline.stages_x,
        "WARP_LINE_BYTES": pipeline.warp_line_bytes,
        "TOKEN_BYTES": pipeline.token_bytes,
    }
    lines = *_step_lines(problem, config), _scaling_line(problem), *more_lines
    return product.source_for(name, problem, constants | (more or {}), *lines)


def _yields_to(problem: Problem) -> str | None:
    """Those are up to 25% faster on an H100: from 9 tokens, or where K is too short to share."""
    is_large = problem.n * problem.k >= MIN_TILED_CODES
    is_flat = is_large and problem.k <= decode_choice.SHORT_K
    if problem.signature["a"].scale:
        return "cuda_tiled8" if problem.m > 8 or is_flat else None
    gains = is_flat or (is_large and product.is_prepared(problem) and not _holds_its_own(problem))
    return "cuda_tiled" if problem.m > 8 and gains else None


def _holds_its_own(problem: Problem) -> bool:
    """On 8-bit codes, with byte scales or where one or two blocks an SM just fill the card."""
    per_sm = decode_choice.row_tiles_per_sm(problem)
    fills_card = 0.9 <= per_sm <= 1 or 1.8 <= per_sm <= 2
    is_8_bit = product.codes_per_byte(problem) == 1
    return is_8_bit and (fills_card or is_microscaled(problem.signature["b"]))


def _build(problem: Problem, config: DecodeConfig, device: torch.device) -> Launch:
    driver = product.load_driver()
    operands = ProductArgument(problem, config.prefetch_k, w_read_once=True)
    return driver.Launcher(
        source_for(problem, config),
        device.index,
        [operands.bytes],
        operands.fill,
        grid=(ceil_div(problem.n, config.rows), 1),
        threads=config.warps * 32,
        shared_bytes=problem.m * pipeline_of(problem, config).token_bytes,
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
    configure=decode_choice.choose,
    candidates=decode_choice.candidates_to_time,
    instruction=_instruction,
    build=_build,
    priority=TUNED + 1,
    _reads_tiles=True,
    _reads_packing=product.reads_packing,
    _yields_to=_yields_to,
)
