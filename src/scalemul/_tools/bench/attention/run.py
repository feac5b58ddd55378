"""Runs the attention suite, printing and saving each case as it ends."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch

from scalemul._tools.bench.attention import lineup
from scalemul._tools.bench.attention.cases import ATTENTION, AttentionSettings, Sizing
from scalemul._tools.bench.attention.race import race
from scalemul._tools.bench.attention.report import (
    AttentionCase,
    AttentionReport,
    add_ratios,
    our_attention_faults,
)
from scalemul._tools.bench.attention.tables import report_lines
from scalemul._tools.bench.figures import add_share
from scalemul._tools.bench.files import check_report_file
from scalemul._tools.bench.progress import follow
from scalemul._tools.bench.report import Result, header
from scalemul._tools.device import device_name, on_device
from scalemul._tools.errors import describe, raise_first
from scalemul._tools.versions import library_versions


def bench_attention(
    settings: AttentionSettings,
    *,
    jobs: int | None = None,
    as_json: bool = False,
    save: Path | None = None,
) -> None:
    """If a scalemul kernel failed or was wrong, it raises at the end."""
    check_report_file(save)
    report = follow(measure_attention(settings, jobs), report_lines, as_json, save)
    assert report is not None  # there is always a case
    if as_json:
        print(json.dumps(report, indent=1), flush=True)
    raise_first(our_attention_faults(report))


def measure_attention(settings: AttentionSettings, jobs: int | None) -> Iterator[AttentionReport]:
    """Gives the report whenever it has gained a case, or the reason why it will gain no more."""
    device = settings.device
    report = AttentionReport(
        **header(device, library_versions(device)),
        suite=ATTENTION,
        cases=[],
        stopped=None,
    )
    if device.type == "cuda" and not torch.version.hip:
        report["libraries"]["cuDNN"] = str(torch.backends.cudnn.version())
    try:
        lineups = {case: lineup.line_up(case, settings) for case in settings.cases}
        faults = lineup.try_ahead([o for ours in lineups.values() for o in ours], device, jobs)
        for case, ours in lineups.items():
            with on_device(device):
                report["cases"].append(_measure(case, ours, faults, device))
            yield report
    except Exception as error:
        # After a fault on the device no later call can work, but the cases so far stand.
        report["stopped"] = describe(error)
        yield report


def _measure(
    case: Sizing,
    ours: list[lineup.Ours],
    faults: dict[lineup.Ours, dict[str, Result]],
    device: torch.device,
) -> AttentionCase:
    known = {each.name: faults.get(each, {}) for each in ours}
    results = race(
        lineup.ways_of(case, ours, device), known, torch.empty(case.tokens, device=device)
    )
    for each in ours:
        if (result := results[each.name])["status"] == "ok":
            add_share(result, case.moved_bytes(each.format), case.flop, device_name(device))
            add_ratios(result, {rival: results[rival] for rival in each.rivals})
    return AttentionCase(name=str(case), op=case.op, ours=list(known), results=results)
