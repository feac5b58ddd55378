"""Puts the portable kernel together for a grouped product."""

from typing import Any

import torch

from scalemul._formats.tensor_format import (
    TensorFormat,
    block_of,
    dense_format,
    has_global_scale,
    is_microscaled,
    values_per_byte,
)
from scalemul._kernels.quantize.bound import activation_recipe
from scalemul._kernels.triton import compiler, variants
from scalemul._kernels.triton.compiler import INT32, INT64, Variant
from scalemul._kernels.triton.operands import Bias, Matrix, Requantized, StackStrides
from scalemul._kernels.triton.tile_choice import PortableConfig
from scalemul._selection.expert_problems import GROUPED_K, GroupedProblem
from scalemul._selection.problem import MAX_ALIGNMENT

_INDICES = compiler.pointer(torch.int32)


def out_columns(problem: GroupedProblem) -> int:
    return problem.n // 2 if problem.activation else problem.n


def variant_for(problem: GroupedProblem, config: PortableConfig) -> Variant:
    from scalemul._kernels.triton import grouped_body

    operands, parts = variants.operands(problem, config), variants.parts(problem, config)
    m, _, *along_k = variants.sizes(problem, config)
    sizes = m, compiler.size(out_columns(problem)), *along_k
    # Each rounding of a quantizer is meant, and an activation's bits are the same without one.
    fuses = problem.activation is None and problem.requantized is None
    options = variants.options(problem, config, fuses)
    out = variants.matrix(problem.out_dtype, problem.out)
    if problem.op == GROUPED_K:
        arguments = *operands, out, _INDICES, compiler.size(problem.out.stack_stride), *sizes
        kernel = grouped_body.scalemul_ragged_k
        return Variant(kernel, problem.target, (*arguments, *parts), options)

    format = problem.requantized
    global_stride = INT64 if has_global_scale(problem.signature["b"]) else 0
    arguments = (
        *operands,
        problem.bias_dtype and Bias(compiler.pointer(problem.bias_dtype), INT64),
        *(_codes_and_scales(problem, format) if format else (out, None)),
        _INDICES,
        _INDICES if problem.source_rows else None,
        StackStrides(compiler.size(problem.b.stack_stride), INT64, global_stride, INT64),
        INT32,
        *sizes,
        *parts,
        problem.zeroes_rest,
        problem.activation,
        *(_quantizer(problem, format) if format else (None,) * 4),
    )
    return Variant(grouped_body.scalemul_ragged_rows, problem.target, arguments, options)


def _codes_and_scales(problem: GroupedProblem, format: TensorFormat) -> tuple[Matrix, Matrix]:
    """As a quantizer allocates them."""
    row_bytes = compiler.size(out_columns(problem) // values_per_byte(format))
    scales = compiler.pointer(torch.int8 if is_microscaled(format) else torch.float32)
    codes = Matrix(compiler.pointer(torch.int8, MAX_ALIGNMENT), row_bytes, 1)
    return codes, Matrix(scales, INT64, INT64)


def _quantizer(problem: GroupedProblem, format: TensorFormat) -> tuple[Any, ...]:
    """`rule`, QUANTIZED, ENCODE and CODEC."""
    from scalemul._kernels.quantize import passes

    assert format.scale is not None
    recipe, target = activation_recipe(format), problem.target
    rule = passes.micro_rule_of if is_microscaled(format) else passes.rule_of
    rounded_to = dense_format(problem.out_dtype, "out").element
    how = Requantized(
        rounded_to, format.scale.element, block_of(format)[1], values_per_byte(format)
    )
    return rule(recipe, target), how, *passes.encoder_of(format.element, False, target)
