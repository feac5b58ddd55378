"""The attention suite's report, exactly as `--json` prints it."""

from typing import Literal, TypedDict

from scalemul._tools.bench.attention.cases import Sizing
from scalemul._tools.bench.figures import PEAK_RATES
from scalemul._tools.bench.report import Result

FASTEST = "fastest"  # among the ratios


class AttentionCase(TypedDict):
    name: str  # as `--case` takes it
    op: str
    ours: list[str]  # a format, and after a colon the kernel if that is forced
    results: dict[str, Result]  # a rival's `kernel` is the way that counted


class AttentionReport(TypedDict):
    version: int
    suite: str
    device: str
    clock: Literal["cuda_graph", "wall"]
    libraries: dict[str, str]
    cases: list[AttentionCase]
    stopped: str | None


def add_rates(result: Result, case: Sizing, format: str, device: str) -> None:
    seconds = result["us"] / 1e6
    byte_rate, flop_rate = case.moved_bytes(format) / seconds, case.flop / seconds
    result["tb_per_s"], result["tflop_per_s"] = byte_rate / 1e12, flop_rate / 1e12
    peak = PEAK_RATES.get(device)
    result["share_of_limit"] = max(byte_rate / peak[0], flop_rate / peak[1]) if peak else None


def add_ratios(result: Result, rivals: dict[str, Result]) -> None:
    ratios = {
        name: theirs["us"] / result["us"] for name, theirs in rivals.items() if "us" in theirs
    }
    result["ratios"] = ratios | ({FASTEST: min(ratios.values())} if ratios else {})


def our_attention_faults(report: AttentionReport) -> list[str]:
    """What makes a run a failure. A rival's faults do not."""
    stop = [f"the run stopped early: {report['stopped']}"] if report["stopped"] else []
    return stop + [
        f"{name} on {case['name']}: {result['reason']}"
        for case in report["cases"]
        for name in case["ours"]
        if (result := case["results"][name])["status"] in ("failed", "wrong")
    ]
