"""Runs as a chart: a row each, a panel for each rival, and in it a line for each weight shape."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scalemul._errors import ScalemulError
from scalemul._tools.bench.chart import COLOURS, GREY, save_figure
from scalemul._tools.bench.invariance import INVARIANT
from scalemul._tools.bench.products.figures import ratios
from scalemul._tools.bench.products.report import Comparison, Report, operands_name, spaced_cases
from scalemul._tools.bench.products.tables import SPACED
from scalemul._tools.bench.tables import band_mean

MARKERS = "os^Dv"
MAX_TICKS = 8
PANEL_WIDTH, PANEL_HEIGHT, LEGEND_HEIGHT = 5, 3.9, 0.8  # in inches


class _Row(NamedTuple):
    title: str
    report: Report
    panels: list[list[Comparison]]  # for each rival


def save_chart(report: Report, path: Path) -> None:
    save_runs_chart([report], path)


def save_runs_chart(reports: Sequence[Report], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for report in reports for row in _rows(report) if row.panels]
    if not rows:
        raise ScalemulError(f"no two contenders were timed, so there is nothing to draw in {path}")
    columns = max(len(row.panels) for row in rows)
    heights = [*[PANEL_HEIGHT] * len(rows), LEGEND_HEIGHT]
    figure = Figure(figsize=(max(PANEL_WIDTH * columns, 7), sum(heights)), layout="constrained")
    *parts, foot = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    legend: dict[str, Any] = {}
    for part, row in zip(parts, rows, strict=True):
        for axes in _draw_row(part, row):
            legend |= {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    foot.legend(
        list(legend.values()),
        list(legend),
        loc="center",
        ncols=min(len(legend), 7 if columns > 1 else 5),
        fontsize="small",
        frameon=False,
        title="weight, N x K",
    )
    save_figure(figure, path)


def _rows(report: Report) -> Iterator[_Row]:
    title = f"{operands_name(report)} on {report['device']}"
    yield _Row(title, report, _by_rival(report["summary"]))
    if "spaced" in report:
        pairs = report.copy()
        pairs["cases"] = spaced_cases(report["cases"])
        title = f"{operands_name(report)}, {SPACED}"
        yield _Row(title, pairs, _by_rival(report["spaced"]["summary"]))


def _by_rival(summary: Sequence[Comparison]) -> list[list[Comparison]]:
    panels = defaultdict(list)
    for comparison in summary:
        panels[comparison["against"]].append(comparison)
    return list(panels.values())


def _draw_row(part: Any, row: _Row) -> Any:
    """Many lines need all of a panel's height, so then each panel has its own scale."""
    is_crowded = len({(case["n"], case["k"]) for case in row.report["cases"]}) > len(COLOURS)
    panels = part.subplots(1, len(row.panels), sharey=not is_crowded, squeeze=False)[0]
    for axes, comparisons in zip(panels, row.panels, strict=True):
        _draw_panel(axes, row.report, comparisons)
        for line in axes.lines if is_crowded else ():
            line.set(linewidth=1, markersize=4)
    if not is_crowded:
        panels[0].set_ylim(0, panels[0].get_ylim()[1] * 1.05)
    panels[0].set_ylabel("speed-up (their time / scalemul's)")
    part.suptitle(row.title, fontweight="bold")
    return panels


def _draw_panel(axes: Any, report: Report, comparisons: list[Comparison]) -> None:
    rival, means = comparisons[0]["against"], ""
    dashes = itertools.cycle(("--", ":", "-."))
    for comparison in comparisons:
        if comparison["contender"] == "scalemul":
            _draw_shapes(axes, report, rival)
            means = "    ".join(f"{name} {band_mean(b)}" for name, b in comparison["bands"].items())
        else:
            _draw_forced(axes, report, comparison, next(dashes))
    axes.axhline(1, color="black", linewidth=1, zorder=1)
    axes.set_axisbelow(True)
    axes.set_title(f"against {report['contenders'][rival]['label']}", pad=22)
    axes.text(0.5, 1.03, means, transform=axes.transAxes, ha="center", color=GREY, size="small")
    tokens = sorted({case["m"] for case in report["cases"]})
    ticks = tokens
    if len(tokens) > MAX_TICKS:
        ticks = [4**power for power in range(16) if tokens[0] <= 4**power <= tokens[-1]] or tokens
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(m) for m in ticks])
    axes.minorticks_off()
    axes.set_xlabel("tokens, M")
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_shapes(axes: Any, report: Report, rival: str) -> None:
    lines: dict[tuple[int, int], dict[int, float]] = {(c["n"], c["k"]): {} for c in report["cases"]}
    for case, ratio in ratios(report["cases"], "scalemul", rival):
        lines[case["n"], case["k"]][case["m"]] = ratio
    styles = zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    for ((n, k), line), (colour, marker) in zip(lines.items(), styles, strict=False):
        axes.plot(list(line), list(line.values()), color=colour, marker=marker, label=f"{n} x {k}")


def _draw_forced(axes: Any, report: Report, comparison: Comparison, dash: str) -> None:
    """One line, the mean over the shapes, which leaves the plain call in front."""
    name, by_tokens = comparison["contender"], defaultdict(list)
    for case, ratio in ratios(report["cases"], name, comparison["against"]):
        by_tokens[case["m"]].append(ratio)
    tokens = sorted(by_tokens)
    means = [statistics.geometric_mean(by_tokens[m]) for m in tokens]
    kernel = name.partition(":")[2]
    how = "invariant" if name.endswith(INVARIANT) else "as stored"
    label = f"mean, {kernel} forced" if kernel else f"mean, {how}"
    axes.plot(tokens, means, color=GREY, linestyle=dash, marker=".", label=label)
