"""Both operands MX or NVFP4, on cards with no block-scaled instruction.

`a` is widened to BF16, which is exact, and a weight-only kernel multiplies that. Only an MX scale
can take a value out of that product's range, and a last pass mends such tokens' rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.signature import SignatureGrids, format_signature
from scalemul._formats.tensor_format import block_of, has_global_scale
from scalemul._kernels import signatures
from scalemul._kernels.cuda import decode, tiled, transpose, widened_passes
from scalemul._qtensor import PREPARED, SWIZZLED, QTensor
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import Layout, Problem, whole_layout
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction

_PRODUCTS = {spec.name: spec for spec in (decode.SPEC, tiled.SPEC)}


@dataclass(frozen=True)
class WidenedConfig:
    kernel: str  # of the BF16 product
    config: Any  # that kernel's
    transposes_b: bool

    def __str__(self) -> str:
        copy = " and b transposed into a copy" * self.transposes_b
        return f"a widened to BF16{copy}, then {self.kernel} with {self.config}"


def inner_problem(problem: Problem) -> Problem:
    """The BF16 product. Where both operands are copies, zeros make its last block whole."""
    format, b, k = problem.signature["b"], problem.b, problem.k
    if transpose.is_turned(b):
        k += -k % block_of(format)[1]
        b = whole_layout(format, problem.n, k)
    signature = format_signature(a="bf16", b=format)
    return replace(problem, signature=signature, k=k, a=Layout((k, 1)), b=b)


def _verdicts(problem: Problem) -> dict[str, Plan | str]:
    inner = inner_problem(problem)
    return {name: consider(spec, inner) for name, spec in _PRODUCTS.items()}


def _plans(problem: Problem) -> list[Plan]:
    return [verdict for verdict in _verdicts(problem).values() if isinstance(verdict, Plan)]


def _rejects(problem: Problem) -> str | None:
    if "mx" in problem.target.features:
        return f"is for cards with no block-scaled instruction, and {problem.target} has one"
    verdicts = _verdicts(problem)
    if any(isinstance(verdict, Plan) for verdict in verdicts.values()):
        return transpose.why_not_worth_it(problem)
    if len(set(verdicts.values())) == 1:
        return str(verdicts[decode.SPEC.name])
    reasons = ", nor ".join(f"{name} ({reason})" for name, reason in verdicts.items())
    return f"its BF16 product suits neither {reasons}"


def _reads_packing(problem: Problem, role: str) -> bool:
    if role == "a":
        return problem.a.packing == SWIZZLED
    is_prepared = problem.b.packing == PREPARED and not transpose.is_turned(problem.b)
    return is_prepared and not any(plan.restored for plan in _plans(problem))


def _configure(problem: Problem) -> WidenedConfig:
    first, *others = _plans(problem)
    faster = first.spec._yields_to(first.problem)
    plan = next((other for other in others if other.kernel == faster), first)
    return WidenedConfig(plan.kernel, plan.config, transpose.is_turned(problem.b))


def _candidates(problem: Problem) -> Iterator[WidenedConfig]:
    for plan in _plans(problem):
        for config in dict.fromkeys([plan.config, *plan.spec.candidates(plan.problem)]):
            yield WidenedConfig(plan.kernel, config, transpose.is_turned(problem.b))


def _instruction(problem: Problem, config: WidenedConfig) -> Instruction | None:
    return _PRODUCTS[config.kernel].instruction(inner_problem(problem), config.config)


def _build(problem: Problem, config: WidenedConfig, device: torch.device) -> Launch:
    inner = inner_problem(problem)
    multiply: Callable[..., None] = _PRODUCTS[config.kernel].build(inner, config.config, device)
    widen = widened_passes.build_widen(problem, inner.k, device)
    along_k = transpose.build(problem, "b", inner.k, device) if config.transposes_b else None
    exact_rows = None
    if not has_global_scale(problem.signature["a"]):
        exact_rows = widened_passes.build_exact_rows(problem, inner, device)

    def launch(a: QTensor, b: QTensor, bias: Tensor | None, y: Tensor) -> None:
        if along_k is not None:
            b = along_k(b)
        x, flags = widen(a)
        if exact_rows is None:
            multiply(x, b, bias, y, a.global_scale)
        else:
            multiply(x, b, bias, y, None, 2.0**-widened_passes.LIFT)
            exact_rows(a, b, bias, y, flags)

    return launch


SPEC = KernelSpec(
    name="cuda_widened",
    op="matmul",
    # Not nvfp4 x MX, whose sums could leave FP32's range before the global scale brought them back.
    signatures=SignatureGrids(
        (signatures.MX, signatures.MX + signatures.NVFP4), (signatures.NVFP4, signatures.NVFP4)
    ),
    traits={"backends": "cuda", "features": "mma", "block_offset_multiple": 32},
    rejects=_rejects,
    configure=_configure,
    candidates=_candidates,
    instruction=_instruction,
    build=_build,
    priority=TUNED,
    batch_invariant=True,
    _reads_packing=_reads_packing,
)
