"""Builds and launches the portable kernel, which takes any shape and any stride."""

from typing import Any

import torch
from torch import Tensor

from scalemul._errors import KernelLoadError
from scalemul._formats.blocks import ceil_div
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.signature import SignatureGrids
from scalemul._kernels import signatures
from scalemul._kernels.triton import compiler, tile_choice
from scalemul._kernels.triton.compiler import Value, Variant
from scalemul._kernels.triton.operands import Bias, Matrix, Scales
from scalemul._kernels.triton.tile_choice import PortableConfig
from scalemul._selection.problem import MAX_ALIGNMENT, Layout, Problem
from scalemul._selection.spec import PORTABLE, KernelSpec, Launch

BAND = 8
SUM_ROWS = 512
_INT32, _INT64 = Value("i32"), Value("i64")


def _rejects(problem: Problem) -> str | None:
    if problem.signature["a"].element == "bf16" and "bf16" not in problem.target.features:
        return f"needs BF16, which {problem.target} lacks"
    return None


def _matrix(dtype: torch.dtype, layout: Layout) -> Matrix:
    return Matrix(compiler.pointer(dtype, layout.alignment), *map(compiler.stride, layout.strides))


def _step_constants(problem: Problem, config: PortableConfig) -> tuple[Any, ...]:
    """STEP, WIDEN and CODEC."""
    from scalemul._kernels.triton import steps

    x, w = problem.signature["a"], problem.signature["b"]
    if w.scale is None:
        return steps.plain_dot, None, None
    if "mma" in problem.target.features and x.dtype.itemsize == 2:
        ptx = steps.widening_ptx(FP8_ELEMENTS[w.element], x.dtype)
        return steps.widen_dot_scale, steps.widen_by_ptx, ptx
    return steps.widen_dot_scale, steps.widen_by_bits, w.element


def variants_for(problem: Problem, config: PortableConfig) -> list[Variant]:
    """The product, and after it the kernel that adds up a split K."""
    from scalemul._kernels.triton import body

    target, x, w = problem.target, problem.signature["a"], problem.signature["b"]
    row_offset, k_offset = problem.b.block_offset
    # A shift of 0 is compiled in, since any run-time shift costs the main loop 4 to 14%.
    tile_shift = _INT32 if w.scale and w.scale.block[1] > config.tile_k else 0
    scale_matrix = Matrix(compiler.pointer(torch.float32), _INT64, _INT64)
    scales = Scales(scale_matrix, _INT32, _INT32, tile_shift)
    bias = problem.bias_dtype and Bias(compiler.pointer(problem.bias_dtype), _INT64)
    out = _matrix(problem.out_dtype, problem.out)
    parts = _matrix(torch.float32, Layout((problem.n, 1), MAX_ALIGNMENT))
    sizes = Value(compiler.size(problem.m).type), compiler.size(problem.n)
    early_start = "early_start" in target.features
    common = (("enable_fp_fusion", True), *[("launch_pdl", True)] * early_start)
    options: dict[str, Any] = {"num_warps": config.warps, "num_stages": config.stages}
    instruction = tile_choice.instruction_of(problem, config)
    if instruction and instruction.family == "mfma":
        options["matrix_instr_nonkdim"] = instruction.shape[0]

    arguments = (
        _matrix(x.dtype, problem.a),
        # Bytes, because not every target can so much as load an FP8 type.
        _matrix(torch.int8 if w.scale else w.dtype, problem.b),
        w.scale and scales,
        *((bias, out) if config.splits == 1 else (None, parts)),
        *sizes,
        compiler.size(problem.k),
        compiler.size(k_offset),
        f"scalemul_triton_{x.element}_{w.element}_{config.tokens}x{config.rows}",
        *_step_constants(problem, config),
        config.tokens,
        config.rows,
        config.tile_k,
        BAND,
        bool(w.scale and w.scale.block[0] % config.rows == row_offset % config.rows == 0),
        problem.k % config.tile_k != 0 or k_offset != 0,
        early_start,
    )
    product = Variant(body.scalemul_portable, target, arguments, (*options.items(), *common))
    if config.splits == 1:
        return [product]
    summing = parts.pointer, bias, out, *sizes, config.splits, SUM_ROWS, early_start
    return [product, Variant(body.scalemul_sum_splits, target, summing, common)]


def _build(problem: Problem, config: PortableConfig, device: torch.device) -> Launch:
    try:
        variants = variants_for(problem, config)
    except ImportError as error:
        raise KernelLoadError(f"Triton cannot be imported ({error})") from error
    m, n, k, index = problem.m, problem.n, problem.k, device.index
    kernels = [compiler.loaded(variant, index) for variant in variants]
    multiply = kernels[0][ceil_div(m, config.tokens) * ceil_div(n, config.rows), config.splits, 1]
    sum_splits = kernels[-1][m, ceil_div(n, SUM_ROWS), 1]

    # A launch takes every parameter, and ignores those that were compiled in.
    (row_offset, k_offset), scale = problem.b.block_offset, problem.signature["b"].scale
    sizes = m, n, k, k_offset, *variants[0].arguments[9:]
    sum_sizes = m, n, *variants[-1].arguments[5:]
    blocks = scale and (row_offset, _log2(scale.block[0]), _log2(scale.block[1] // config.tile_k))
    x_strides, w_strides, y_strides = problem.a.strides, problem.b.strides, problem.out.strides

    def launch(a: Tensor, b: Any, bias: Tensor | None, out: Tensor) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(a, b, bias, out)
        x, y = (a.data_ptr(), *x_strides), (out.data_ptr(), *y_strides)
        w = (b.data.data_ptr() if blocks else b.data_ptr(), *w_strides)
        scales = blocks and ((b.scale.data_ptr(), *b.scale.stride()), *blocks)
        addend = None if bias is None else (bias.data_ptr(), bias.stride(0))
        stream = torch._C._cuda_getCurrentRawStream(index)
        if config.splits == 1:
            return multiply(x, w, scales, addend, y, *sizes, stream=stream)
        parts = out.new_empty(config.splits * m * n, dtype=torch.float32)
        multiply(x, w, scales, None, (parts.data_ptr(), n, 1), *sizes, stream=stream)
        return sum_splits(parts.data_ptr(), addend, y, *sum_sizes, stream=stream)

    return launch


def _log2(power: int) -> int:
    return power.bit_length() - 1


SPEC = KernelSpec(
    name="triton",
    op="matmul",
    signatures=SignatureGrids(*signatures.WEIGHT_ONLY.grids, *signatures.DENSE.grids),
    traits={"backends": ("cuda", "hip"), "versions": {"triton": "3.6"}},
    rejects=_rejects,
    configure=tile_choice.choose,
    candidates=tile_choice.candidates,
    instruction=tile_choice.instruction_of,
    build=_build,
    priority=PORTABLE,
)
