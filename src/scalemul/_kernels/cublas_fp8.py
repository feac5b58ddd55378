"""FP8 x FP8 through torch._scaled_mm: cuBLASLt, hipBLASLt, or torch's own kernel for row scales."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import GRANULARITIES, GROUP, scaled_format
from scalemul._kernels.scaled_mm import (
    ALIGNMENT,
    ELEMENT_PAIRS,
    bias_faults,
    layout_faults,
    multiply,
    packed,
    widths,
)
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.target import Target, why_too_old

# What torch runs for each pair of granularities. One scale for a tensor can stand for each row's.
_SCALINGS = {
    (GRANULARITIES[a], GRANULARITIES[b]): scaling
    for a, b, scaling in [
        ("tensor", "tensor", "tensor"),
        ("row", "row", "row"),
        ("row", "tensor", "row"),
        ("tensor", "row", "row"),
        ("group", "group", "group"),
        ("group", "block", "block"),
    ]
}


def _scaling(problem: Problem) -> str:
    a, b = (problem.signature[role].scale for role in "ab")
    assert a is not None
    assert b is not None
    return _SCALINGS[a.block, b.block]


def _why_no_vector_scales(target: Target) -> str | None:
    """cuBLASLt's scales for rows, groups and blocks all came in one release, for one card."""
    if target.name != "sm_90":
        return f"needs sm_90 for 1x128 and 128x128 scales, not {target}"
    return why_too_old(target, "cuda", (12, 9)) or why_too_old(target, "cublaslt", (12, 9))


def _card_faults(problem: Problem) -> Iterator[str | None]:
    target, scaling = problem.target, _scaling(problem)
    for _, format in problem.signature.roles:
        if format.element not in target.features:
            yield f"needs {format.element}, which {target} lacks"
    if target.backend == "hip" and target.name != "gfx942":
        yield f"needs an NVIDIA GPU or gfx942, not {target}"
    if target.name == "sm_89":
        yield why_too_old(target, "cublaslt", (12, 1, 3))
    if scaling in ("group", "block"):
        yield _why_no_vector_scales(target)
    if scaling == "row" and _why_no_vector_scales(target):
        yield from _faults_of_other_row_kernels(problem)


def _faults_of_other_row_kernels(problem: Problem) -> Iterator[str]:
    """Without cuBLASLt, some releases of torch write BF16 bits into an FP16 output."""
    target, element = problem.target, problem.signature["b"].element
    if target.name not in ("sm_89", "sm_90", "sm_100", "gfx942"):
        yield f"needs sm_89, sm_90, sm_100 or gfx942 for row scales, not {target}"
    where = "for row scales, but on sm_90 with CUDA 12.9 or later"
    if element == "e5m2":
        yield f"b is e5m2, and it needs e4m3 {where}"
    if problem.out_dtype != torch.bfloat16:
        yield f"the output is {problem.out_dtype}, and it needs torch.bfloat16 {where}"
    if (problem.a.strides[0], problem.b.strides[0], problem.out.strides[0]) != widths(problem):
        yield f"there are gaps between rows, and it needs none {where}"


def _size_faults(problem: Problem) -> Iterator[str]:
    scaling = _scaling(problem)
    if problem.n % 16:
        yield f"N is {problem.n}, and it needs a multiple of 16"
    if scaling in ("group", "block") and problem.m % 4:
        yield f"M is {problem.m}, and it needs a multiple of 4 for 1x128 scales"
    # cuBLASLt reads each row of 128x128 scales as padded to 4, and torch passes them unpadded.
    if scaling == "block" and (blocks := ceil_div(problem.k, GROUP)) % 4:
        yield f"K is {problem.k}, which is {blocks} scale blocks, and it needs a multiple of 4"


def _accuracy_faults(problem: Problem) -> Iterator[str]:
    """It adds these cards' short sums into FP32 every 128 of K, and cannot be told to sooner."""
    if problem.target.name in ("sm_89", "sm_90") and problem.out_dtype != torch.bfloat16:
        yield f"its sums on {problem.target} can be off by 1e-3, too much for {problem.out_dtype}"


def _rejects(problem: Problem) -> str | None:
    checks = _card_faults, _size_faults, layout_faults, bias_faults, _accuracy_faults
    return next((fault for check in checks for fault in check(problem) if fault), None)


def _rows_first(scale: Tensor, rows: int) -> Tensor:
    """With strides (1, rows), even along an axis of one entry, where torch checks them too."""
    shape = rows, scale.shape[1]
    if scale.shape == shape and scale.stride() == (1, rows) and scale.data_ptr() % ALIGNMENT == 0:
        return scale
    return packed(scale.expand(shape).T).as_strided(shape, (1, rows))


def _build(problem: Problem, config: None, device: torch.device) -> Launch:
    scaling, m, n = _scaling(problem), problem.m, problem.n

    def launch(a: QTensor, b: QTensor, bias: Tensor | None, out: Tensor) -> None:
        a_scale = packed(a.scale) if scaling == "tensor" else _rows_first(a.scale, m)
        b_scale = packed(b.scale) if scaling in ("tensor", "block") else _rows_first(b.scale, n)
        multiply(a.data, b.data, a_scale, b_scale.T, bias, out)

    return launch


SPEC = KernelSpec(
    name="torch_scaled_mm",
    op="matmul",
    signatures=[
        format_signature(a=scaled_format(a, *a_block), b=scaled_format(b, *b_block))
        for (a_block, b_block), scaling in _SCALINGS.items()
        for a, b in ELEMENT_PAIRS + [("e4m3fnuz", "e4m3fnuz")] * (scaling in ("tensor", "row"))
    ],
    build=_build,
    traits={
        "backends": ("cuda", "hip"),
        "k_multiple": 16,
        "contiguous_rows": True,
        "alignment": ALIGNMENT,
        "block_offset_multiple": GROUP,
    },
    rejects=_rejects,
    priority=TUNED - 1,
)
