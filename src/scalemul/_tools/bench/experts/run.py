"""Runs an expert suite, printing and saving each case as it ends."""

import json
from pathlib import Path

from scalemul._tools.bench.experts.ahead import try_ahead
from scalemul._tools.bench.experts.lineup import line_up_experts
from scalemul._tools.bench.experts.measure import empty_report, measure_experts
from scalemul._tools.bench.experts.report import our_expert_faults
from scalemul._tools.bench.experts.settings import ExpertSettings
from scalemul._tools.bench.experts.tables import case_lines, summary_lines
from scalemul._tools.bench.files import check_report_file
from scalemul._tools.bench.progress import follow
from scalemul._tools.chatter import stdout_to_stderr
from scalemul._tools.errors import raise_first


def bench_experts(
    settings: ExpertSettings,
    *,
    jobs: int | None = None,
    as_json: bool = False,
    save: Path | None = None,
) -> None:
    """If a scalemul kernel failed or was wrong, it raises at the end."""
    check_report_file(save)
    with stdout_to_stderr():
        lineup = line_up_experts(settings)
        try_ahead(lineup, jobs)
    report = empty_report(lineup)
    follow(measure_experts(lineup, report), case_lines, as_json, save)
    print(json.dumps(report, indent=1) if as_json else "\n".join(summary_lines(report)), flush=True)
    raise_first(our_expert_faults(report))
