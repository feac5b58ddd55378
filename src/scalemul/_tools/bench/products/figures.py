"""What follows from the times: ratios and their means."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from scalemul._formats.tensor_format import as_format, is_microscaled
from scalemul._tools.bench.figures import BANDS, add_share, band_of
from scalemul._tools.bench.invariance import INVARIANT
from scalemul._tools.bench.products.report import (
    Case,
    Comparison,
    Entry,
    Worst,
    rivals_of,
    subjects,
)
from scalemul._tools.bench.report import Band


def add_rates(case: Case, name: str, moved_bytes: int, device: str) -> None:
    m, n, k, result = case["m"], case["n"], case["k"], case["results"][name]
    # No card here multiplies MX or NVFP4 as it is, so those are widened.
    is_8_bit = "act" in result and not is_microscaled(as_format(result["act"]))
    add_share(result, moved_bytes, 2 * m * n * k, device, is_8_bit)


def add_ratios(case: Case, entries: Mapping[str, Entry]) -> None:
    timed = {name: result for name, result in case["results"].items() if result["status"] == "ok"}
    for name in timed.keys() & subjects(entries):
        rivals = (rival for rival in rivals_of(entries, name) if rival in timed)
        timed[name]["ratios"] = {rival: timed[rival]["us"] / timed[name]["us"] for rival in rivals}


def ratios(cases: Sequence[Case], name: str, rival: str) -> list[tuple[Case, float]]:
    """The cases in which both were timed, each with its ratio."""
    pairs = ((case, case["results"][name].get("ratios", {}).get(rival)) for case in cases)
    return [(case, ratio) for case, ratio in pairs if ratio is not None]


def summarize(
    cases: Sequence[Case], ours: Sequence[str], rivals: Sequence[str]
) -> list[Comparison]:
    return [
        _compare(cases, name, rival)
        for name in ours
        for rival in rivals
        if ratios(cases, name, rival)
    ]


def invariance_cost(cases: Sequence[Case]) -> Comparison | None:
    sides = "scalemul", f"scalemul{INVARIANT}"
    return _compare(cases, *sides, worst_of=max) if ratios(cases, *sides) else None


def _compare(
    cases: Sequence[Case], name: str, rival: str, worst_of: Callable[..., Any] = min
) -> Comparison:
    bands = {}
    for band in BANDS:
        members = [case for case in cases if band_of(case["m"]) == band]
        if found := [ratio for _, ratio in ratios(members, name, rival)]:
            mean = statistics.geometric_mean(found)
            bands[band] = Band(ratio=mean, cases=len(found), of=len(members))
    case, ratio = worst_of(ratios(cases, name, rival), key=lambda pair: pair[1])
    worst = Worst(ratio=ratio, m=case["m"], n=case["n"], k=case["k"])
    return Comparison(contender=name, against=rival, bands=bands, worst=worst)
