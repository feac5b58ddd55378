"""Puts the portable kernel together for a problem: its parts, and the types of its arguments."""

from dataclasses import replace
from typing import Any

import torch

from scalemul._formats.blocks import WHOLE
from scalemul._formats.tensor_format import block_of, has_global_scale, is_microscaled
from scalemul._kernels.triton import arithmetic, block_scaled, compiler, ragged, tile_choice
from scalemul._kernels.triton.block_scaled import BlockScaledConfig
from scalemul._kernels.triton.compiler import INT32, INT64, Value, Variant
from scalemul._kernels.triton.operands import Bias, Handling, Matrix, Scales
from scalemul._kernels.triton.tile_choice import PortableConfig
from scalemul._selection.expert_problems import GROUPED, GROUPED_K
from scalemul._selection.problem import MAX_ALIGNMENT, Layout, Problem

BAND = 8
SUM_ROWS = 512
_Options = tuple[tuple[str, Any], ...]


def variants_for(problem: Problem, config: PortableConfig) -> list[Variant]:
    """The product, and after it the kernel that adds up a split K."""
    from scalemul._kernels.triton import body

    target = problem.target
    bias = problem.bias_dtype and Bias(compiler.pointer(problem.bias_dtype), INT64)
    out = matrix(problem.out_dtype, problem.out)
    sums = matrix(torch.float32, Layout((problem.n, 1), MAX_ALIGNMENT))
    results = (bias, out) if config.splits == 1 else (None, sums)
    m, n, *along_k = sizes(problem, config)
    arguments = *operands(problem, config), *results, m, n, *along_k, *parts(problem, config)
    product = Variant(body.scalemul_portable, target, arguments, options(problem, config))
    if config.splits == 1:
        return [product]
    summing = sums.pointer, bias, out, m, n, config.splits, SUM_ROWS, _starts_early(problem)
    return [product, Variant(body.scalemul_sum_splits, target, summing, _common_options(problem))]


def operands(problem: Problem, config: PortableConfig) -> tuple[Any, ...]:
    """x, w and their scales."""
    x, w = (_handling(problem, config, role) for role in "ab")
    return (
        # Codes to be widened are bytes, because not every target can so much as load their type.
        matrix(torch.int8 if x.codec else problem.signature["a"].dtype, problem.a),
        matrix(torch.int8 if w.codec else problem.signature["b"].dtype, problem.b),
        *(_scales(problem, config, role) for role in "ab"),
    )


def sizes(problem: Problem, config: PortableConfig) -> tuple[Value, ...]:
    """m, n, k and lead_in. Loads are wide only along an axis whose end is known to be aligned."""
    is_m_major = problem.a.strides[0] == 1 != problem.a.strides[1]
    lead_in = arithmetic.lead_in(problem, config.tile_k)
    m, *rest = map(compiler.size, (problem.m, problem.n, problem.k, lead_in))
    return m if is_m_major else Value(m.type), *rest


def parts(problem: Problem, config: PortableConfig) -> tuple[Any, ...]:
    """What every product has compiled in, from NAME to EARLY_START."""
    x, w = (_handling(problem, config, role) for role in "ab")
    is_whole = problem.k % config.tile_k == arithmetic.lead_in(problem, config.tile_k) == 0
    return (
        _name(problem, config),
        _step(x, w),
        _widener(problem, x.dtype or w.dtype),
        x,
        w,
        config.tokens,
        config.rows,
        config.tile_k,
        BAND,
        not is_whole or problem.op == GROUPED_K,
        _starts_early(problem),
    )


def options(problem: Problem, config: PortableConfig, fuses: bool = True) -> _Options:
    """`fuses` lets the compiler make one rounding of a multiplication's and an addition's."""
    own: dict[str, Any] = {"num_warps": config.warps, "num_stages": config.stages}
    chooser = block_scaled if isinstance(config, BlockScaledConfig) else tile_choice
    instruction = chooser.instruction_of(problem, config)
    if instruction and instruction.family == "mfma":
        own["matrix_instr_nonkdim"] = instruction.shape[0]
    return *own.items(), *_common_options(problem, fuses)


def _common_options(problem: Problem, fuses: bool = True) -> _Options:
    return ("enable_fp_fusion", fuses), *[("launch_pdl", True)] * _starts_early(problem)


def _starts_early(problem: Problem) -> bool:
    return "early_start" in problem.target.features


