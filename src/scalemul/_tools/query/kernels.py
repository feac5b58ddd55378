"""`scalemul kernels`: the registered kernels that pass some filters."""

import itertools
import json
import math
from collections.abc import Iterable
from typing import Any

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import ELEMENTS, formats_named
from scalemul._ops.queries import ROUND_SIZE, problem_asked
from scalemul._selection import registry
from scalemul._selection.plan import Plan, consider
from scalemul._selection.problem import LAYOUTS
from scalemul._selection.spec import KernelSpec, band_of
from scalemul._targets import Target, as_target
from scalemul._tools.bench.chatter import stdout_to_stderr
from scalemul._tools.query.grouping import format_cells, in_order, merged, point_of
from scalemul._tools.query.names import dtype_named, ops_named, signature_record

# Only a problem can be put to a kernel's `rejects`, so these (M, N, K) stand for all.
_SAMPLE_SIZES = tuple(itertools.product((1, 128, ROUND_SIZE), (128, ROUND_SIZE), (128, ROUND_SIZE)))


def kernels(
    *, op: str | None, format: str | None, dtype: str | None, target: str | None, as_json: bool
) -> None:
    with stdout_to_stderr():  # plugins may print
        specs = _matching(op, format, dtype, target)
    broken = registry.broken_plugins()
    if as_json:
        records = [_record(spec) for spec in specs]
        print(json.dumps({"kernels": records, "broken_plugins": broken}, indent=2))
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

    def is_wanted(signature: FormatSignature) -> bool:
        own = {each for _, each in signature.roles}
        has_format = formats is None or bool(formats & own)
        return has_format and (storage is None or storage in {each.dtype for each in own})

    def passes(spec: KernelSpec) -> bool:
        wanted = list(filter(is_wanted, spec.signatures))
        return bool(wanted) and (card is None or _can_run(spec, wanted, card))

    return [spec for spec in registry.all_kernels() if spec.op in ops and passes(spec)]


def _can_run(spec: KernelSpec, signatures: Iterable[FormatSignature], target: Target) -> bool:
    for (m, n, k), layout, signature in itertools.product(_SAMPLE_SIZES, LAYOUTS, signatures):
        call: dict[str, Any] = {"m": m, "n": n, "k": math.lcm(k, spec.traits.get("k_multiple", 1))}
        call |= dict(signature.roles)
        problem = problem_asked(spec.op, target=target, layout=layout, **call)
        if isinstance(consider(spec, problem), Plan):
            return True
    return False


def _record(spec: KernelSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "op": spec.op,
        "band": band_of(spec),
        "priority": spec.priority,
        "plugin": registry.plugin_of(spec),
        "summary": _summary(spec),
        "traits": spec.traits,
        "signatures": [signature_record(signature) for signature in in_order(spec.signatures)],
    }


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
    signatures = in_order(spec.signatures)
    roles = [role for role, _ in signatures[0].roles]
    return [
        "; ".join(f"{role}: {cell}" for role, cell in zip(roles, format_cells(row), strict=True))
        for row in merged(dict.fromkeys(map(point_of, signatures)))
    ]


def _trait_text(value: object) -> str:
    if isinstance(value, dict):
        value = tuple(f"{library}>={version}" for library, version in value.items())
    return ",".join(value) if isinstance(value, tuple) else str(value)
