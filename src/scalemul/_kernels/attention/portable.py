"""Plans and launches the portable attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.attention.heads import Cache, Heads
from scalemul._kernels.attention.problem import (
    PACKED,
    PAGED,
    AttentionProblem,
    signatures_for,
    why_too_long,
)
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import FLOAT, INT32, INT64, Value, Variant
from scalemul._kernels.triton.demands import TRAITS
from scalemul._kernels.triton.passes import launcher, variant_of
from scalemul._qtensor import QTensor
from scalemul._selection.spec import PORTABLE, KernelSpec, Launch
from scalemul._targets.instruction import Instruction, infer_instruction

SHORTEST_PART = 256  # as in portable_body.py
LONGEST_PART = 8192  # so that one long sequence among many short ones still spreads
MOST_PARTS = 64
MOST_PART_BYTES = 64 << 20
PROGRAMS_PER_PROCESSOR = 4


class Source(NamedTuple):
    address: Any
    page_stride: Any
    token_stride: Any
    head_stride: Any
    stride: Any
    scales: Any = None
    scale_page_stride: Any = None
    scale_token_stride: Any = None
    scale_head_stride: Any = None
    element: Any = None


class Batch(NamedTuple):
    starts: Any
    key_counts: Any
    sequences: Any
    tokens: Any
    keys: Any


class Pages(NamedTuple):
    table: Any = None
    row_stride: Any = None
    stride: Any = None
    count: Any = None
    size: Any = None


class Rule(NamedTuple):
    is_causal: Any
    window: Any
    cap: Any


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # query heads of one KV head, token after token
    keys: int
    warps: int
    stages: int
    parts: int = 1  # of each sequence's keys

    def __str__(self) -> str:
        parts = f", in up to {self.parts} parts" * (self.parts > 1)
        return f"{self.rows} rows by {self.keys} keys, {self.warps} warps{parts}"


def _tile_count(problem: AttentionProblem, rows: int) -> int:
    if problem.is_decode:
        return problem.m * ceil_div(problem.group, rows)
    return problem.m * problem.group // rows + problem.sequences + 1


def _parts_for(problem: AttentionProblem, rows: int) -> int:
    """From upper bounds, since the lengths are on the device."""
    tiles = max(problem.sequences, ceil_div(problem.m * problem.group, rows)) * problem.kv_heads
    wanted = PROGRAMS_PER_PROCESSOR * problem.target.processors // tiles
    if problem.page_size and rows < 64:
        wanted = max(wanted, problem.most_keys // LONGEST_PART)
    affordable = MOST_PART_BYTES // (problem.m * problem.heads * problem.k * 4)
    # A prompt by itself has too few keys for each query to repay a second kernel.
    useful = (problem.most_keys - problem.m * (not problem.is_decode)) // SHORTEST_PART
    return max(1, min(wanted, affordable, useful, MOST_PARTS))


def _configure(problem: AttentionProblem) -> AttentionTile:
    usual = ceil_div(problem.m * problem.group, max(problem.sequences, 1))
    is_roomy = problem.target.shared_memory >= 160 << 10
    rows = 16 if usual <= 16 else 64 if usual <= 64 or problem.k == 256 or not is_roomy else 128
    keys = 64 if problem.k <= (256 if is_roomy else 128) and problem.target.lanes == 32 else 32
    stages = 3 if is_roomy and problem.k < 256 and problem.target.backend == "cuda" else 2
    warps = 8 if rows * problem.k >= 128 * 128 and rows == 128 else 4
    return AttentionTile(rows, keys, warps, stages, _parts_for(problem, rows))


def _candidates(problem: AttentionProblem) -> Iterator[AttentionTile]:
    own = _configure(problem)
    yield from (replace(own, keys=keys, stages=2) for keys in (32, 64))


def _instruction(problem: AttentionProblem, tile: AttentionTile) -> Instruction | None:
    half = "fp16" if problem.has_scales else problem.signature["q"].element
    shape = tile.rows, tile.keys, problem.k
    return infer_instruction(problem.target, half, half, tile=shape, warps=tile.warps)


def _described(problem: AttentionProblem, operand: str) -> Source:
    layout, format = getattr(problem, operand), problem.format_of(operand)
    converts = format.element in problem.target.features and problem.target.backend == "cuda"
    dtype = format.dtype if format.scale is None or converts else torch.int8
    strides = (Value("i64", stride % 16 == 0) for stride in layout.outer_strides)
    step = 1 if layout.strides[1] == 1 else INT64
    source = Source(compiler.pointer(dtype, layout.alignment), *strides, step)  # type: ignore[call-arg]
    if format.scale is None:
        return source
    return Source(*source[:5], compiler.pointer(torch.float32), INT64, INT64, INT64, format.element)


def _source(t: Cache, layout: Heads) -> Source:
    strides = *layout.outer_strides, layout.strides[1]
    if isinstance(t, QTensor):
        scales = t.scale.data_ptr(), *layout.scale_strides
        return Source(t.data.data_ptr(), *strides, *scales, t.format.element)
    return Source(t.data_ptr(), *strides)


def _results(problem: AttentionProblem) -> tuple[Value, Value | None]:
    lse = compiler.pointer(torch.float32) if problem.returns_lse else None
    return compiler.pointer(problem.out_dtype, 16), lse


def variant_for(problem: AttentionProblem, tile: AttentionTile) -> Variant:
    indices, floats = compiler.pointer(torch.int32), compiler.pointer(torch.float32, 16)
    return variant_of(
        "attention.portable",
        problem.target,
        tile.warps,
        *(_described(problem, operand) for operand in problem.OPERANDS),
        Batch(None if problem.is_decode else indices, indices, INT32, INT32, INT32),
        Pages(indices, INT64, INT64, INT64, problem.page_size) if problem.page_size else Pages(),
        Rule(problem.causal, problem.window and INT32, problem.logit_cap and FLOAT),
        problem.bias_dtype and compiler.pointer(problem.bias_dtype),
        *(_results(problem) if tile.parts == 1 else (floats, floats)),
        INT32,
        INT32,
        FLOAT,
        problem.group,
        problem.k,
        tile.rows,
        tile.keys,
        kernel="attention",
        stages=tile.stages,
    )


def join_variant_for(problem: AttentionProblem, tile: AttentionTile) -> Variant:
    floats = compiler.pointer(torch.float32, 16)
    most, warps = (8, 1) if tile.parts <= 8 else (MOST_PARTS, 4)
    arguments = floats, floats, *_results(problem), INT32, problem.k, most
    return variant_of(
        "attention.portable", problem.target, warps, *arguments, kernel="attention_join"
    )


def _address(t: Tensor | None) -> int | None:
    return None if t is None else t.data_ptr()


def _build(problem: AttentionProblem, tile: AttentionTile, device: torch.device) -> Launch:
    programs = _tile_count(problem, tile.rows) * problem.kv_heads * tile.parts
    attend = launcher(variant_for(problem, tile), (programs, 1, 1), device)
    scale, cap = problem.score_factors
    rule, sizes = (
        Rule(problem.causal, problem.window, cap),
        (problem.sequences, problem.m, problem.n),
    )
    paging = *problem.table_strides, problem.pages, problem.page_size

    def launch(
        q: Tensor,
        k: Cache,
        v: Cache,
        starts: Tensor | None,
        counts: Tensor,
        table: Tensor | None,
        *last: Tensor | None,
    ) -> None:
        attend(
            _source(q, problem.q),
            _source(k, problem.keys),
            _source(v, problem.values),
            Batch(_address(starts), counts.data_ptr(), *sizes),
            Pages() if table is None else Pages(table.data_ptr(), *paging),
            rule,
            *map(_address, last),
            problem.kv_heads,
            tile.parts,
            scale,
        )

    if tile.parts == 1:
        return launch
    rows = problem.m * problem.heads
    join = launcher(join_variant_for(problem, tile), (rows, 1, 1), device)

    def launch_in_parts(*arguments: Any) -> None:
        *operands, out, lse = arguments
        outs = out.new_empty(tile.parts, rows, problem.k, dtype=torch.float32)
        lses = outs.new_empty(tile.parts, rows)
        launch(*operands, outs, lses)
        join(outs.data_ptr(), lses.data_ptr(), out.data_ptr(), _address(lse), tile.parts)

    return launch_in_parts


def _rejects(problem: AttentionProblem) -> str | None:
    if (half := problem.signature["q"].element) not in problem.target.features:
        return f"needs {half}, which {problem.target} lacks"
    return why_too_long(problem)


SPECS = tuple(
    KernelSpec(
        name="triton",
        op=op,
        signatures=signatures_for(op),
        traits=TRAITS,
        rejects=_rejects,
        configure=_configure,
        candidates=_candidates,
        instruction=_instruction,
        build=_build,
        priority=PORTABLE,
    )
    for op in (PACKED, PAGED)
)
