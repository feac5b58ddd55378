"""A training suite's report, exactly as `--json` prints it, and the figures that it derives."""

import statistics
from typing import Literal, NotRequired, TypedDict

from scalemul._tools.bench.report import Band, Header, early_stop

# The ratios. CACHED and ALONE are against BF16 too, and BEST is against torchao's faster form.
BF16, CACHED, ALONE, TORCHAO, BEST = RATIOS = "bf16", "cached", "alone", "torchao", "torchao_best"


class StepResult(TypedDict):
    """One contender on one case. Only a result that is "ok" has figures, and others a reason."""

    status: Literal["ok", "skipped", "failed", "wrong"]
    reason: NotRequired[str]
    error: NotRequired[float]  # relative Frobenius, of the worst product
    us: NotRequired[float]  # with the weight quantized in every step
    cached_us: NotRequired[float]
    alone_us: NotRequired[float]  # as `us`, with the whole cost of waking autograd's thread
    host_us: NotRequired[float]
    saved_bytes: NotRequired[int]  # for backward, without the weight
    saved_share: NotRequired[float]  # of BF16's
    kernels: NotRequired[list[str]]  # for the output, the input's gradient and the weight's
    is_emulated: NotRequired[bool]
    ratios: NotRequired[dict[str, float]]


class TrainingCase(TypedDict):
    table: str
    name: str
    tokens: int
    rows: int
    weight_shape: list[int]
    ours: list[str]
    results: dict[str, StepResult]


class TrainingMean(TypedDict):
    table: str
    ours: str
    ratios: dict[str, Band]


class TrainingReport(Header):
    suite: str
    absent: dict[str, str]  # why each took no part
    cases: list[TrainingCase]
    summary: list[TrainingMean]
    stopped: str | None


def torchao_name(recipe: str, sums_fast: bool) -> str:
    return f"torchao:{recipe}" + ":fast" * sums_fast


def rival_of(case: TrainingCase, name: str, ratio: str) -> StepResult | None:
    """The result that one of our ratios is against."""
    forms = {TORCHAO: [torchao_name(name, False)]}
    forms[BEST] = [*forms[TORCHAO], torchao_name(name, True)]
    found = [case["results"][each] for each in forms.get(ratio, [BF16]) if each in case["results"]]
    return min(found, key=lambda result: result.get("us", float("inf")), default=None)


def time_for(result: StepResult, ratio: str) -> float | None:
    others = {CACHED: result.get("cached_us"), ALONE: result.get("alone_us")}
    return others.get(ratio, result.get("us"))


def add_ratios(case: TrainingCase) -> None:
    dense_bytes = case["results"][BF16].get("saved_bytes")
    for name in case["ours"]:
        ours = case["results"][name]
        for ratio in RATIOS:
            us, rival = time_for(ours, ratio), rival_of(case, name, ratio)
            if us and rival and (theirs := time_for(rival, BF16 if ratio == CACHED else ratio)):
                ours.setdefault("ratios", {})[ratio] = theirs / us
        if dense_bytes and "saved_bytes" in ours:
            ours["saved_share"] = ours["saved_bytes"] / dense_bytes


def summarize(cases: list[TrainingCase]) -> list[TrainingMean]:
    means = []
    for table, name in dict.fromkeys((c["table"], name) for c in cases for name in c["ours"]):
        each = [c["results"][name].get("ratios", {}) for c in cases if c["table"] == table]
        bands = {
            ratio: Band(ratio=statistics.geometric_mean(found), cases=len(found), of=len(each))
            for ratio in RATIOS
            if (found := [ratios[ratio] for ratios in each if ratio in ratios])
        }
        means.append(TrainingMean(table=table, ours=name, ratios=bands))
    return means


def our_training_faults(report: TrainingReport) -> list[str]:
    """What makes a run a failure. A rival's faults do not."""
    return early_stop(report) + [
        f"{name} on {case['table']} {case['name']}: {result['reason']}"
        for case in report["cases"]
        for name in case["ours"]
        if (result := case["results"][name])["status"] != "ok"
    ]
