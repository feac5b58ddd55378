"""MXFP8 x MXFP8 through torch._scaled_mm, which is cuBLASLt on Blackwell.

Torch's checks want both operands contiguous along K, so one of a backward product that is not is
copied first. The 4-bit formats are left out: this call takes no global scale for NVFP4, and torch
multiplies MXFP4 only in another library that not every build has.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalemul._formats.signature import format_signature
from scalemul._formats.swizzle import swizzle
from scalemul._formats.tensor_format import scaled_format
from scalemul._kernels import scaled_mm
from scalemul._kernels.cuda import transpose
from scalemul._qtensor import SWIZZLED, QTensor
from scalemul._selection.layout_names import layout_name
from scalemul._selection.problem import Layout, Problem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._selection.traits import unmet_trait
from scalemul._targets.table import GPUS
from scalemul._targets.target import why_too_old

BLOCK = 32
FIRST_CUBLASLT = (12, 8)
# For each card, the first cuBLASLt that is let into a backward product.
_BACKWARD_CUBLASLT = {
    "sm_100": FIRST_CUBLASLT,
    "sm_103": FIRST_CUBLASLT,
    "sm_120": (13, 6, 0, 2),
    "sm_121": (13, 6, 0, 2),
}


@dataclass(frozen=True)
class Copies:
    """The roles whose parts each call rearranges first."""

    transposed: tuple[str, ...]
    swizzled: tuple[str, ...]

    def __str__(self) -> str:
        steps = [f"{role} transposed into a copy" for role in self.transposed]
        steps += [f"{role}'s scales swizzled into a copy" for role in self.swizzled]
        return ", ".join(steps) or "operands and scales as they lie"


def _configure(problem: Problem) -> Copies:
    layouts = {"a": problem.a, "b": problem.b}
    return Copies(
        tuple(role for role, layout in layouts.items() if transpose.is_turned(layout)),
        tuple(role for role, layout in layouts.items() if layout.packing != SWIZZLED),
    )


def _gate_faults(problem: Problem) -> Iterator[str | None]:
    target = problem.target
    if target.name not in _BACKWARD_CUBLASLT:
        yield f"needs sm_100, sm_103, sm_120 or sm_121 for MXFP8, not {target}"
        return
    yield why_too_old(target, "cuda", GPUS[target.name].first_cuda)
    yield why_too_old(target, "cublaslt", FIRST_CUBLASLT)
    too_old = why_too_old(target, "cublaslt", _BACKWARD_CUBLASLT[target.name])
    if too_old and _configure(problem).transposed:
        yield f"{too_old}, for the {layout_name(problem).replace('_', ' ')} layout on {target}"


def _operand_faults(problem: Problem) -> Iterator[str | None]:
    copies = {role: Layout((problem.k, 1)) for role in _configure(problem).transposed}
    given = replace(problem, **copies)  # type: ignore[arg-type]
    demands = {"k_multiple": BLOCK, "contiguous_rows": True, "alignment": scaled_mm.ALIGNMENT}
    yield unmet_trait(demands, given) or unmet_trait({"block_offset_multiple": BLOCK}, problem)
    if problem.n % 16:
        yield f"N is {problem.n}, and it needs a multiple of 16"
    yield from scaled_mm.layout_faults(given)
    yield from scaled_mm.bias_faults(problem)
    yield transpose.why_not_worth_it(problem)


def _rejects(problem: Problem) -> str | None:
    checks = _gate_faults, _operand_faults
    return next((fault for check in checks for fault in check(problem) if fault), None)


def _parts_for(
    problem: Problem, config: Copies, role: str, device: torch.device
) -> Callable[[QTensor], tuple[Tensor, Tensor]]:
    is_turned, is_linear = role in config.transposed, role in config.swizzled
    along_k = transpose.build(problem, role, problem.k, device) if is_turned else None

    def parts(q: QTensor) -> tuple[Tensor, Tensor]:
        data = q.data if along_k is None else along_k(q).data
        return data, scaled_mm.packed(swizzle(q.scale) if is_linear else q.scale)

    return parts


def _build(problem: Problem, config: Copies, device: torch.device) -> Launch:
    a_parts, b_parts = (_parts_for(problem, config, role, device) for role in "ab")

    def launch(a: QTensor, b: QTensor, bias: Tensor | None, out: Tensor) -> None:
        (x, x_scale), (w, w_scale) = a_parts(a), b_parts(b)
        scaled_mm.multiply(x, w, x_scale, w_scale, bias, out)

    return launch


SPEC = KernelSpec(
    name="torch_scaled_mm_mx",
    op="matmul",
    signatures=[
        format_signature(a=scaled_format(a, 1, BLOCK, "e8m0"), b=scaled_format(b, 1, BLOCK, "e8m0"))
        for a, b in scaled_mm.ELEMENT_PAIRS
    ],
    build=_build,
    traits={"backends": "cuda"},
    rejects=_rejects,
    configure=_configure,
    priority=TUNED - 1,
    _reads_packing=lambda problem, role: getattr(problem, role).packing == SWIZZLED,
)
