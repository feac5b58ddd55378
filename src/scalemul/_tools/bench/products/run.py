"""Runs one format, saving the report as it grows."""

import json
from collections.abc import Sequence
from pathlib import Path

from scalemul._tools.bench.chart import check_chart_file
from scalemul._tools.bench.files import check_report_file, write_report
from scalemul._tools.bench.products.ahead import compile_ahead
from scalemul._tools.bench.products.chart import save_chart
from scalemul._tools.bench.products.lineup import line_up
from scalemul._tools.bench.products.measure import measure_run
from scalemul._tools.bench.products.report import our_faults
from scalemul._tools.bench.products.settings import PREPARED, checked_settings
from scalemul._tools.bench.products.tables import tables
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.errors import raise_first


def bench(
    format: str,
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    *,
    act: str | None = None,
    product_only: bool = False,
    layout: str = PREPARED,
    against: Sequence[str] = (),
    spaced: bool = False,
    invariant: bool = False,
    kernels: Sequence[str] = (),
    device: str | None = None,
    jobs: int | None = None,
    as_json: bool = False,
    save: Path | None = None,
    plot: Path | None = None,
) -> None:
    """Prints the report. If a scalemul kernel failed or was wrong, it then raises."""
    check_report_file(save)
    check_chart_file(plot)
    settings = checked_settings(
        format,
        shapes,
        tokens,
        kernels,
        device,
        act,
        product_only,
        layout=layout,
        against=against,
        spaced=spaced,
        invariant=invariant,
    )
    with stdout_to_stderr():
        lineup = line_up(settings)
        compile_ahead([lineup], None, settings.device, jobs)
        for report in measure_run(lineup):
            if save:
                write_report(report, save)
    print(json.dumps(report, indent=1) if as_json else tables(report), flush=True)
    faults = our_faults(report)
    if plot and (report["summary"] or not faults):
        save_chart(report, plot)
    raise_first(faults)
