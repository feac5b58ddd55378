"""A report of suites as a chart: bars for each comparison's bands, and for the quantizers."""

from pathlib import Path
from typing import Any

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import as_format, is_microscaled
from scalemul._tools.bench.chart import COLOURS, GREY, save_figure
from scalemul._tools.bench.figures import BANDS
from scalemul._tools.bench.products.chart import save_runs_chart
from scalemul._tools.bench.quantizers import QuantizerResult
from scalemul._tools.bench.report import Band
from scalemul._tools.bench.suites.report import SuiteReport
from scalemul._tools.bench.suites.tables import sides

BAR = 0.27  # of the distance between two comparisons


def save_suite_chart(report: SuiteReport, path: Path) -> None:
    runs = list(report["runs"].values())
    if any("standard_summary" in run for run in runs):  # means would hide the cases that lose
        save_runs_chart(runs, path)
    else:
        _save_bars(report, path)


def _save_bars(report: SuiteReport, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = [means for kind in (False, True) if (means := _means(report, microscaled=kind))]
    results = report["quantizers"]["results"] if report["quantizers"] else {}
    shares = {name: result for name, result in results.items() if result["status"] == "ok"}
    count = len(groups) + bool(shares)
    if not count:
        raise ScalemulError(f"no two contenders were timed, so there is nothing to draw in {path}")
    height = 1.6 + max([0.25 * len(shares), *(0.46 * len(means) for means in groups)])
    figure = Figure(figsize=(6.5 * count, height), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, means in zip(panels, groups, strict=False):
        _draw_means(axes, means)
    if shares:
        _draw_shares(panels[-1], shares)
    for axes in panels:
        axes.axvline(1, color="black", linewidth=1, zorder=0)
        axes.margins(x=0.08, y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    figure.suptitle(f"scalemul on {report['device']}", fontweight="bold")
    save_figure(figure, path)


def _means(report: SuiteReport, microscaled: bool) -> dict[str, dict[str, Band]]:
    """A baseline's own ratios are left out, since they follow from the plain call's."""
    return {
        "{}\nagainst {}".format(*sides(run, comparison)): comparison["bands"]
        for run in report["runs"].values()
        if is_microscaled(as_format(run["format"])) == microscaled
        for comparison in run["summary"]
        if not run["contenders"][comparison["contender"]].get("is_baseline")
    }


def _draw_means(axes: Any, means: dict[str, dict[str, Band]]) -> None:
    for index, (band, colour) in enumerate(zip(BANDS, COLOURS, strict=False)):
        found = {
            row + (index - 1) * BAR: bands[band]["ratio"]
            for row, bands in enumerate(means.values())
            if band in bands
        }
        if found:
            bars = axes.barh(list(found), list(found.values()), BAR, color=colour, label=band)
            axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks(range(len(means)), list(means), fontsize=8)
    axes.set_xlabel("speed-up (their time / scalemul's)")


def _draw_shares(axes: Any, shares: dict[str, QuantizerResult]) -> None:
    once = [result["share_of_copy"] for result in shares.values()]
    twice = [r.get("share_with_rereads", r["share_of_copy"]) for r in shares.values()]
    rows = range(len(shares))
    bars = axes.barh(rows, twice, color=GREY, alpha=0.3, label="with rereads")
    axes.barh(rows, once, color=COLOURS[0], label="input counted once")
    labels = [f"{a:.2f}" + f" / {b:.2f}" * (b > a) for a, b in zip(once, twice, strict=True)]
    axes.bar_label(bars, labels, fontsize=7, padding=2)
    axes.set_yticks(rows, list(shares), fontsize=8)
    axes.set_xlabel("quantizers' bytes a second / a device copy's")
