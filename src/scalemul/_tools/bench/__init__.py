"""`scalemul bench`: scalemul against cuBLAS and its peers, in one run on one device."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scalemul._errors import ScalemulError
from scalemul._tools.bench.ahead import compile_ahead
from scalemul._tools.bench.attention.cases import ATTENTION, checked_attention_settings
from scalemul._tools.bench.attention.report import our_attention_faults
from scalemul._tools.bench.attention.run import measure_attention
from scalemul._tools.bench.attention.tables import attention_tables
from scalemul._tools.bench.chart import check_chart_file, save_chart
from scalemul._tools.bench.chatter import stdout_to_stderr
from scalemul._tools.bench.experts.report import is_expert_report
from scalemul._tools.bench.experts.tables import expert_tables
from scalemul._tools.bench.lineup import line_up
from scalemul._tools.bench.measure import measure_run
from scalemul._tools.bench.model.report import SUITE, model_table
from scalemul._tools.bench.quantizers import STANDARD_SHAPE, check_quantizer_memory
from scalemul._tools.bench.report import (
    check_report_file,
    our_faults,
    our_suite_faults,
    raise_first,
    read_report,
    write_report,
)
from scalemul._tools.bench.settings import PREPARED, checked_settings, timed_device
from scalemul._tools.bench.suite_chart import save_suite_chart
from scalemul._tools.bench.suite_tables import suite_tables
from scalemul._tools.bench.suites import QUANTIZERS, checked_suites, measure_suites, suite_settings
from scalemul._tools.bench.tables import tables
from scalemul._tools.bench.training.settings import TRAINING
from scalemul._tools.bench.training.tables import training_tables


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
    kernels: Sequence[str] = (),
    device: str | None = None,
    jobs: int | None = None,
    as_json: bool = False,
    save: Path | None = None,
    plot: Path | None = None,
) -> None:
    """Prints the report. If a scalemul kernel failed or was wrong, it then raises."""
    _check_files(save, plot)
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


def bench_suites(
    names: Sequence[str],
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    *,
    quantizer_shape: tuple[int, int] = STANDARD_SHAPE,
    layout: str | None = None,
    spaced: bool = False,
    kernels: Sequence[str] = (),
    device: str | None = None,
    jobs: int | None = None,
    as_json: bool = False,
    save: Path | None = None,
    plot: Path | None = None,
) -> None:
    """The same for suites."""
    _check_files(save, plot)
    suites, where = checked_suites(names), timed_device(device)
    runs = suite_settings(suites, shapes, tokens, kernels, device, layout, spaced)
    if matrix := quantizer_shape if QUANTIZERS in suites else None:
        check_quantizer_memory(matrix, where)
    attention = checked_attention_settings(device=device) if ATTENTION in suites else None
    with stdout_to_stderr():
        lineups = {name: line_up(settings) for name, settings in runs.items()}
        compile_ahead([*lineups.values()], matrix, where, jobs)
        for report in measure_suites(lineups, matrix, where):
            if save:
                write_report(report, save)
        for part in measure_attention(attention, jobs) if attention else ():
            report["attention"] = part
            if save:
                write_report(report, save)
    print(json.dumps(report, indent=1) if as_json else suite_tables(report), flush=True)
    try:
        if plot:
            save_suite_chart(report, plot)
    finally:  # a fault is why there was nothing to draw
        faults = our_attention_faults(report["attention"]) if attention else []
        raise_first(our_suite_faults(report) + faults)


def redraw(saved: Path | str, plot: Path | str | None = None) -> None:
    """Prints the tables of a report from `--json` or `--save`, and draws its chart."""
    report: Any = read_report(Path(saved))
    if is_expert_report(report):
        if plot:
            raise ScalemulError(f"{saved} is from the {report['suite']} suite, which has no chart")
        writers: dict[str, Any] = {
            SUITE: model_table,
            TRAINING: training_tables,
            ATTENTION: attention_tables,
        }
        print(writers.get(report["suite"], expert_tables)(report))
        return
    has_suites = "runs" in report
    print(suite_tables(report) if has_suites else tables(report))
    if plot:
        check_chart_file(Path(plot))
        (save_suite_chart if has_suites else save_chart)(report, Path(plot))


def _check_files(save: Path | None, plot: Path | None) -> None:
    if save:
        check_report_file(save)
    if plot:
        check_chart_file(plot)
