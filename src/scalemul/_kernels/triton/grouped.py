"""Builds and launches the portable kernels for grouped products."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import block_of, has_global_scale
from scalemul._kernels.triton import arithmetic, compiler, matmul, ragged, tile_choice
from scalemul._kernels.triton.demands import importing_triton
from scalemul._kernels.triton.grouped_variants import out_columns, variant_for
from scalemul._kernels.triton.tile_choice import PortableConfig
from scalemul._kernels.triton.variants import scale_indexing
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, GroupedProblem
from scalemul._selection.spec import KernelSpec, Launch


def requantizes(problem: GroupedProblem) -> bool:
    """Whether a tile can hold whole blocks of the results, and so quantize them."""
    format = problem.requantized
    if format is None or block_of(format)[0] != 1 or has_global_scale(format):
        return False
    if problem.zeroes_rest:  # no layer asks for it, and see encoding_ptx
        return False
    return ragged.fewest_rows(problem) <= tile_choice.tallest_tile(problem)


def _loaded(problem: GroupedProblem, config: PortableConfig, index: int) -> tuple[Any, Any]:
    """The kernel on its grid, and its last arguments, from the sizes on."""
    with importing_triton():
        variant = variant_for(problem, config)
    grid = ragged.most_tiles(problem, config.tokens, config.rows), 1, 1
    sizes = problem.m, out_columns(problem), problem.k, arithmetic.lead_in(problem, config.tile_k)
    constants = variant.arguments[variant.kernel.arg_names.index("NAME") :]
    return compiler.loaded(variant, index)[grid], (*sizes, *constants)


def _stack_stride(part: Tensor | None, dims: int) -> int:
    """Of a part that has `dims` dimensions if each expert has its own."""
    return part.stride(0) if part is not None and part.dim() == dims and part.size(0) > 1 else 0


def _build_rows(problem: GroupedProblem, config: PortableConfig, device: torch.device) -> Launch:
    index = device.index
    multiply, last = _loaded(problem, config, index)
    x_blocks: Any = scale_indexing(problem, config, "a")
    w_blocks: Any = scale_indexing(problem, config, "b")
    x_strides, w_strides, y_strides = problem.a.strides, problem.b.strides, problem.out.strides

    def launch(
        a: Any,
        b: Any,
        offsets: Tensor,
        bias: Tensor | None,
        out: Any,
        sources: Any = None,
        counters: Tensor | None = None,  # the grid deals out the tiles
    ) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(a, b, offsets, bias, out, sources)
        w_scales, of_scales = None, (0, 0)
        if w_blocks:
            scale, whole = b.scale, b.global_scale
            matrix = scale.data_ptr(), *scale.stride()[-2:]
            w_scales = matrix, *w_blocks, 0 if whole is None else whole.data_ptr()
            of_scales = _stack_stride(scale, 3), _stack_stride(whole, 1)
        if problem.requantized:
            codes, scales = out.data, out.scale
            y: Any = (codes.data_ptr(), codes.size(1), 1), (scales.data_ptr(), *scales.stride())
        else:
            y = (out.data_ptr(), *y_strides), None
        return multiply(
            (a.data.data_ptr() if x_blocks else a.data_ptr(), *x_strides),
            (b.data.data_ptr() if w_blocks else b.data_ptr(), *w_strides),
            x_blocks and matmul.scale_arguments(a, x_blocks),
            w_scales,
            None if bias is None else (bias.data_ptr(), bias.stride(1)),
            *y,
            offsets.data_ptr(),
            sources.data_ptr() if problem.source_rows else None,
            (problem.b.stack_stride, *of_scales, _stack_stride(bias, 2)),
            problem.groups,
            *last,
            stream=torch._C._cuda_getCurrentRawStream(index),
        )

    return launch


def _build_k(problem: GroupedProblem, config: PortableConfig, device: torch.device) -> Launch:
    index = device.index
    multiply, last = _loaded(problem, config, index)
    x_blocks: Any = scale_indexing(problem, config, "a")
    w_blocks: Any = scale_indexing(problem, config, "b")

    def launch(a: Any, b: Any, offsets: Tensor, bias: None, out: Tensor) -> None:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(a, b, offsets, bias, out)
        return multiply(
            (a.data.data_ptr() if x_blocks else a.data_ptr(), *problem.a.strides),
            (b.data.data_ptr() if w_blocks else b.data_ptr(), *problem.b.strides),
            x_blocks and matmul.scale_arguments(a, x_blocks),
            w_blocks and matmul.scale_arguments(b, w_blocks),
            (out.data_ptr(), *problem.out.strides),
            offsets.data_ptr(),
            problem.out.stack_stride,
            *last,
            stream=torch._C._cuda_getCurrentRawStream(index),
        )

    return launch


def for_rows(dense: KernelSpec) -> KernelSpec:
    def rejects(problem: GroupedProblem) -> str | None:
        if problem.requantized and not requantizes(problem):
            return f"cannot quantize its results to {problem.requantized}"
        return dense.rejects(problem)

    return replace(dense, op=GROUPED, rejects=rejects, build=_build_rows, _reads_tiles=False)


_DENSE = matmul.SPEC, matmul.DEQUANT_SPEC, matmul.SCALED_SPEC
SPEC, DEQUANT_SPEC, SCALED_SPEC = ROWS_SPECS = tuple(map(for_rows, _DENSE))
K_SPECS = tuple(replace(spec, op=GROUPED_K, build=_build_k, _reads_tiles=False) for spec in _DENSE)
