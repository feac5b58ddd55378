"""Which signatures `scalemul support` asks about. All of them would take minutes and say little."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.signature import FormatSignature, format_signature, format_signatures
from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    GRANULARITIES,
    NAMED_FORMATS,
    SCALED_ELEMENTS,
    TensorFormat,
    is_microscaled,
    scaled_format,
)
from scalemul._selection.problem import OP_ROLES
from scalemul._selection.spec import KernelSpec, band_of
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools import coverage
from scalemul._tools.coverage import has_pairs
from scalemul._tools.query.names import check_has_roles, usual_format

# The granularities of `a` and `b` that inference and training multiply when both have scales.
_SCALES = (("group", "block"), ("group", "group"), ("row", "row"), ("tensor", "tensor"))
_MICROSCALED_WEIGHTS = ("mxfp8", "mxfp4", "nvfp4")
_MICROSCALED_PAIRS = (
    ("mxfp8", "mxfp8"),
    ("mxfp8", "mxfp4"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
)

# What experts are stored in, each with the format that `act` would give their activations.
_EXPERT_WEIGHTS = {
    f"{element}_{weight}": f"{element}_{act}"
    for element in ("fp8", "int8")
    for weight, act in (("tensor", "row"), ("row", "row"), ("group", "group"), ("block", "group"))
} | {"mxfp8": "mxfp8", "mxfp4": "mxfp8", "nvfp4": "nvfp4"}


def usual_signatures(specs: Sequence[KernelSpec], every_weight: bool) -> list[FormatSignature]:
    """The standard ones that are claimed, and whatever it takes for each kernel to show."""
    return _claimed(specs, list(_standard()), every_weight)


def main_signatures(specs: Sequence[KernelSpec], target: Target) -> list[FormatSignature]:
    """The same, of a few: each named weight, by BF16 and by activations of its own kind."""
    if len(specs) > 1:  # one for another card's FP8 would add rows that it cannot run
        specs = [spec for spec in specs if _is_for(spec, target.backend)]
    if not has_pairs(specs[0].op):
        return _with_named_formats(specs, target)
    pairs = [("bf16", b) for b in ("bf16", *_EXPERT_WEIGHTS)]
    pairs += [(a, b) for b, a in _EXPERT_WEIGHTS.items()]
    few = [format_signature(a=format_on(a, target), b=format_on(b, target)) for a, b in pairs]
    return _claimed(specs, few, every_weight=False)


def _with_named_formats(specs: Sequence[KernelSpec], target: Target) -> list[FormatSignature]:
    """Or all those of a kernel that has no such signature."""
    named = {format_on(name, target) for name in NAMED_FORMATS}
    found: set[FormatSignature] = set()
    for spec in specs:
        own = [each for each in spec.signatures if named.issuperset(dict(each.roles).values())]
        found.update(own or spec.signatures)
    return sorted(found, key=coverage.signature_rank)


def _is_for(spec: KernelSpec, backend: str) -> bool:
    return backend in spec.traits.get("backends", (backend,))


def _claimed(
    specs: Sequence[KernelSpec], standard: Sequence[FormatSignature], every_weight: bool
) -> list[FormatSignature]:
    if not has_pairs(specs[0].op):
        claimed = {signature for spec in specs for signature in spec.signatures}
        return sorted(claimed, key=coverage.signature_rank)
    found: dict[FormatSignature, None] = {}
    for spec in specs:
        claim = coverage.as_grids(spec.signatures)
        own = [signature for signature in standard if signature in claim]
        is_in_focus = len(specs) == 1 or band_of(spec) == "plugin"
        if not own or (is_in_focus and len(claim) <= coverage.FEW_SIGNATURES):
            own = coverage.covering(claim)
        if every_weight:
            own += coverage.narrowed(claim, lambda a: a.scale is None, lambda b: True)
        found |= dict.fromkeys(own)
    return sorted(found, key=_rank)


def named_signatures(
    op: str, names: Mapping[str, Sequence[str]], target: Target
) -> list[FormatSignature]:
    """Every combination of the roles' `names`. A role with none is as in `scalemul explain`."""
    check_has_roles(op, names)
    rows: list[dict[str, TensorFormat]] = [{}]
    for role in OP_ROLES[op]:
        rows = [
            row | {role: format_on(name, target, role)}
            for row in rows
            for name in names.get(role) or [usual_format(role, row)]
        ]
    rank = _rank if has_pairs(op) else coverage.signature_rank
    return sorted({format_signature(**row) for row in rows}, key=rank)


def _standard() -> Iterator[FormatSignature]:
    for dense in DENSE_FORMATS.values():
        yield format_signature(a=dense, b=dense)
        for element, block in itertools.product(SCALED_ELEMENTS, GRANULARITIES.values()):
            yield format_signature(a=dense, b=scaled_format(element, *block))
    for a, b in itertools.product(SCALED_ELEMENTS, repeat=2):
        if _family(a) == _family(b):
            for a_scales, b_scales in _SCALES:
                yield format_signature(
                    a=scaled_format(a, *GRANULARITIES[a_scales]),
                    b=scaled_format(b, *GRANULARITIES[b_scales]),
                )
    yield from format_signatures(a=["bf16", "fp16"], b=_MICROSCALED_WEIGHTS)
    yield from (format_signature(a=a, b=b) for a, b in _MICROSCALED_PAIRS)


def _family(element: str) -> bool | None:
    """One instruction multiplies OCP, or fnuz, or integers."""
    return FP8_ELEMENTS[element].is_fnuz if element in FP8_ELEMENTS else None


def _rank(signature: FormatSignature) -> tuple[object, ...]:
    """Dense products, then weight-only ones, then those with quantized activations, by family."""
    a, b = signature["a"], signature["b"]
    return (
        is_microscaled(a) or is_microscaled(b),
        bool(a.scale),
        coverage.format_rank(b),
        coverage.format_rank(a),
    )
