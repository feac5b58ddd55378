"""What every suite's text is made of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from scalemul._tools.bench.report import Band, Result

CLOCKS = {"cuda_graph": "CUDA graphs over rotating weights", "wall": "the wall clock"}


def band_mean(band: Band | None) -> str:
    return "-" if band is None else f"{band['ratio']:.2f}{band_part(band)}"


def band_part(band: Band) -> str:
    """A mean over only part of its band says so."""
    return f" ({band['cases']} of {band['of']})" if band["cases"] < band["of"] else ""


def figure(value: float | None, spec: str, otherwise: str = "-") -> str:
    return otherwise if value is None else format(value, spec)


def library_list(report: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in report["libraries"].items())


def reasons(label: str, result: Result) -> Iterator[tuple[str, str]]:
    """Its own fault and those of its other ways to run, each after whose it is."""
    if "reason" in result:
        yield label, result["reason"]
    for way, outcome in result.get("set_aside", {}).items():
        if isinstance(outcome, str) and outcome != result.get("reason"):
            yield f"{label} ({way})", outcome


def fault_lines(faults: Iterable[tuple[str, str, str]]) -> list[str]:
    """From whose each is, its reason and its case. Those that recur share a line."""
    places = defaultdict(list)
    for label, reason, case in faults:
        places[label, reason].append(case)
    return [
        f"{label} on {first}{f' and {len(others)} more' * bool(others)}: {reason}"
        for (label, reason), (first, *others) in places.items()
    ]


def stop_lines(report: Mapping[str, Any], *before: str) -> list[str]:
    return [*before, f"The run stopped early: {report['stopped']}"] if report["stopped"] else []
