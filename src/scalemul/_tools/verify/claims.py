"""Which kernels and signatures the filters leave, and how many cases each of those gets."""

import functools
import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scalemul._errors import FormatError, NoKernelFoundError
from scalemul._formats.signature import FormatSignature, SignatureGrids, format_signature
from scalemul._formats.tensor_format import TensorFormat, formats_named, is_microscaled
from scalemul._kernels.attention.merge_problem import MERGE
from scalemul._kernels.attention.problem import PACKED, PAGED
from scalemul._kernels.attention.rope_problem import ROPE
from scalemul._ops.queries import QUERIES
from scalemul._selection import registry
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, MOE
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import OP_ROLES
from scalemul._selection.route_problem import ROUTE
from scalemul._selection.spec import TUNED, KernelSpec, band_of
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools import coverage
from scalemul._tools.coverage import FormatTest
from scalemul._tools.verify.cases import Depth
from scalemul._tools.verify.suites import DESCRIBED

QUANTIZE = "quantize"  # an op to `--op`, though selection has no part in it
OPS = [*QUERIES, QUANTIZE]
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
# The expert ops share their arithmetic with matmul, so these are their whole default sample.
_EXPERT_PAIRS = {
    GROUPED: {
        ("bf16", "fp8_block"): Depth.THOROUGH,
        ("fp8_group", "fp8_block"): Depth.CORE,
        ("bf16", "mxfp4"): Depth.CORE,
        ("bf16", "bf16"): Depth.BRIEF,
        ("bf16", "nvfp4"): Depth.BRIEF,
        ("bf16", "mxfp8"): Depth.BRIEF,
        ("fp16", "int8_row"): Depth.BRIEF,
        ("fp8_tensor", "fp8_tensor"): Depth.BRIEF,
        ("int8_row", "int8_row"): Depth.BRIEF,
        ("mxfp8", "mxfp8"): Depth.BRIEF,
        ("nvfp4", "nvfp4"): Depth.BRIEF,
    },
    GROUPED_K: {
        ("fp8_group", "fp8_group"): Depth.THOROUGH,
        ("bf16", "bf16"): Depth.CORE,
        ("fp16", "int8_row"): Depth.BRIEF,
        ("fp8_tensor", "fp8_tensor"): Depth.BRIEF,
        ("mxfp8", "mxfp8"): Depth.BRIEF,
        ("nvfp4", "nvfp4"): Depth.BRIEF,
    },
    MOE: {
        ("bf16", "fp8_block"): Depth.THOROUGH,
        ("fp8_group", "fp8_block"): Depth.CORE,
        ("bf16", "mxfp4"): Depth.CORE,
        ("bf16", "bf16"): Depth.BRIEF,
        ("fp16", "nvfp4"): Depth.BRIEF,
        ("int8_row", "int8_row"): Depth.BRIEF,
        ("nvfp4", "nvfp4"): Depth.BRIEF,
    },
}
_MAIN_CACHES: dict[tuple[str, ...], Depth] = {
    ("bf16", "fp8_row"): Depth.THOROUGH,
    ("bf16", "bf16"): Depth.CORE,
    ("fp16", "fp8_tensor"): Depth.CORE,
}
# The ops that have no weight, with the formats of their roles. Any other signature is brief.
_MAIN_FORMATS: dict[str, dict[tuple[str, ...], Depth]] = {
    ROUTE: {("bf16",): Depth.THOROUGH, ("fp32",): Depth.CORE},
    PACKED: {("bf16", "bf16"): Depth.THOROUGH, ("fp16", "fp16"): Depth.CORE},
    PAGED: _MAIN_CACHES,
    MERGE: {("bf16",): Depth.THOROUGH},
    ROPE: _MAIN_CACHES,
}
_DRAWS_FROM_A_GRID = 64
_TRIAL_SIZES = ((256, 256), (8, 256), (4096, 4096), (1, 256))  # M, and N and K

