"""A training suite's report as text."""

from scalemul._tools.bench.tables import band_mean, fault_lines, figure, library_list, stop_lines
from scalemul._tools.bench.training.report import (
    ALONE,
    BEST,
    BF16,
    CACHED,
    TORCHAO,
    StepResult,
    TrainingCase,
    TrainingReport,
    rival_of,
    time_for,
)
from scalemul._tools.bench.training.settings import FROZEN, GROUPED, LINEAR
from scalemul._tools.columns import aligned

CLOCKS = {"cuda_events": "CUDA events", "wall": "the wall clock"}
TITLES = {
    LINEAR: "nn.Linear against torch.nn.Linear",
    GROUPED: "nn.GroupedLinear against torch._grouped_mm",
    FROZEN: "nn.QuantLinear against a frozen torch.nn.Linear",
}
COLUMNS = {BF16: "BF16", CACHED: "cached", ALONE: "alone", TORCHAO: "torchao", BEST: "its best"}


def training_tables(report: TrainingReport) -> str:
    heading = (
        f"{report['device']}; {library_list(report)}\n"
        f"Eager forward and backward passes, timed by {CLOCKS[report['clock']]}. "
        "A ratio is the rival's time over ours: above 1, scalemul is faster.\n"
        '"cached" is a later micro-batch, which finds its weight quantized, against BF16.\n'
        '"alone" includes the switch to autograd\'s thread and back, which a model makes once for '
        "all its layers, against BF16 timed alike."
    )
    tables = dict.fromkeys(case["table"] for case in report["cases"])
    sections = [heading, *(_table(report, table) for table in tables), _notes(report)]
    return "\n\n".join(filter(None, sections))


def _table(report: TrainingReport, table: str) -> str:
    """A column that has nothing in it is left out."""
    cases = [case for case in report["cases"] if case["table"] == table]
    rows = [_cells(case, name) for case in cases for name in case["ours"]]
    for mean in (mean for mean in report["summary"] if mean["table"] == table):
        ratios = {f"x {COLUMNS[ratio]}": band_mean(band) for ratio, band in mean["ratios"].items()}
        rows.append({"weight": "geometric mean", "": mean["ours"]} | ratios)
    header = [title for title in rows[0] if any(row.get(title, "-") != "-" for row in rows)]
    lines = [header, *([row.get(title, "") for title in header] for row in rows)]
    left = [index for index, title in enumerate(header) if title in ("weight", "", "kernels")]
    return f"{TITLES[table]}\n{aligned(lines, left)}"


def _cells(case: TrainingCase, name: str) -> dict[str, str]:
    ours = case["results"][name]
    cells = {"weight": case["name"], "": name, "µs": _time(ours)}
    for ratio, title in COLUMNS.items():
        if ratio in (CACHED, ALONE):
            cells[f"{title} µs"] = figure(time_for(ours, ratio), ".0f")
        else:
            cells[f"{title} µs"] = _time(rival_of(case, name, ratio))
        cells[f"x {title}"] = figure(ours.get("ratios", {}).get(ratio), ".2f")
    kernels = ", ".join(ours.get("kernels", "-")) + " (emulated)" * ours.get("is_emulated", False)
    return cells | {
        "saved": figure(ours.get("saved_share"), ".1%"),
        "host µs": figure(ours.get("host_us"), ".0f"),
        "kernels": kernels,
    }


def _time(result: StepResult | None) -> str:
    return "-" if result is None else figure(result.get("us"), ".0f", result["status"])


def _notes(report: TrainingReport) -> str:
    lines = [f"{name}: {reason}" for name, reason in report["absent"].items()]
    lines += fault_lines(
        (name, result["reason"], f"{case['table']} {case['name']}")
        for case in report["cases"]
        for name, result in case["results"].items()
        if "reason" in result
    )
    return "\n".join(lines + stop_lines(report))
