"""Runs the training suites, saving the report as each case ends."""

import gc
import json
from pathlib import Path

from tqdm import tqdm

from scalemul._tools.bench.files import check_report_file, write_report
from scalemul._tools.bench.report import Result, header
from scalemul._tools.bench.training import lineup
from scalemul._tools.bench.training.race import race
from scalemul._tools.bench.training.report import (
    TrainingCase,
    TrainingReport,
    add_ratios,
    our_training_faults,
    summarize,
)
from scalemul._tools.bench.training.settings import LINEAR, TRAINING, Sizing, TrainingSettings
from scalemul._tools.bench.training.tables import training_tables
from scalemul._tools.bench.training.workload import Workload
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.device import on_device
from scalemul._tools.errors import describe, raise_first
from scalemul._tools.versions import library_versions, package_version


def bench_training(
    settings: TrainingSettings,
    *,
    jobs: int | None = None,
    as_json: bool = False,
    save: Path | None = None,
) -> None:
    """If one of our layers failed or was wrong, it raises at the end."""
    check_report_file(save)
    report = _empty_report(settings)
    with stdout_to_stderr(), on_device(settings.device):
        faults = lineup.try_ahead(settings, jobs)
        for case in tqdm(settings.cases, unit="case", leave=False, mininterval=1):
            try:
                report["cases"].append(_measure(case, settings, faults[case]))
            except Exception as error:
                # After a fault on the device no later call can work, but the cases so far stand.
                report["stopped"] = describe(error)
            report["summary"] = summarize(report["cases"])
            if save:
                write_report(report, save)
            if report["stopped"]:
                break
    print(json.dumps(report, indent=1) if as_json else training_tables(report), flush=True)
    raise_first(our_training_faults(report))


def _empty_report(settings: TrainingSettings) -> TrainingReport:
    device, absent = settings.device, {}
    libraries = library_versions(device)
    if settings.with_peers and any(case.table == LINEAR for case in settings.cases):
        if lineup.has_torchao():
            libraries["torchao"] = package_version("torchao")
        else:
            absent["torchao"] = "not installed"
    return TrainingReport(
        **header(device, libraries, "cuda_events"),
        suite=TRAINING,
        absent=absent,
        cases=[],
        summary=[],
        stopped=None,
    )


def _measure(sizing: Sizing, settings: TrainingSettings, faults: dict[str, Result]) -> TrainingCase:
    contenders = lineup.contenders_of(sizing, settings)
    lineup.forget_compiled(contenders)
    if settings.device.type == "cuda":
        gc.collect()  # the last case's tensors, so that this one has the room
    case = TrainingCase(
        table=sizing.table,
        name=str(sizing),
        tokens=sizing.tokens,
        rows=sizing.rows,
        weight_shape=list(sizing.weight_shape),
        ours=[contender.name for contender in contenders if contender.ours],
        results=race(Workload(sizing, settings.device), contenders, faults),
    )
    add_ratios(case)
    return case
