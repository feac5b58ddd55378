"""Runs suites one after another, saving the report as it grows."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from scalemul._tools.bench.attention.cases import ATTENTION, checked_attention_settings
from scalemul._tools.bench.attention.report import our_attention_faults
from scalemul._tools.bench.attention.run import measure_attention
from scalemul._tools.bench.chart import check_chart_file
from scalemul._tools.bench.files import check_report_file, write_report
from scalemul._tools.bench.products.ahead import compile_ahead
from scalemul._tools.bench.products.lineup import Lineup, line_up
from scalemul._tools.bench.products.measure import measure_run
from scalemul._tools.bench.quantizers import (
    STANDARD_SHAPE,
    check_quantizer_memory,
    measure_quantizers,
)
from scalemul._tools.bench.report import VERSION
from scalemul._tools.bench.settings import timed_device
from scalemul._tools.bench.suites import QUANTIZERS, checked_suites, suite_settings
from scalemul._tools.bench.suites.chart import save_suite_chart
from scalemul._tools.bench.suites.report import SuiteReport, our_suite_faults
from scalemul._tools.bench.suites.tables import suite_tables
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.device import device_name
from scalemul._tools.errors import describe, raise_first
from scalemul._tools.versions import library_versions


def bench_suites(
    names: Sequence[str],
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    *,
    quantizer_shape: tuple[int, int] = STANDARD_SHAPE,
    layout: str | None = None,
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
    suites, where = checked_suites(names), timed_device(device)
    runs = suite_settings(suites, shapes, tokens, kernels, device, layout, spaced, invariant)
    if matrix := quantizer_shape if QUANTIZERS in suites else None:
        check_quantizer_memory(matrix, where)
    attention = checked_attention_settings(device=device) if ATTENTION in suites else None
    with stdout_to_stderr():
        lineups = {name: line_up(settings) for name, settings in runs.items()}
        compile_ahead([*lineups.values()], matrix, where, jobs)
        for report in _measure(lineups, matrix, where):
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


def _measure(
    lineups: dict[str, Lineup], quantizer_shape: tuple[int, int] | None, device: torch.device
) -> Iterator[SuiteReport]:
    """Gives the report so far every few seconds, and last the whole of it."""
    report = SuiteReport(
        version=VERSION,
        device=device_name(device),
        libraries=library_versions(device),
        runs={},
        quantizers=None,
        stopped=None,
    )
    try:
        if quantizer_shape:
            report["quantizers"] = measure_quantizers(quantizer_shape, device)
    except RuntimeError as error:
        report["stopped"] = f"quantizers: {describe(error)}"
    yield report
    for name, lineup in lineups.items():
        report["libraries"] |= lineup.libraries
        for run in measure_run(lineup):
            report["runs"][name] = run
            yield report
