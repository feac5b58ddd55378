"""Runs an expert suite, printing and saving each case as it ends."""

import json
import sys
from pathlib import Path

from scalemul._tools.bench.chatter import stdout_to_stderr
from scalemul._tools.bench.experts.ahead import try_ahead
from scalemul._tools.bench.experts.lineup import line_up_experts
from scalemul._tools.bench.experts.measure import empty_report, measure_experts
from scalemul._tools.bench.experts.report import our_expert_faults
from scalemul._tools.bench.experts.settings import ExpertSettings
from scalemul._tools.bench.experts.tables import case_lines, summary_lines
from scalemul._tools.bench.report import check_report_file, raise_first, write_report


def bench_experts(
    settings: ExpertSettings,
    *,
    jobs: int | None = None,
    as_json: bool = False,
    save: Path | None = None,
) -> None:
    """If a scalemul kernel failed or was wrong, it raises at the end."""
    if save:
        check_report_file(save)
    with stdout_to_stderr():
        lineup = line_up_experts(settings)
        try_ahead(lineup, jobs)
    report, printed = empty_report(lineup), 0
    steps = measure_experts(lineup, report)
    while True:
        with stdout_to_stderr():
            if next(steps, None) is None:
                break
        for line in case_lines(report)[printed:]:
            print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
            printed += 1
        if save:
            write_report(report, save)
    print(json.dumps(report, indent=1) if as_json else "\n".join(summary_lines(report)), flush=True)
    raise_first(our_expert_faults(report))
