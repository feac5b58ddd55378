"""Builds and launches the portable `rope`."""

from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.attention import rope_reference, rows
from scalemul._kernels.attention.heads import Heads
from scalemul._kernels.attention.rope_operands import Paged, Side, Turn
from scalemul._kernels.attention.rope_problem import ROPE, RopeProblem
from scalemul._kernels.attention.rows import VECTOR_BYTES, RowsConfig
from scalemul._kernels.quantize.recipe import Recipe
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import INT32, INT64
from scalemul._kernels.triton.demands import TRAITS, padded
from scalemul._kernels.triton.passes import launcher, module_of, variant_of
from scalemul._selection.spec import PORTABLE, KernelSpec, Launch

WARPS = 4
MOST_VECTORS = 8  # that a thread holds of its rows
MOST_DIM = 4096  # a program holds whole rows in registers


def _vector(problem: RopeProblem) -> int:
    return VECTOR_BYTES // problem.out_dtype.itemsize


def _configure(problem: RopeProblem) -> RowsConfig:
    """The fewest rows that give each thread a whole vector of every part, if registers allow."""
    at_once, dim = WARPS * problem.target.lanes * _vector(problem), padded(problem.k)
    parts = (
        problem.width // 2 if problem.style == "neox" else problem.width,
        problem.k - problem.width,
    )
    narrowest = min(dim // 2, *(padded(part) for part in parts if part))
    count = min(at_once // max(narrowest, _vector(problem)), at_once * MOST_VECTORS // dim)
    return RowsConfig(max(count, 1), WARPS)


def _side(layout: Heads, heads: int, problem: RopeProblem, config: RowsConfig) -> Side:
    return Side(*rows.strides_of(layout), heads, rows.programs_in_band(problem.m, heads, config))


def _paged(cache: Heads) -> Paged:
    return Paged(cache.page_stride, *rows.strides_of(cache), *cache.scale_strides)


def _programs(problem: RopeProblem, config: RowsConfig) -> tuple[int, int]:
    """The bands, and the programs in each."""
    counts = problem.n, problem.kv_heads, problem.kv_heads * bool(problem.write)
    in_band = sum(rows.programs_in_band(problem.m, heads, config) for heads in counts)
    return ceil_div(problem.m, config.rows), in_band


def _rejects(problem: RopeProblem) -> str | None:
    if problem.k > MOST_DIM:
        return f"the head size is {problem.k}, and it takes at most {MOST_DIM}"
    bands, in_band = _programs(problem, config := _configure(problem))
    return rows.why_too_many(bands * in_band, max(problem.n, problem.kv_heads), config)


def _described_side(layout: Heads) -> Side:
    return Side(*rows.described(rows.strides_of(layout)), INT32, INT32)


def _described_cache(cache: Heads) -> Paged:
    strides = rows.described(rows.strides_of(cache))
    return Paged(compiler.size(cache.page_stride), *strides, INT64, INT64, INT64)


def _described_write(problem: RopeProblem) -> tuple[Any, ...]:
    """The kernel's parameters from `v` to `v_paged`."""
    if not (write := problem.write):
        return (None,) * 12
    is_fp8, caches = problem.signature["kv"].scale is not None, (write.k_cache, write.v_cache)
    dtype = torch.int8 if is_fp8 else problem.out_dtype
    return (
        compiler.pointer(problem.out_dtype, write.v.alignment),
        compiler.pointer(write.slots_dtype),
        INT64,
        INT64,
        *(compiler.pointer(dtype, cache.alignment) for cache in caches),
        *[compiler.pointer(torch.float32) if is_fp8 else None] * 2,
        INT64,
        rows.described(rows.strides_of(write.v)),
        *map(_described_cache, caches),
    )


def _encoding(problem: RopeProblem) -> tuple[Any, ...]:
    """The kernel's parameters from `rule` to `NAN_CODE`, which is an int8."""
    format, target, is_static = problem.signature["kv"], problem.target, not problem.has_row_scales
    if format.scale is None:
        return (None,) * 4
    quantizer, code = module_of("quantize.passes", target), rope_reference.nan_code(format)
    rule = quantizer.rule_of(Recipe(format), target, is_static)
    return rule, *quantizer.encoder_of(format.element, is_static, target), (code ^ 128) - 128


def variant_for(problem: RopeProblem, config: RowsConfig) -> compiler.Variant:
    dtype, sides, is_neox = problem.out_dtype, (problem.a, problem.b), problem.style == "neox"
    return variant_of(
        "attention.rope",
        problem.target,
        config.warps,
        compiler.pointer(problem.positions_dtype),
        INT64,
        compiler.pointer(problem.table_dtype, problem.table.alignment),
        INT64,
        *(compiler.pointer(dtype, side.alignment) for side in sides),
        *[compiler.pointer(dtype, 16)] * 2 if not problem.inplace else (None, None),
        *_described_write(problem),
        *map(_described_side, sides),
        rows.described(rows.strides_of(problem.table)),
        INT64,
        INT32,
        Turn(problem.k, problem.width, is_neox, problem.inplace, config.rows, _vector(problem)),
        *_encoding(problem),
        fuses=False,  # each rounding of the quantizer is meant, and so the bits are the reference's
    )


def _build(problem: RopeProblem, config: RowsConfig, device: torch.device) -> Launch:
    (bands, in_band), write, inplace = _programs(problem, config), problem.write, problem.inplace
    launch = launcher(variant_for(problem, config), (bands * in_band, 1, 1), device)
    is_fp8, page_size = problem.signature["kv"].scale is not None, write.page_size if write else 0
    rest: tuple[Any, ...] = (None,) * 12
    if write:
        rest = page_size, rows.strides_of(write.v), _paged(write.k_cache), _paged(write.v_cache)
    rest += (
        _side(problem.a, problem.n, problem, config),
        _side(problem.b, problem.kv_heads, problem, config),
        rows.strides_of(problem.table),
        problem.m,
        in_band,
    )

    def writing(v: Tensor, k_cache: Any, v_cache: Any, slots: Tensor) -> tuple[Any, ...]:
        scales: tuple[int | None, ...] = None, None
        if is_fp8:
            scales = k_cache.scale.data_ptr(), v_cache.scale.data_ptr()
            k_cache, v_cache = k_cache.data, v_cache.data
        where = slots.data_ptr(), slots.stride(0), k_cache.shape[0] * page_size
        return v.data_ptr(), *where, k_cache.data_ptr(), v_cache.data_ptr(), *scales

    def rope(positions: Tensor, q: Tensor, k: Tensor, cos_sin: Tensor, *others: Any) -> None:
        table = positions.data_ptr(), positions.stride(0), cos_sin.data_ptr(), cos_sin.shape[0]
        outs = (None, None) if inplace else (others[4].data_ptr(), others[5].data_ptr())
        written = writing(*others[:4]) if write else ()
        launch(*table, q.data_ptr(), k.data_ptr(), *outs, *written, *rest)

    return rope


SPEC = KernelSpec(
    name="triton",
    op=ROPE,
    signatures=rope_reference.SPEC.signatures,
    traits=TRAITS,
    rejects=_rejects,
    configure=_configure,
    candidates=lambda problem: rows.configs_around(_configure(problem)),
    build=_build,
    priority=PORTABLE,
)
