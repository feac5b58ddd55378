"""Which kernels and signatures the filters leave, and how many cases each of those gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from scalemul._errors import FormatError, NoKernelFoundError
from scalemul._formats.signature import FormatSignature, SignatureGrids, format_signature
from scalemul._formats.tensor_format import formats_named
from scalemul._selection import registry
from scalemul._selection.problem import OP_ROLES
from scalemul._selection.spec import KernelSpec
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools import coverage
from scalemul._tools.verify.cases import Depth

QUANTIZE = "quantize"  # an op to `--op`, though selection has no part in it
THOROUGH_SIGNATURES = 16  # a kernel with no more gets every case on each

# What models run. The first of each kind gets every case.
_MAIN_PAIRS = (
    ("bf16", "bf16"),
    ("bf16", "fp8_block"),
    ("fp16", "fp8_row"),
    ("bf16", "int8_group"),
    *((f"fp8_{a}", f"fp8_{b}") for a, b in coverage.MAIN_SCALES),
    ("int8_group", "int8_block"),
    ("int8_row", "int8_row"),
    ("fp8_group", "bf16"),
)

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


def depths_for(claim: SignatureGrids, scope: Scope, target: Target) -> dict[FormatSignature, Depth]:
    """The signatures to check. Most get few cases, since each further one may cost a compile."""
    if scope.exhaustive or len(claim) <= THOROUGH_SIGNATURES:
        return dict.fromkeys(claim, Depth.THOROUGH)
    main = [
        format_signature(a=format_on(a, target), b=format_on(b, target)) for a, b in _MAIN_PAIRS
    ]
    depths = dict.fromkeys(claim if scope.every_signature else (), Depth.BRIEF)
    kinds = set()
    for signature in coverage.covering(claim, main):
        kind = signature["a"].scale is None, signature["b"].scale is None
        usual = Depth.CORE if signature in main else Depth.BRIEF
        depths[signature] = usual if kind in kinds else Depth.THOROUGH
        kinds.add(kind)
    return depths


def _test_for(names: Sequence[str]) -> coverage.FormatTest:
    wanted = {format for name in names for format in formats_named(name)}
    return lambda format: not wanted or format in wanted


def _kernels_named(names: Sequence[str]) -> list[KernelSpec]:
    specs = {spec.name: spec for spec in registry.all_kernels()}
    for name in names:
        if name not in specs:
            raise NoKernelFoundError(f"kernel is {name!r}; expected one of {', '.join(specs)}")
    return [spec for name, spec in specs.items() if not names or name in names]
