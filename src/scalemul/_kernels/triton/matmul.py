"""Builds and launches the portable kernels, which between them take any formats and any strides."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import SignatureGrids
from scalemul._formats.tensor_format import DENSE_FORMATS, FP32_SCALED_FORMATS, block_of
from scalemul._kernels import signatures
from scalemul._kernels.triton import arithmetic, block_scaled, compiler, tile_choice
from scalemul._kernels.triton.demands import TRAITS, importing_triton
from scalemul._kernels.triton.tile_choice import PortableConfig
from scalemul._kernels.triton.variants import SUM_ROWS, scale_indexing, variants_for
from scalemul._selection.problem import Problem
from scalemul._selection.spec import PORTABLE, KernelSpec, Launch

NO_NEED_TO_DEQUANTIZE = "is not needed, since the scale blocks run along the summed axis"


def lacks_bf16(problem: Problem) -> str | None:
    has_bf16 = any(format.element == "bf16" for _, format in problem.signature.roles)
    if has_bf16 and "bf16" not in problem.target.features:
        return f"needs BF16, which {problem.target} lacks"
    return None


def _rejects(problem: Problem) -> str | None:
    return lacks_bf16(problem) or arithmetic.why_scaled_by_element(problem)


def _dequant_rejects(problem: Problem) -> str | None:
    if not arithmetic.scaled_by_element(problem):
        return NO_NEED_TO_DEQUANTIZE
    return lacks_bf16(problem)


def scale_arguments(q: Any, indexing: tuple[int, ...]) -> tuple[Any, ...]:
    scale, whole = q.scale, q.global_scale
    return (
        (scale.data_ptr(), *scale.stride()),
        *indexing,
        0 if whole is None else whole.data_ptr(),
    )


def _build(problem: Problem, config: PortableConfig, device: torch.device) -> Launch:
    with importing_triton():
        variants = variants_for(problem, config)
    m, n, k, index = problem.m, problem.n, problem.k, device.index
    kernels = [compiler.loaded(variant, index) for variant in variants]
    multiply = kernels[0][ceil_div(m, config.tokens) * ceil_div(n, config.rows), config.splits, 1]
    sum_splits = kernels[-1][m, ceil_div(n, SUM_ROWS), 1]

    # A launch takes every parameter, and ignores those that were compiled in.
    sizes = m, n, k, arithmetic.lead_in(problem, config.tile_k), *variants[0].arguments[10:]
    sum_sizes = m, n, *variants[-1].arguments[5:]
    x_blocks: Any = scale_indexing(problem, config, "a")
    w_blocks: Any = scale_indexing(problem, config, "b")
    x_strides, w_strides, y_strides = problem.a.strides, problem.b.strides, problem.out.strides

    def launch(a: Any, b: Any, bias: Tensor | None, out: Tensor) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(a, b, bias, out)
        operands = (
            (a.data.data_ptr() if x_blocks else a.data_ptr(), *x_strides),
            (b.data.data_ptr() if w_blocks else b.data_ptr(), *w_strides),
            x_blocks and scale_arguments(a, x_blocks),
            w_blocks and scale_arguments(b, w_blocks),
        )
        y = out.data_ptr(), *y_strides
        addend = None if bias is None else (bias.data_ptr(), bias.stride(0))
        stream = torch._C._cuda_getCurrentRawStream(index)
        if config.splits == 1:
            return multiply(*operands, addend, y, *sizes, stream=stream)
        parts = out.new_empty(config.splits * m * n, dtype=torch.float32)
        multiply(*operands, None, (parts.data_ptr(), n, 1), *sizes, stream=stream)
        return sum_splits(parts.data_ptr(), addend, y, *sum_sizes, stream=stream)

    return launch


SPEC = KernelSpec(
    name="triton",
    op="matmul",
    signatures=signatures.EVERY,
    traits=TRAITS,
    rejects=_rejects,
    configure=tile_choice.choose,
    candidates=tile_choice.candidates,
    instruction=tile_choice.instruction_of,
    build=_build,
    priority=PORTABLE,
    batch_invariant=True,
    _reads_tiles=True,
    _yields_to=lambda problem: "triton_scaled" if block_scaled.is_native(problem) else None,
)

_DENSE = DENSE_FORMATS.values()
_ACROSS_K = [format for format in FP32_SCALED_FORMATS if block_of(format)[1] == 1]
DEQUANT_SPEC = dataclasses.replace(
    SPEC,
    name="triton_dequant",
    # Any two quantized operands may start at different places in their blocks.
    signatures=SignatureGrids(
        (_DENSE, _ACROSS_K), (_ACROSS_K, _DENSE), (FP32_SCALED_FORMATS, FP32_SCALED_FORMATS)
    ),
    rejects=_dequant_rejects,
)

# It is registered after `triton`, so it runs unasked only where that one yields to it.
SCALED_SPEC = KernelSpec(
    name="triton_scaled",
    op="matmul",
    signatures=block_scaled.SIGNATURES,
    traits=SPEC.traits,
    rejects=block_scaled.rejects,
    configure=block_scaled.choose,
    candidates=block_scaled.candidates,
    instruction=block_scaled.instruction_of,
    build=_build,
    priority=PORTABLE,
    batch_invariant=True,
)