Claim = SignatureGrids | list[FormatSignature]  # a list, unless the roles are `a` and `b`
Claims = dict[KernelSpec, Claim]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What a run is to check. An empty filter lets everything through."""

    kernels: Sequence[str] = ()
    ops: Sequence[str] = ()
    formats: Sequence[str] = ()  # in either role
    a: Sequence[str] = ()
    b: Sequence[str] = ()
    q: Sequence[str] = ()
    kv: Sequence[str] = ()
    instruction: str | None = None
    every_signature: bool = False
    exhaustive: bool = False  # every case on every signature
    microscaled: bool = False  # of what the rest leaves and samples, only MX and NVFP4

    @property
    def by_role(self) -> dict[str, Sequence[str]]:
        """Of the roles for which formats are named."""
        named = {"a": self.a, "b": self.b, "q": self.q, "kv": self.kv}
        return {role: formats for role, formats in named.items() if formats}

    def keeps(self, format: TensorFormat) -> bool:
        return is_microscaled(format) or not self.microscaled


def check_ops(ops: Iterable[str]) -> None:
    for op in ops:
        if op not in OPS:
            raise FormatError(f"op is {op!r}; expected one of {', '.join(OPS)}")


def claims_in(scope: Scope) -> Claims:
    check_ops(scope.ops)
    specs = [spec for spec in registry.all_kernels() if not scope.ops or spec.op in scope.ops]
    names = dict.fromkeys(spec.name for spec in registry.all_kernels())
    for name in scope.kernels:
        if name not in names:
            raise NoKernelFoundError(f"kernel is {name!r}; expected one of {', '.join(names)}")
    either = _test_for(scope.formats)
    tests = {role: _test_for(formats) for role, formats in scope.by_role.items()}
    return {
        spec: _claim(spec, scope, either, tests)
        for spec in sorted(specs, key=lambda spec: OPS.index(spec.op))
        if not scope.kernels or spec.name in scope.kernels
    }


def _claim(
    spec: KernelSpec, scope: Scope, either: FormatTest, tests: Mapping[str, FormatTest]
) -> Claim:
    """A filter on a role or an instruction leaves nothing of an op that takes none."""
    if not set(tests) <= set(OP_ROLES[spec.op]):
        return []
    if coverage.has_pairs(spec.op):
        a, b = (tests.get(role, _test_for(())) for role in "ab")
        grids = coverage.narrowed(coverage.as_grids(spec.signatures), a, b)
        return coverage.with_any(grids, either)
    return [
        each
        for each in sorted(
            () if scope.instruction else spec.signatures, key=coverage.signature_rank
        )
        if coverage.has_any(each, either) and all(test(each[role]) for role, test in tests.items())
    ]


def kept_count(claim: Claim, scope: Scope) -> int:
    if isinstance(claim, list):
        return sum(coverage.has_any(each, scope.keeps) for each in claim)
    return len(coverage.with_any(claim, scope.keeps))


def depths_for(
    spec: KernelSpec, claim: Claim, scope: Scope, target: Target
) -> dict[FormatSignature, Depth]:
    """The signatures to check. Most get few cases, since each further one may cost a compile."""
    return {
        signature: depth
        for signature, depth in _depths(spec, claim, scope, target).items()
        if coverage.has_any(signature, scope.keeps)
    }


def _depths(
    spec: KernelSpec, claim: Claim, scope: Scope, target: Target
) -> dict[FormatSignature, Depth]:
    is_wide = scope.formats or scope.by_role or registry.plugin_of(spec)
    is_asked = is_wide or scope.kernels
    if isinstance(claim, list):
        if is_wide or scope.exhaustive or (is_asked and len(claim) <= THOROUGH_UNASKED):
            return dict.fromkeys(claim, Depth.THOROUGH)
        return _listed_depths(spec.op, claim, target)
    if scope.exhaustive or len(claim) <= (THOROUGH_SIGNATURES if is_asked else THOROUGH_UNASKED):
        return dict.fromkeys(claim, Depth.THOROUGH)
    deeper = _DEEPER_IF_TUNED if spec.priority >= TUNED else {}
    pairs = _EXPERT_PAIRS.get(spec.op, _MAIN_PAIRS | deeper)
    main = {
        format_signature(a=format_on(a, target), b=format_on(b, target)): depth
        for (a, b), depth in pairs.items()
    }
    is_usable = functools.partial(_takes, spec, target, scope.instruction)
    is_narrow = spec.op != "matmul" and not is_wide
    usable = chosen = _few_usable(claim, main, is_usable) if is_narrow else []
    if not usable:
        chosen = coverage.covering(claim, main, is_usable)
        usable = list(filter(is_usable, chosen))
    if not usable:  # the cases come in more sizes and layouts than were tried
        usable = chosen = coverage.covering(claim, main)
    depths = dict.fromkeys(claim if scope.every_signature else (), Depth.BRIEF)
    depths |= {signature: main.get(signature, Depth.BRIEF) for signature in chosen}
    # The further portable kernels have the schedules and epilogues of `triton`.
    is_spared = is_narrow and not is_asked and band_of(spec) == "portable"
    if not is_spared and all(depths[signature] < Depth.THOROUGH for signature in usable):
        depths[max(usable, key=_scaled_roles)] = Depth.THOROUGH
    return depths


def _listed_depths(
    op: str, claim: Sequence[FormatSignature], target: Target
) -> dict[FormatSignature, Depth]:
    main = {
        tuple(format_on(name, target) for name in names): depth
        for names, depth in _MAIN_FORMATS.get(op, {}).items()
    }
    depths = {
        each: main.get(tuple(each[role] for role in OP_ROLES[op]), Depth.BRIEF) for each in claim
    }
    if claim:
        depths[max(claim, key=depths.__getitem__)] = Depth.THOROUGH
    return depths


def _few_usable(
    claim: SignatureGrids, main: Iterable[FormatSignature], is_usable: coverage.SignatureTest
) -> list[FormatSignature]:
    """The main pairs or, failing those, two others from a fixed draw."""
    if found := [each for each in main if each in claim and is_usable(each)]:
        return found
    pick = random.Random(0).choice
    grids = [(list(a), list(b)) for a, b in claim.grids] * _DRAWS_FROM_A_GRID
    drawn = dict.fromkeys(format_signature(a=pick(a), b=pick(b)) for a, b in grids)
    return list(itertools.islice(filter(is_usable, drawn), 2))


def _scaled_roles(signature: FormatSignature) -> int:
    return sum(format.scale is not None for _, format in signature.roles)


def _takes(
    spec: KernelSpec, target: Target, instruction: str | None, signature: FormatSignature
) -> bool:
    """On whole operands of a round size."""
    call: dict[str, Any] = {"instruction": instruction, **dict(signature.roles)}
    problems = (DESCRIBED[spec.op](target, m=m, n=n, k=n, **call) for m, n in _TRIAL_SIZES)
    try:
        return any(isinstance(consider(spec, problem), Plan) for problem in problems)
    except Exception:  # its cases will raise the same, and be reported
        return True


def _test_for(names: Sequence[str]) -> FormatTest:
    wanted = {format for name in names for format in formats_named(name)}
    return lambda format: not wanted or format in wanted
