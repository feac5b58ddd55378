"""An expert suite's report, exactly as `--json` prints it."""

from typing import NotRequired, TypedDict

from scalemul._tools.bench.experts.contender import Role
from scalemul._tools.bench.report import Band, Header, Result, early_stop

FASTER_PEER = "faster_peer"  # among the ratios: the one that multiplies the same activations


class ExpertEntry(TypedDict):
    label: str
    role: Role
    act: str | None


class ExpertCase(TypedDict):
    op: str
    layer: str  # as `--layer` takes it
    tokens: int
    routing: str
    active_experts: int
    turns: int  # calls before one reads the same weights again
    contenders: dict[str, ExpertEntry]
    results: dict[str, Result]  # `kernel` is the way that counted


class ExpertBand(Band):
    worst: float
    worst_case: str


class ExpertMean(TypedDict):
    ours: str
    against: NotRequired[str]  # or it is a share of the memory limit
    bands: dict[str, ExpertBand]


class ExpertReport(Header):
    suite: str
    absent: dict[str, str]  # why each took no part
    cases: list[ExpertCase]
    summary: list[ExpertMean]  # of ratios, by band
    shares: list[ExpertMean]  # by the number of tokens
    invariance: NotRequired[
        list[ExpertMean]
    ]  # its time over the plain call's; `worst` is the highest
    stopped: str | None


def case_name(case: ExpertCase) -> str:
    return f"{case['layer']}, {case['routing']}, M={case['tokens']}"


def named(case: ExpertCase, *roles: Role) -> list[str]:
    return [name for name, entry in case["contenders"].items() if entry["role"] in roles]


def peers_of(case: ExpertCase, name: str) -> list[str]:
    """Those that multiply the same activations."""
    entries = case["contenders"]
    return [peer for peer in named(case, "peer") if entries[peer]["act"] == entries[name]["act"]]


def our_expert_faults(report: ExpertReport) -> list[str]:
    """What makes a run a failure. A rival's faults do not."""
    return early_stop(report) + [
        f"{case['contenders'][name]['label']} on {case_name(case)}: {result['reason']}"
        for case in report["cases"]
        for name in named(case, "ours", "baseline")
        if (result := case["results"][name])["status"] in ("failed", "wrong")
    ]
