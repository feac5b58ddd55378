"""A run's report, exactly as `--json` prints it."""

from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from scalemul._tools.bench.report import Band, Header, Result, early_stop


class Case(TypedDict):
    m: int
    n: int
    k: int
    results: dict[str, Result]
    spacer_us: NotRequired[float]  # of that small kernel alone
    wall_seconds: NotRequired[float]  # that checking and timing the case took


class Worst(TypedDict):
    ratio: float
    m: int
    n: int
    k: int


class Comparison(TypedDict):
    contender: str
    against: str
    bands: dict[str, Band]
    worst: Worst


class Loss(TypedDict):
    """The plain call on one case. A time over another is negative where scalemul is ahead."""

    m: int
    n: int
    k: int
    kernel: str
    us: float
    peer: NotRequired[str]  # the fastest other library on quantized weights
    ratio: NotRequired[float]
    us_over_peer: NotRequired[float]
    share_of_limit: NotRequired[float]
    us_over_limit: NotRequired[float]


class Losses(TypedDict):
    cases: list[Loss]  # the most time lost to a peer first
    under_peer: tuple[int, int]  # so many cases, of so many with a peer
    under_dense: tuple[int, int]  # the same, of the weight-only cases with few tokens


class Findings(TypedDict):
    """What follows from a run's cases."""

    summary: list[Comparison]
    standard_summary: NotRequired[list[Comparison]]  # where the run has those cases and more
    losses: NotRequired[Losses]
    invariance: NotRequired[Comparison]  # its time over the plain call's; `worst` is the highest


class Entry(TypedDict):
    label: str
    ours: bool
    absent: str | None  # why it took no part
    is_baseline: NotRequired[bool]  # it is ours, and a rival of the plain call too
    is_dense: NotRequired[bool]  # it reads a BF16 weight
    format: NotRequired[str]  # of its weight, unless that is the run's


class Report(Header, Findings):
    format: str
    act: NotRequired[str | None]  # as it was asked for
    product_only: NotRequired[bool]
    layout: NotRequired[str]  # as it was asked for
    contenders: dict[str, Entry]
    cases: list[Case]
    spaced: NotRequired[Findings]  # of the pairs
    stopped: str | None  # why the run ended early


def case_name(case: Case | Worst) -> str:
    return f"{case['n']}x{case['k']}, M={case['m']}"


def operands_name(report: Report) -> str:
    act, w = report.get("act"), report["format"] + " as stored" * (report.get("layout") == "stored")
    if act is None:
        return f"BF16 x {w}"
    return f"{act} x {w}" if report.get("product_only") else f"act={act} x {w}"


def subjects(entries: Mapping[str, Entry]) -> list[str]:
    """Those that get ratios: ours, on the run's weight."""
    return [name for name, entry in entries.items() if entry["ours"] and "format" not in entry]


def rivals_of(entries: Mapping[str, Entry], subject: str) -> list[str]:
    return [
        name
        for name, entry in entries.items()
        if not (entry["ours"] or entry["absent"])
        or (subject == "scalemul" and entry.get("is_baseline"))
    ]


def spaced_cases(cases: Sequence[Case]) -> list[Case]:
    """The same cases, with each pair in place of its product."""
    return [
        Case(
            m=case["m"],
            n=case["n"],
            k=case["k"],
            results={name: r.get("spaced", r) for name, r in case["results"].items()},
        )
        for case in cases
    ]


def our_faults(report: Report) -> list[str]:
    """What makes a run a failure. A rival's faults do not."""
    return early_stop(report) + [
        f"{report['contenders'][name]['label']} on {case_name(case)}: {result['reason']}"
        for case in spaced_cases(report["cases"])  # one that failed back to back has no pair
        for name, result in case["results"].items()
        if report["contenders"][name]["ours"] and result["status"] in ("failed", "wrong")
    ]
