"""`scalemul bench`: scalemul against cuBLAS and its peers, in one run on one device."""

import json
from collections.abc import Sequence
from pathlib import Path

from scalemul._errors import ScalemulError
from scalemul._tools.bench.chart import check_chart_file, save_chart
from scalemul._tools.bench.chatter import stdout_to_stderr
from scalemul._tools.bench.measure import measure_all
from scalemul._tools.bench.report import our_faults, read_report
from scalemul._tools.bench.settings import checked_settings
from scalemul._tools.bench.tables import tables


def bench(
    format: str,
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    *,
    kernels: Sequence[str] = (),
    device: str | None = None,
    as_json: bool = False,
    plot: Path | None = None,
) -> None:
    """Prints the report. If a scalemul kernel failed or was wrong, it then raises."""
    if plot:
        check_chart_file(plot)
    settings = checked_settings(format, shapes, tokens, kernels, device)
    with stdout_to_stderr():
        report = measure_all(settings)
    print(json.dumps(report, indent=1) if as_json else tables(report), flush=True)
    faults = our_faults(report)
    if plot and (report["summary"] or not faults):
        save_chart(report, plot)
    if faults:
        raise ScalemulError(faults[0] + f" (and {len(faults) - 1} more)" * (len(faults) > 1))


def redraw(saved: Path | str, plot: Path | str | None = None) -> None:
    """Prints the tables of a report saved from `--json`, and draws its chart."""
    report = read_report(Path(saved))
    print(tables(report))
    if plot:
        check_chart_file(Path(plot))
        save_chart(report, Path(plot))
