"""Traits: what a kernel demands of a problem, stated as data so that each demand words its reason.

Formats are never traits. They belong in signatures.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from scalemul._errors import FormatError
from scalemul._selection.layout_names import described_problem
from scalemul._selection.problem import MAX_ALIGNMENT, Problem
from scalemul._targets.table import FEATURES
from scalemul._targets.target import LIBRARIES, Target, as_version, why_too_old

Reasons = Iterator[str]
_BACKENDS = {"cuda": "an NVIDIA GPU", "hip": "an AMD GPU", "other": "a device that is no GPU"}


def _backends(problem: Problem, backends: tuple[str, ...]) -> Reasons:
    if problem.target.backend not in backends:
        kinds = " or ".join(_BACKENDS[name] for name in backends)
        yield f"needs {'a GPU' if backends == ('cuda', 'hip') else kinds}, not {problem.target}"


def _features(problem: Problem, features: tuple[str, ...]) -> Reasons:
    if missing := [name for name in features if name not in problem.target.features]:
        yield f"needs {' and '.join(missing)}, which {problem.target} lacks"


def _versions(problem: Problem, versions: Mapping[str, str]) -> Reasons:
    for library, version in versions.items():
        if reason := why_too_old(problem.target, library, as_version(version, library)):
            yield reason


def _max_m(problem: Problem, most: int) -> Reasons:
    if problem.m > most:
        yield f"M is {problem.m}, and it takes at most {most}"


def _k_multiple(problem: Problem, multiple: int) -> Reasons:
    for name, length in problem.summed.items():
        if length % multiple:
            yield f"{name} is {length}, and it needs a multiple of {multiple}"


def _contiguous_rows(problem: Problem, is_needed: bool) -> Reasons:
    for name in (*problem.OPERANDS, "out") * is_needed:
        if (stride := getattr(problem, name).strides[1]) != 1:
            yield f"{name} has a stride of {stride} along its rows, and it needs 1"


def _alignment(problem: Problem, needed: int) -> Reasons:
    for role in problem.OPERANDS:
        itemsize = problem.format_of(role).dtype.itemsize
        if (found := getattr(problem, role).row_alignment(itemsize)) < needed:
            yield f"{role}'s rows are {found}-byte aligned; it needs {needed}"


def _block_offset_multiple(problem: Problem, multiple: int) -> Reasons:
    for role in problem.OPERANDS:
        offset = getattr(problem, role).block_offset
        if any(side % multiple for side in offset):
            yield f"{role} starts at {offset} in a scale block; it needs multiples of {multiple}"


def _names_among(valid: Collection[str]) -> Callable[[Any, str], tuple[str, ...]]:
    def read(value: Any, trait: str) -> tuple[str, ...]:
        names = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
        if not names or not all(isinstance(name, str) and name in valid for name in names):
            raise FormatError(f"{trait} is {value!r}; expected some of {', '.join(sorted(valid))}")
        return tuple(sorted(names))

    return read


def _read_versions(value: Any, trait: str) -> dict[str, str]:
    if not isinstance(value, Mapping) or not set(value) <= set(LIBRARIES):
        raise FormatError(f"{trait} is {value!r}; expected a dict of {', '.join(LIBRARIES)}")
    for library, version in value.items():
        as_version(version, f"{trait}[{library!r}]")
    return dict(value)


def _read_count(value: Any, trait: str) -> int:
    if type(value) is not int or value < 1:
        raise FormatError(f"{trait} is {value!r}; expected a whole number of 1 or more")
    return value


def _read_alignment(value: Any, trait: str) -> int:
    if MAX_ALIGNMENT % _read_count(value, trait):
        raise FormatError(f"{trait} is {value!r}; expected a power of two up to {MAX_ALIGNMENT}")
    return value


def _read_flag(value: Any, trait: str) -> bool:
    if not isinstance(value, bool):
        raise FormatError(f"{trait} is {value!r}; expected True or False")
    return value


# Each trait's reader and check. The card is checked first, since no change of operands mends that.
_TRAITS: dict[str, tuple[Callable[[Any, str], Any], Callable[[Problem, Any], Reasons]]] = {
    "backends": (_names_among(_BACKENDS), _backends),
    "features": (_names_among(FEATURES), _features),
    "versions": (_read_versions, _versions),
    "max_m": (_read_count, _max_m),
    "k_multiple": (_read_count, _k_multiple),
    "contiguous_rows": (_read_flag, _contiguous_rows),
    "alignment": (_read_alignment, _alignment),
    "block_offset_multiple": (_read_count, _block_offset_multiple),
}


def checked_traits(traits: Mapping[str, Any]) -> dict[str, Any]:
    for name in traits:
        if name not in _TRAITS:
            raise FormatError(f"traits has {name!r}; expected some of {', '.join(_TRAITS)}")
    return {name: read(traits[name], name) for name, (read, _) in _TRAITS.items() if name in traits}


def unmet_trait(traits: Mapping[str, Any], problem: Problem) -> str | None:
    reasons = (why for name, value in traits.items() for why in _TRAITS[name][1](problem, value))
    return next(reasons, None)


def traits_of_the_card(traits: Mapping[str, Any]) -> dict[str, Any]:
    """Those that no operand has a say in."""
    return {name: traits[name] for name in ("backends", "features", "versions") if name in traits}


def unmet_on(traits: Mapping[str, Any], op: str, target: Target) -> str | None:
    """What they say of the device, whatever the operands."""
    own = traits_of_the_card(traits)
    return unmet_trait(own, described_problem(op, target, a="fp32", b="fp32", m=1, n=1, k=1))