def scale_indexing(problem: Problem, config: PortableConfig, role: str) -> tuple[int, ...] | None:
    """The offsets and shifts of the operand's Scales, if it has scales."""
    format, (row_offset, k_offset) = problem.signature[role], getattr(problem, role).block_offset
    if format.scale is None:
        return None
    rows, columns = block_of(format)
    unit = config.tile_k if arithmetic.scaled_at(problem, role) == "tile" else 1
    along_k = (0, 0) if columns == WHOLE else (k_offset // unit, _log2(columns // unit))
    return row_offset, _log2(rows), *along_k


def _log2(power: int) -> int:
    return power.bit_length() - 1


def matrix(dtype: torch.dtype, layout: Layout) -> Matrix:
    return Matrix(compiler.pointer(dtype, layout.alignment), *map(compiler.stride, layout.strides))


def _scales(problem: Problem, config: PortableConfig, role: str) -> Scales | None:
    if (indexing := scale_indexing(problem, config, role)) is None:
        return None
    if is_microscaled(format := problem.signature[role]):
        global_scale = compiler.pointer(torch.float32) if has_global_scale(format) else 0
        held = Matrix(compiler.pointer(torch.int8), INT64, INT64)
        return Scales(held, INT32, indexing[1], INT32, indexing[3], global_scale)
    k_stride = 0 if block_of(problem.signature[role])[1] == WHOLE else INT64
    # A shift of 0 is compiled in, since any run-time shift costs the main loop 4 to 14%.
    along_k = INT32 if indexing[-1] else 0
    held = Matrix(compiler.pointer(torch.float32), INT64, k_stride)
    return Scales(held, INT32, INT32, along_k, along_k, 0)


def _handling(problem: Problem, config: PortableConfig, role: str) -> Handling:
    format, side = problem.signature[role], config.tokens if role == "a" else config.rows
    wide = arithmetic.dot_elements(problem, config.tile_k)["ba".index(role)]
    is_cut_up = format.scale is None and wide == "bf16"  # which the step does itself
    dtype = None if wide == format.element or is_cut_up else wide
    codec = format.element if dtype and format.scale else None
    if dtype and codec and codec != "e2m1" and _widens_by_ptx(problem, dtype):
        from scalemul._kernels.triton import widening

        codec = widening.widening_ptx(format.element, dtype)
    handling = Handling(
        dtype,
        codec,
        arithmetic.scaled_at(problem, role),
        tile_choice.has_one_scale(problem, role, side),
        arithmetic.pieces(problem, role),
        getattr(problem, role).is_tiled,
        format.element,
        format.scale.element if format.scale else None,
        *arithmetic.per_byte(problem, role),
        ragged.is_picked(problem, role),
        ragged.is_trimmed(problem, role),
    )
    if not is_microscaled(format):
        return handling
    rows, columns = arithmetic.per_scale(problem, role, side, config.tile_k)
    handling = replace(handling, rows_per_scale=rows, k_per_scale=columns)
    if isinstance(config, BlockScaledConfig):
        emulated_in = None if block_scaled.is_native(problem) else "bf16"
        element = block_scaled.dot_format(problem, role).element
        return replace(handling, scaled_at="dot", folded_in=emulated_in, dot_element=element)
    has_arithmetic = wide != "bf16" or _widens_by_ptx(problem, wide)
    return replace(handling, folded_in=wide if has_arithmetic else "fp32")


def _widens_by_ptx(problem: Problem, dtype: str) -> bool:
    return "mma" in problem.target.features and dtype != "fp32"


def _widener(problem: Problem, dtype: str | None) -> Any:
    from scalemul._kernels.triton import widening

    if dtype is None:
        return None
    return widening.widen_by_ptx if _widens_by_ptx(problem, dtype) else widening.widen_by_bits


def _step(x: Handling, w: Handling) -> Any:
    from scalemul._kernels.triton import steps

    moments = {x.scaled_at, w.scaled_at}
    if "dot" in moments:
        return steps.block_scaled_dot
    if x.pieces > 1 or w.pieces > 1:
        return steps.dot_in_pieces
    if "fold" in moments:  # which leaves no 8-bit sum to drift
        return steps.dot_then_scale if "tile" in moments else steps.plain_dot
    return steps.plain_dot if moments == {None} else steps.dot_then_scale


def _name(problem: Problem, config: PortableConfig) -> str:
    kernel = "triton_dequant" if arithmetic.why_scaled_by_element(problem) else "triton"
    if isinstance(config, BlockScaledConfig):
        kernel = "triton_scaled"
    a, b = (problem.signature[role].element for role in "ab")
    schedule = {GROUPED: "_grouped", GROUPED_K: "_grouped_k"}.get(problem.op, "")
    gated = "_gated" * ragged.is_gated(problem)
    return f"scalemul_{kernel}_{a}_{b}_{config.tokens}x{config.rows}{schedule}{gated}"
