"""`scalemul kernels`: the registered kernels that pass some filters."""

import functools
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from scalemul._formats.signature import FormatSignature, SignatureGrids
from scalemul._formats.tensor_format import (
    ELEMENTS,
    FP32_SCALED_FORMATS,
    TensorFormat,
    formats_named,
    spelled_out,
)
from scalemul._ops.queries import ROUND_SIZE, sample_problem
from scalemul._selection import registry
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import OP_ROLES
from scalemul._selection.spec import KernelSpec, band_of
from scalemul._selection.traits import unmet_on
from scalemul._targets import Target, as_target
from scalemul._tools import coverage
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.coverage import has_pairs
from scalemul._tools.query.grouping import (
    DIRECTIONS,
    NO_SCALES,
    Row,
    b_element,
    element_and_block,
    merged,
    shortest_list,
)
from scalemul._tools.query.names import (
    dtype_named,
    layouts_of,
    ops_named,
    signature_record,
)
from scalemul._tools.query.version import VERSION

# Only a problem can be put to a kernel's `rejects`, so these (M, N, K) stand for all.
_SAMPLE_SIZES = tuple(itertools.product((1, 128, ROUND_SIZE), (128, ROUND_SIZE), (128, ROUND_SIZE)))
_BLOCKS = tuple(dict.fromkeys(element_and_block(format)[1] for format in FP32_SCALED_FORMATS))


def kernels(
    *, op: str | None, format: str | None, dtype: str | None, target: str | None, as_json: bool
) -> None:
    with stdout_to_stderr():  # plugins may print
        specs = _matching(op, format, dtype, target)
    broken = registry.broken_plugins()
    if as_json:
        # A kernel may have tens of thousands of signatures, so each kernel gets one line.
        records = ",\n".join(json.dumps(_record(spec)) for spec in specs)
        lists = f'"kernels": [\n{records}\n], "broken_plugins": {json.dumps(broken)}'
        print(f'{{"version": {VERSION}, {lists}}}')
        return
    entries = [_entry(spec) for spec in specs] or ["No kernel passes these filters."]
    skipped = [f"The plugin {name!r} was skipped: {fault}" for name, fault in broken.items()]
    print("\n\n".join(entries + skipped))


def _matching(
    op: str | None, format: str | None, dtype: str | None, target: str | None
) -> list[KernelSpec]:
    ops = ops_named(op)
    formats = None if format is None else formats_named(format)
    storage = None if dtype is None else dtype_named(dtype, ELEMENTS, "dtype")
    card = None if target is None else as_target(target)

    tests: list[coverage.FormatTest] = [
        lambda each: formats is None or each in formats,
        lambda each: storage in (None, each.dtype),
    ]

    def passes(spec: KernelSpec) -> bool:
        wanted = _with_any(spec, tests)
        return bool(wanted) and (card is None or _can_run(spec, wanted, card))

    return [spec for name in ops for spec in registry.kernels_for(name) if passes(spec)]


def _with_any(
    spec: KernelSpec, tests: Sequence[coverage.FormatTest]
) -> Collection[FormatSignature]:
    """Its signatures in which some format passes each test."""
    if has_pairs(spec.op):
        return functools.reduce(coverage.with_any, tests, coverage.as_grids(spec.signatures))
    return [
        signature
        for signature in spec.signatures
        if all(coverage.has_any(signature, test) for test in tests)
    ]


def _can_run(spec: KernelSpec, wanted: Collection[FormatSignature], target: Target) -> bool:
    if unmet_on(spec.traits, spec.op, target):
        return False
    signatures = coverage.covering(wanted) if isinstance(wanted, SignatureGrids) else wanted
    multiple = spec.traits.get("k_multiple", 1)
    sizes = [(m, n, math.lcm(k, multiple)) for m, n, k in _SAMPLE_SIZES]
    sizes = list(dict.fromkeys(sizes + [(m, k, k) for m, _, k in sizes]))  # a layer sums over both
    samples = itertools.product(sizes, layouts_of(spec.op), signatures)
    problems = (
        sample_problem(spec.op, target, signature, layout, m, n=n, k=k)
        for (m, n, k), layout, signature in samples
    )
    return any(isinstance(consider(spec, problem), Plan) for problem in problems)


def _record(spec: KernelSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "op": spec.op,
        "band": band_of(spec),
        "priority": spec.priority,
        "plugin": registry.plugin_of(spec),
        "summary": _summary(spec),
        "traits": spec.traits,
        "signatures": _signature_records(spec),
    }


def _signature_records(spec: KernelSpec) -> list[dict[str, str]]:
    if not has_pairs(spec.op):
        return [*map(signature_record, sorted(spec.signatures, key=coverage.signature_rank))]
    return [
        {"a": a, "b": b}
        for grid in coverage.as_grids(spec.signatures).grids
        for a, b in itertools.product(*(map(spelled_out, side) for side in grid))
    ]


def _entry(spec: KernelSpec) -> str:
    plugin = registry.plugin_of(spec)
    origin = f", from the plugin {plugin!r}" * (plugin is not None)
    lines = [f"{spec.name}: {spec.op}, {band_of(spec)} band, priority {spec.priority}{origin}"]
    lines += (f"  takes   {row}" for row in _summary(spec))
    if spec.traits:
        traits = (f"{name}={_trait_text(value)}" for name, value in spec.traits.items())
        lines.append(f"  traits  {' '.join(traits)}")
    return "\n".join(lines)


def _summary(spec: KernelSpec) -> list[str]:
    if not has_pairs(spec.op):
        return _summary_by_role(spec)
    rows = dict.fromkeys(_rows(coverage.as_grids(spec.signatures)))
    return [
        f"a: {_side_text(*row[:2])}; b: {_side_text(*row[2:])}"
        for row in merged(rows, axes=(3, 2, 1, 0))
    ]


def _summary_by_role(spec: KernelSpec) -> list[str]:
    roles, records = OP_ROLES[spec.op], _signature_records(spec)
    rows: dict[Row, None] = {tuple((record[role],) for role in roles): None for record in records}
    return [
        "; ".join(f"{role}: {', '.join(names)}" for role, names in zip(roles, row, strict=True))
        for row in merged(rows, axes=reversed(range(len(roles))))
    ]


def _rows(claim: SignatureGrids) -> Iterator[Row]:
    """For each grid and pair of elements: a's element, its blocks, and the same of b."""
    for grid in claim.grids:
        for a, b in itertools.product(*map(_by_element, grid)):
            a_blocks, b_blocks = (tuple(element_and_block(f)[1] for f in side) for side in (a, b))
            yield element_and_block(a[0])[:1], a_blocks, (b_element(a[0], b[0]),), b_blocks


def _by_element(formats: Iterable[TensorFormat]) -> list[list[TensorFormat]]:
    groups = defaultdict(list)
    for format in sorted(formats, key=coverage.format_rank):
        groups[element_and_block(format)[0]].append(format)
    return list(groups.values())


def _side_text(elements: tuple[str, ...], blocks: tuple[str, ...]) -> str:
    """Such as "e4m3, e5m2 [not 128x128]"."""
    every = DIRECTIONS if blocks[0] in DIRECTIONS else _BLOCKS
    return ", ".join(elements) + f" [{shortest_list(blocks, every)}]" * (blocks != (NO_SCALES,))


def _trait_text(value: object) -> str:
    if isinstance(value, dict):
        value = tuple(f"{library}>={version}" for library, version in value.items())
    return ",".join(value) if isinstance(value, tuple) else str(value)
