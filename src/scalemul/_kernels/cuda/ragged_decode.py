"""Plans and launches ragged_decode.cu, the grouped mma.sync kernel for a few rows a group."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import decode, decode_choice, product, ragged_product
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.decode_choice import DecodeConfig, pipeline_of
from scalemul._selection.expert_problems import GROUPED, GroupedProblem
from scalemul._selection.spec import Launch

MAX_ROWS_PER_GROUP = 8  # on average. A longer group reads its weight again for each tile
MAX_TOKEN_TILES = 65535  # a grid's second dimension


def _rejects(problem: GroupedProblem) -> str | None:
    most = max(decode.MAX_TOKENS, MAX_ROWS_PER_GROUP * problem.groups)
    if problem.m > (most := min(most, MAX_TOKEN_TILES)):
        return f"{problem.groups} groups have {problem.m} rows, and it takes at most {most}"
    return ragged_product.rejects(problem)


def choose(problem: GroupedProblem) -> DecodeConfig:
    """The more blocks there are, the fewer warps each needs."""
    blocks_per_sm = _likely_rows(problem) / 32 / problem.target.processors
    return _config(problem, 8 if blocks_per_sm <= 2 else 4 if blocks_per_sm < 16 else 2)


def _likely_rows(problem: GroupedProblem) -> int:
    """Of the weights that get a token."""
    return min(problem.m, problem.groups) * problem.n


def _config(problem: GroupedProblem, warps: int) -> DecodeConfig:
    tokens = 8 if ragged_product.rows_per_group(problem) <= 4 or problem.m <= 8 else 16
    slice_k = 64 * product.codes_per_byte(problem)
    prefetch_k = max(product.PREFETCH_BYTES // _likely_rows(problem), 256)
    is_heavy = tokens == 16 and slice_k == 128 and problem.source_rows > 0  # it needs the registers
    config = DecodeConfig(tokens, 32, warps, slice_k, (12 if is_heavy else 16) // warps, prefetch_k)
    return decode_choice.fitted(problem, config)


def _candidates(problem: GroupedProblem) -> Iterator[DecodeConfig]:
    return (_config(problem, warps) for warps in (2, 4, 8))


def source_for(problem: GroupedProblem, config: DecodeConfig) -> Source:
    return decode.source_for(problem, config, "ragged_decode", ragged_product.constants(problem))


def _yields_to(problem: GroupedProblem) -> str | None:
    """Those are faster, unless their tiles, which never split K, leave half the card idle."""
    if 2 * ceil_div(_likely_rows(problem), 128) <= problem.target.processors:
        return None
    return "cuda_tiled8" if problem.signature["a"].scale else "cuda_tiled"


def _build(problem: GroupedProblem, config: DecodeConfig, device: torch.device) -> Launch:
    operands = ragged_product.StackArgument(problem, config.prefetch_k)
    token_tiles = ragged_product.most_token_tiles(problem, config.tokens)
    return product.load_driver().Launcher(
        source_for(problem, config),
        device.index,
        [operands.bytes],
        operands.fill,
        grid=(ceil_div(problem.n, config.rows), token_tiles),
        threads=config.warps * 32,
        shared_bytes=min(problem.m, config.tokens) * pipeline_of(problem, config).token_bytes,
        early_start="early_start" in problem.target.features,
    )


SPEC = replace(
    decode.SPEC,
    op=GROUPED,
    traits=product.TRAITS | {"features": "mma"},
    rejects=_rejects,
    configure=choose,
    candidates=_candidates,
    build=_build,
    _reads_tiles=False,
    _yields_to=_yields_to,
)
