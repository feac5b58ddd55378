"""Which signatures `scalemul support` asks about. All of them would take minutes and say little."""

import itertools
from collections.abc import Iterator, Sequence

from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.signature import FormatSignature, format_signature, format_signatures
from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    GRANULARITIES,
    SCALED_ELEMENTS,
    is_microscaled,
    scaled_format,
)
from scalemul._selection.spec import KernelSpec, band_of
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools import coverage

# The granularities of `a` and `b` that inference and training multiply when both have scales.
_SCALES = (("group", "block"), ("group", "group"), ("row", "row"), ("tensor", "tensor"))
_MICROSCALED_WEIGHTS = ("mxfp8", "mxfp4", "nvfp4")
_MICROSCALED_PAIRS = (
    ("mxfp8", "mxfp8"),
    ("mxfp8", "mxfp4"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
)


def usual_signatures(specs: Sequence[KernelSpec], every_weight: bool) -> list[FormatSignature]:
    """The standard ones that are claimed, and whatever it takes for each kernel to show."""
    standard = list(_standard())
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


def named_signatures(a: Sequence[str], b: Sequence[str], target: Target) -> list[FormatSignature]:
    """Every pair. A side with no name is as in `scalemul explain`."""
    return sorted(
        format_signatures(
            a=[format_on(name, target, "a") for name in a or ["bf16"]],
            b=[format_on(name, target, "b") for name in b or ["fp8_block"]],
        ),
        key=_rank,
    )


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
