"""A report as a chart: a panel for each rival, and in it a line for each weight shape."""

import itertools
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from scalemul._errors import ScalemulError
from scalemul._tools.bench.chart import COLOURS, GREY, save_figure
from scalemul._tools.bench.products.figures import ratios
from scalemul._tools.bench.products.report import Comparison, Report, operands_name
from scalemul._tools.bench.tables import band_mean

MARKERS = "os^Dv"
MAX_TICKS = 8


def save_chart(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    by_rival = defaultdict(list)
    for comparison in report["summary"]:
        by_rival[comparison["against"]].append(comparison)
    if not by_rival:
        raise ScalemulError(f"no two contenders were timed, so there is nothing to draw in {path}")
    figure = Figure(figsize=(max(5 * len(by_rival), 7), 4.4), layout="constrained")
    panels = figure.subplots(1, len(by_rival), sharey=True, squeeze=False)[0]
    legend: dict[str, Any] = {}
    for axes, comparisons in zip(panels, by_rival.values(), strict=True):
        _draw_panel(axes, report, comparisons)
        legend |= {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    panels[0].set_ylim(0, panels[0].get_ylim()[1] * 1.05)
    panels[0].set_ylabel("speed-up (their time / scalemul's)")
    figure.suptitle(f"{operands_name(report)} on {report['device']}", fontweight="bold")
    figure.legend(
        list(legend.values()),
        list(legend),
        loc="outside lower center",
        ncols=min(len(legend), 5 if len(panels) > 1 else 3),
        frameon=False,
        title="weight, N x K",
    )
    save_figure(figure, path)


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
    axes.text(0.5, 1.03, means, transform=axes.transAxes, ha="center", color=GREY)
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
    label = f"mean, {kernel} forced" if kernel else "mean, as stored"
    axes.plot(tokens, means, color=GREY, linestyle=dash, marker=".", label=label)
