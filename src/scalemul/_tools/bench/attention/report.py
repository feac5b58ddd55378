"""The attention suite's report, exactly as `--json` prints it."""

from typing import TypedDict

from scalemul._tools.bench.report import Header, Result, early_stop

FASTEST = "fastest"  # among the ratios


class AttentionCase(TypedDict):
    name: str  # as `--case` takes it
    op: str
    ours: list[str]  # a format, and after a colon the kernel if that is forced
    results: dict[str, Result]  # a rival's `kernel` is the way that counted


class AttentionReport(Header):
    suite: str
    cases: list[AttentionCase]
    stopped: str | None


def add_ratios(result: Result, rivals: dict[str, Result]) -> None:
    ratios = {
        name: theirs["us"] / result["us"] for name, theirs in rivals.items() if "us" in theirs
    }
    result["ratios"] = ratios | ({FASTEST: min(ratios.values())} if ratios else {})


def our_attention_faults(report: AttentionReport) -> list[str]:
    """What makes a run a failure. A rival's faults do not."""
    return early_stop(report) + [
        f"{name} on {case['name']}: {result['reason']}"
        for case in report["cases"]
        for name in case["ours"]
        if (result := case["results"][name])["status"] in ("failed", "wrong")
    ]
