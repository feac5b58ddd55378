"""What follows from the times: shares of the limit, ratios and their means."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from scalemul._selection.expert_problems import GROUPED, GROUPED_K, MOE
from scalemul._tools.bench.experts.report import (
    FASTER_PEER,
    ExpertBand,
    ExpertCase,
    ExpertMean,
    case_name,
    named,
    peers_of,
)
from scalemul._tools.bench.experts.workload import Workload
from scalemul._tools.bench.figures import PEAK_RATES, add_share, band_of
from scalemul._tools.bench.invariance import INVARIANT
from scalemul._tools.bench.report import Result

FEW_TOKENS = 256
BANDS = FEW, MANY = f"M<={FEW_TOKENS}", f"M>{FEW_TOKENS}"
PLAIN, WITH_ACT = "scalemul", "scalemul+act"
EITHER, BY_TOKENS = "moe, either precision", f"moe, act for FP8 at {MANY}"

Figures = list[tuple[ExpertCase, float | None]]  # None where one of the two has no time


def add_rates(result: Result, op: str, work: Workload, weight_bytes: int, device: str) -> None:
    """`weight_bytes` are the active experts'. The rest is what the op must read and write."""
    layer, seconds = work.layer, result["us"] / 1e6
    n, k = layer.matrices[0]
    if op == MOE:
        flop, values = 3 * work.slots * n * k, 2 * work.tokens * k
    elif op in (GROUPED, GROUPED_K):
        flop = 2 * work.slots * n * k
        values = work.slots * (n + k) + layer.experts * n * k * (op == GROUPED_K)
    else:
        return
    add_share(result, weight_bytes + 2 * values, flop, device, is_8_bit="act" in result)
    result["share_of_memory"] = None
    if peak := PEAK_RATES.get(device):
        result["share_of_memory"] = weight_bytes / seconds / peak[0] or None


def add_ratios(case: ExpertCase) -> None:
    times = {name: r["us"] for name, r in case["results"].items() if r["status"] == "ok"}
    for name in times.keys() & named(case, "ours"):
        peers = [peer for peer in peers_of(case, name) if peer in times]
        rivals = [*peers, *(rival for rival in _others(case, name) if rival in times)]
        ratios = {rival: times[rival] / times[name] for rival in rivals}
        if peers:
            ratios[FASTER_PEER] = min(ratios[peer] for peer in peers)
        case["results"][name]["ratios"] = ratios


def _others(case: ExpertCase, name: str) -> list[str]:
    return named(case, "pytorch") + named(case, "baseline") * (name == PLAIN)


def summarize(cases: Sequence[ExpertCase]) -> list[ExpertMean]:
    figures: dict[tuple[str, str], Figures] = defaultdict(list)
    for case in cases:
        for name in named(case, "ours"):
            ratios = case["results"][name].get("ratios", {})
            for ours, against, rival in _comparisons(case, name):
                figures[ours, against].append((case, ratios.get(rival)))
    means = [
        ExpertMean(ours=ours, against=against, bands=_bands(found, _band_of))
        for (ours, against), found in figures.items()
    ]
    return sorted(
        (mean for mean in means if mean["bands"]),
        key=lambda mean: mean["ours"] not in (EITHER, BY_TOKENS),
    )


def _comparisons(case: ExpertCase, name: str) -> Iterator[tuple[str, str, str]]:
    """The rows of the summary that this contender's case counts in, each with its ratio's key."""
    entries = case["contenders"]
    label, peers = entries[name]["label"], peers_of(case, name)
    if peers and name in (PLAIN, WITH_ACT):
        yield EITHER, "the faster peer", FASTER_PEER
    if len(peers) > 1:
        yield label, "the faster peer", FASTER_PEER
    for rival in (*peers, *_others(case, name)):
        yield label, entries[rival]["label"], rival
    chosen = WITH_ACT if WITH_ACT in entries and _band_of(case) == MANY else PLAIN
    if case["op"] == MOE and name == chosen:
        for rival in named(case, "pytorch"):
            yield BY_TOKENS, entries[rival]["label"], rival


def memory_shares(cases: Sequence[ExpertCase]) -> list[ExpertMean]:
    figures: dict[str, Figures] = defaultdict(list)
    for case in cases:
        for name in named(case, "ours"):
            share = case["results"][name].get("share_of_memory")
            figures[case["contenders"][name]["label"]].append((case, share))
    means = [
        ExpertMean(ours=ours, bands=_bands(found, lambda case: f"M={case['tokens']}"))
        for ours, found in figures.items()
    ]
    return [mean for mean in means if mean["bands"]]


def invariance_costs(cases: Sequence[ExpertCase]) -> list[ExpertMean]:
    """In the bands of the products."""
    figures: dict[str, Figures] = defaultdict(list)
    for case in cases:
        for name, plain in case["results"].items():
            if (invariant := case["results"].get(name + INVARIANT)) is not None:
                cost = (
                    invariant["us"] / plain["us"] if "us" in invariant and "us" in plain else None
                )
                figures[case["contenders"][name]["label"]].append((case, cost))
    means = [
        ExpertMean(ours=ours, bands=_bands(found, lambda case: band_of(case["tokens"]), max))
        for ours, found in figures.items()
    ]
    return [mean for mean in means if mean["bands"]]


def _band_of(case: ExpertCase) -> str:
    return FEW if case["tokens"] <= FEW_TOKENS else MANY


def _bands(
    figures: Figures, band_for: Callable[[ExpertCase], str], worst_of: Callable[..., Any] = min
) -> dict[str, ExpertBand]:
    bands = {}
    for band in dict.fromkeys(band_for(case) for case, _ in figures):
        members = [(case, figure) for case, figure in figures if band_for(case) == band]
        if found := [(figure, case_name(case)) for case, figure in members if figure is not None]:
            worst, where = worst_of(found)
            mean = statistics.geometric_mean(figure for figure, _ in found)
            bands[band] = ExpertBand(
                ratio=mean, cases=len(found), of=len(members), worst=worst, worst_case=where
            )
    return bands
