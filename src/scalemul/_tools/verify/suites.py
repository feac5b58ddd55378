"""What differs from op to op: its cases, and how one becomes a problem and a trial."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from scalemul._formats.signature import FormatSignature
from scalemul._kernels.attention.merge_problem import MERGE
from scalemul._kernels.attention.problem import PACKED, PAGED
from scalemul._kernels.attention.rope_problem import ROPE
from scalemul._selection.described_experts import described_grouped, described_moe
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, MOE
from scalemul._selection.layout_names import described_problem
from scalemul._selection.problem import Problem
from scalemul._selection.route_problem import ROUTE
from scalemul._targets import Target
from scalemul._tools.verify import cases, operands
from scalemul._tools.verify.attention import calls, merge, rope
from scalemul._tools.verify.attention.caches import variants
from scalemul._tools.verify.attention.cases import packed_cases, paged_cases
from scalemul._tools.verify.attention.rope_cases import rope_cases
from scalemul._tools.verify.cases import Case, Depth
from scalemul._tools.verify.experts import grouped, layer, route
from scalemul._tools.verify.experts.grouped_cases import column_cases, row_cases
from scalemul._tools.verify.experts.layer_cases import layer_cases
from scalemul._tools.verify.experts.route_cases import route_cases
from scalemul._tools.verify.sizes import resized
from scalemul._tools.verify.trial import Trial


class Suite(NamedTuple):
    cases: Callable[[FormatSignature, Depth, bool], list[Case]]  # in the standard layout
    problem: Callable[[FormatSignature, Any, Target, str | None], Problem]
    trial: Callable[[FormatSignature, Any, bool], Trial]
    # The case itself, and then the forms of it to offer a kernel that declines it.
    variants: Callable[[Any, FormatSignature], Iterator[Case]] = resized


SUITES = {
    "matmul": Suite(cases.product_cases, operands.problem_for, operands.trial),
    GROUPED: Suite(row_cases, grouped.problem_for, grouped.trial),
    GROUPED_K: Suite(column_cases, grouped.problem_for, grouped.trial),
    MOE: Suite(layer_cases, layer.problem_for, layer.trial),
    ROUTE: Suite(route_cases, route.problem_for, route.trial),
    PACKED: Suite(packed_cases, calls.problem_for, calls.trial, variants),
    PAGED: Suite(paged_cases, calls.problem_for, calls.trial, variants),
    MERGE: Suite(merge.merge_cases, merge.problem_for, merge.trial),
    ROPE: Suite(rope_cases, rope.problem_for, rope.trial, variants),
}

# The problem of an op with two operands, from a target, formats and sizes.
DESCRIBED: dict[str, Callable[..., Problem]] = {
    "matmul": functools.partial(described_problem, "matmul"),
    GROUPED: functools.partial(described_grouped, GROUPED, groups=4),
    GROUPED_K: functools.partial(described_grouped, GROUPED_K, groups=4),
    MOE: functools.partial(described_moe, groups=4, top_k=2),
}


def cases_for(
    op: str,
    signature: FormatSignature,
    depth: Depth,
    on_gpu: bool,
    reads_tiles: bool,
    packings: Mapping[str, Depth],
) -> list[Case]:
    """In the standard layout, and then in each of `packings` to its own depth."""
    standard = SUITES[op].cases
    found = [
        each for each in standard(signature, depth, on_gpu) if reads_tiles or not each.is_tiled
    ]
    for packing, own in packings.items():
        found += cases.packed(standard(signature, own, on_gpu), packing)
    return found
