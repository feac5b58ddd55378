"""Which kernels and signatures the filters leave, and how many cases each of those gets."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scalemul._errors import FormatError, NoKernelFoundError
from scalemul._formats.signature import FormatSignature, SignatureGrids, format_signature
from scalemul._formats.tensor_format import TensorFormat, formats_named, is_microscaled
from scalemul._selection import registry
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import OP_ROLES, described_problem
from scalemul._selection.spec import TUNED, KernelSpec
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools import coverage
from scalemul._tools.verify.cases import Depth

QUANTIZE = "quantize"  # an op to `--op`, though selection has no part in it
THOROUGH_SIGNATURES = 16  # a kernel with no more gets every case on each
THOROUGH_UNASKED = 4  # the same, for a built-in kernel in a run with no filter

# What models run.
_MAIN_PAIRS = {
    ("bf16", "bf16"): Depth.THOROUGH,
    ("bf16", "fp8_block"): Depth.THOROUGH,
    ("fp16", "fp8_row"): Depth.CORE,
    ("bf16", "int8_group"): Depth.CORE,
    ("fp8_group", "fp8_block"): Depth.THOROUGH,
    ("fp8_group", "fp8_group"): Depth.CORE,
    ("fp8_row", "fp8_row"): Depth.CORE,
    ("fp8_tensor", "fp8_tensor"): Depth.CORE,
    ("int8_group", "int8_block"): Depth.CORE,
    ("int8_row", "int8_row"): Depth.CORE,
    ("fp8_group", "bf16"): Depth.CORE,
    ("bf16", "mxfp4"): Depth.CORE,
    ("bf16", "nvfp4"): Depth.VALUES,
    ("bf16", "mxfp8"): Depth.VALUES,
    ("fp16", "mxfp4"): Depth.VALUES,
    ("fp16", "nvfp4"): Depth.VALUES,
    ("fp16", "mxfp8"): Depth.VALUES,
    ("mxfp8", "mxfp8"): Depth.CORE,
    ("mxfp8", "mxfp4"): Depth.VALUES,
    ("mxfp4", "mxfp4"): Depth.VALUES,
    ("nvfp4", "nvfp4"): Depth.VALUES,
}
# A tuned kernel compiles once for all sizes, so from that band up more cases cost little.
_DEEPER_IF_TUNED = {("bf16", "nvfp4"): Depth.THOROUGH, ("fp16", "mxfp8"): Depth.CORE}
_TRIAL_SIZES = ((256, 256), (8, 256), (4096, 4096))  # M, and N and K

Claims = dict[KernelSpec, SignatureGrids]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What a run is to check. An empty filter lets everything through."""

    kernels: Sequence[str] = ()
    ops: Sequence[str] = ()
    formats: Sequence[str] = ()  # in either role
    a: Sequence[str] = ()
    b: Sequence[str] = ()
    instruction: str | None = None
    every_signature: bool = False
    exhaustive: bool = False  # every case on every signature
    microscaled: bool = False  # of what the rest leaves and samples, only MX and NVFP4

    def keeps(self, format: TensorFormat) -> bool:
        return is_microscaled(format) or not self.microscaled


def claims_in(scope: Scope) -> Claims:
    for op in scope.ops:
        if op not in (ops := [*OP_ROLES, QUANTIZE]):
            raise FormatError(f"op is {op!r}; expected one of {', '.join(ops)}")
    either, a, b = map(_test_for, (scope.formats, scope.a, scope.b))
    return {
        spec: coverage.with_any(coverage.narrowed(coverage.as_grids(spec.signatures), a, b), either)
        for spec in _kernels_named(scope.kernels)
        if not scope.ops or spec.op in scope.ops
    }


def depths_for(
    spec: KernelSpec, claim: SignatureGrids, scope: Scope, target: Target
) -> dict[FormatSignature, Depth]:
    """The signatures to check. Most get few cases, since each further one may cost a compile."""
    depths = _depths(spec, claim, scope, target).items()
    return {
        each: depth for each, depth in depths if scope.keeps(each["a"]) or scope.keeps(each["b"])
    }


def _depths(
    spec: KernelSpec, claim: SignatureGrids, scope: Scope, target: Target
) -> dict[FormatSignature, Depth]:
    is_asked = scope.kernels or scope.formats or scope.a or scope.b or registry.plugin_of(spec)
    if scope.exhaustive or len(claim) <= (THOROUGH_SIGNATURES if is_asked else THOROUGH_UNASKED):
        return dict.fromkeys(claim, Depth.THOROUGH)
    pairs = _MAIN_PAIRS | (_DEEPER_IF_TUNED if spec.priority >= TUNED else {})
    main = {
        format_signature(a=format_on(a, target), b=format_on(b, target)): depth
        for (a, b), depth in pairs.items()
    }
    is_usable = functools.partial(_takes, spec, target, scope.instruction)
    chosen = coverage.covering(claim, main, is_usable)
    usable = list(filter(is_usable, chosen))
    if not usable:  # the cases come in more sizes and layouts than were tried
        usable = chosen = coverage.covering(claim, main)
    depths = dict.fromkeys(claim if scope.every_signature else (), Depth.BRIEF)
    depths |= {signature: main.get(signature, Depth.BRIEF) for signature in chosen}
    if all(depths[signature] < Depth.THOROUGH for signature in usable):
        depths[max(usable, key=_scaled_roles)] = Depth.THOROUGH
    return depths


def _scaled_roles(signature: FormatSignature) -> int:
    return sum(format.scale is not None for _, format in signature.roles)


def _takes(
    spec: KernelSpec, target: Target, instruction: str | None, signature: FormatSignature
) -> bool:
    """On whole operands of a round size."""
    call: dict[str, Any] = {"instruction": instruction, **dict(signature.roles)}
    problems = (described_problem(spec.op, target, m=m, n=n, k=n, **call) for m, n in _TRIAL_SIZES)
    try:
        return any(isinstance(consider(spec, problem), Plan) for problem in problems)
    except Exception:  # its cases will raise the same, and be reported
        return True


def _test_for(names: Sequence[str]) -> coverage.FormatTest:
    wanted = {format for name in names for format in formats_named(name)}
    return lambda format: not wanted or format in wanted


def _kernels_named(names: Sequence[str]) -> list[KernelSpec]:
    specs = {spec.name: spec for spec in registry.kernels_for("matmul")}
    for name in names:
        if name not in specs:
            raise NoKernelFoundError(f"kernel is {name!r}; expected one of {', '.join(specs)}")
    return [spec for name, spec in specs.items() if not names or name in names]
