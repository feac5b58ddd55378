"""An expert suite's report as text. Columns have fixed widths, so a case prints when it ends."""

from collections.abc import Iterator

from scalemul._tools.bench.experts.figures import BANDS
from scalemul._tools.bench.experts.report import (
    FASTER_PEER,
    ExpertBand,
    ExpertCase,
    ExpertMean,
    ExpertReport,
    named,
    peers_of,
)
from scalemul._tools.bench.invariance import cost_cells, cost_table
from scalemul._tools.bench.tables import (
    CLOCKS,
    band_mean,
    figure,
    library_list,
    reasons,
    stop_lines,
)
from scalemul._tools.columns import aligned

_ROW = "  {:<6} {:>5} {:>6}  {:<24} {:<14} {:>7} {:>7} {:>5}  {:>7} {:>5}  {:>7} {:>5}  {}"
_HEADER = "", "M", "active", "", "kernel", "µs", "weights", "limit", "PyTorch", "ratio"
_PEER_HEADER = "peer", "ratio", "which"
_LEGEND = (
    "A ratio is the rival's µs over ours: above 1, scalemul is faster.\n"
    "weights: the share of the memory limit on the active experts' bytes. limit: of the whole one."
)


def expert_tables(report: ExpertReport) -> str:
    return "\n".join([*case_lines(report), *summary_lines(report)])


def case_lines(report: ExpertReport) -> list[str]:
    """Another case only adds lines at the end."""
    lines = [
        f"{report['device']}; {library_list(report)}",
        f"Timed by {CLOCKS[report['clock']]}. {_LEGEND}",
        *(f"{label}: {reason}" for label, reason in report["absent"].items()),
    ]
    said = set()
    for index, case in enumerate(report["cases"]):
        if index == 0 or case["layer"] != report["cases"][index - 1]["layer"]:
            peers = _PEER_HEADER if named(case, "peer") else ("",) * len(_PEER_HEADER)
            lines += ["", f"Experts x top-k x hidden x intermediate: {case['layer']}"]
            lines.append(_ROW.format(*_HEADER, *peers).rstrip())
        lines += [_row(case, name) for name in named(case, "ours", "baseline")]
        for note in _notes(case):
            lines += [f"    {note}"] * ((case["layer"], note) not in said)
            said.add((case["layer"], note))
    return lines


def _row(case: ExpertCase, name: str) -> str:
    entries, results = case["contenders"], case["results"]
    ours = results[name]
    ratios = ours.get("ratios", {})
    row = [case["routing"], case["tokens"], case["active_experts"], entries[name]["label"]]
    row += [ours.get("kernel", ours["status"]), figure(ours.get("us"), ".1f")]
    row += [figure(ours.get("share_of_memory"), ".0%"), figure(ours.get("share_of_limit"), ".0%")]
    (pytorch,) = named(case, "pytorch")
    row.append(figure(results[pytorch].get("us"), ".1f", results[pytorch]["status"]))
    row.append(figure(ratios.get(pytorch), ".2f"))
    if peers := peers_of(case, name):
        peer = min(peers, key=lambda peer: results[peer].get("us", float("inf")))
        theirs = results[peer]
        row += [figure(theirs.get("us"), ".1f", theirs["status"])]
        row += [figure(ratios.get(FASTER_PEER), ".2f")]
        row += [f"{entries[peer]['label']} {theirs.get('kernel', '')}"]
    return _ROW.format(*row, *[""] * len(_PEER_HEADER)).rstrip()


def _notes(case: ExpertCase) -> Iterator[str]:
    for name, result in case["results"].items():
        for label, reason in reasons(case["contenders"][name]["label"], result):
            yield f"{label}: {reason}"


def summary_lines(report: ExpertReport) -> list[str]:
    lines = []
    if report["summary"]:
        rows = [["", "against", *(cell for band in BANDS for cell in (band, "worst case"))]]
        for mean in report["summary"]:
            rows.append([mean["ours"], mean["against"]])
            for band in map(mean["bands"].get, BANDS):
                worst = f"{band['worst']:.2f} at {band['worst_case']}" if band else ""
                rows[-1] += [band_mean(band), worst]
        lines += ["", "Geometric means of the ratios", aligned(rows, left=(0, 1, 3, 5))]
    if shares := report["shares"]:
        bands = list(dict.fromkeys(band for mean in shares for band in mean["bands"]))
        rows = [[mean["ours"], *(_share(mean["bands"].get(b)) for b in bands)] for mean in shares]
        title = "Share of the memory limit on the active experts' bytes: geometric mean (worst)"
        lines += ["", title, aligned([["", *bands], *rows], left=(0,))]
    if costs := report.get("invariance"):
        lines += ["", cost_table([_cost_row(mean) for mean in costs])]
    return lines + stop_lines(report, "")


def _cost_row(mean: ExpertMean) -> list[str]:
    dearest = max(mean["bands"].values(), key=lambda band: band["worst"])
    return [mean["ours"], *cost_cells(mean["bands"], dearest["worst"], dearest["worst_case"])]


def _share(band: ExpertBand | None) -> str:
    return f"{band['ratio']:.0%} ({band['worst']:.0%})" if band else "-"
