"""A report of suites as text: each run's tables, and last the summary of them all."""

import textwrap
from collections import defaultdict

from scalemul._tools.bench.attention.tables import attention_tables
from scalemul._tools.bench.figures import BANDS
from scalemul._tools.bench.invariance import cost_table
from scalemul._tools.bench.products.report import (
    Case,
    Comparison,
    Report,
    case_name,
    operands_name,
    subjects,
)
from scalemul._tools.bench.products.tables import (
    cost_rows,
    findings_of,
    memory_rows,
    memory_table,
    notes,
    shortfalls,
    summaries_of,
    tables,
)
from scalemul._tools.bench.quantizers import QuantizerReport
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.suites.report import SuiteReport
from scalemul._tools.bench.tables import band_mean, figure, library_list, stop_lines
from scalemul._tools.columns import aligned

MAX_REMARK = 200


def suite_tables(report: SuiteReport) -> str:
    runs = report["runs"]
    sections = [f"== {name} ==\n{tables(run)}" for name, run in runs.items()]
    if "attention" in report:
        sections.append(f"== attention ==\n{attention_tables(report['attention'])}")
    sections += [
        f"== summary ==\n{report['device']}; {library_list(report)}",
        _remarks(runs),
        _quantizers(report["quantizers"]) if report["quantizers"] else "",
        _memory(runs),
        _shortfalls(runs),
        *(
            _means(runs, which)
            for which in dict.fromkeys(w for r in runs.values() for w in summaries_of(r))
        ),
        cost_table([row for run in runs.values() for row in cost_rows(run)]),
        *stop_lines(report),
    ]
    return "\n\n".join(filter(None, sections))


def sides(run: Report, comparison: Comparison) -> tuple[str, str]:
    """What was multiplied, with which of ours unless that is the plain call; and the rival."""
    ours, rival = (
        run["contenders"][name]["label"]
        for name in (comparison["contender"], comparison["against"])
    )
    return operands_name(run) + f", {ours}" * (ours != "scalemul"), rival


def _remarks(runs: dict[str, Report]) -> str:
    """Each run's notes, shortened, and each only once."""
    firsts: dict[str, str] = {}
    for name, run in runs.items():
        for line in notes(run).splitlines():
            firsts.setdefault(line, textwrap.shorten(f"{name}: {line}", MAX_REMARK))
    return "\n".join(firsts.values())


def _memory(runs: dict[str, Report]) -> str:
    """Ours, by format."""
    results: dict[str, list[tuple[Case, Result]]] = defaultdict(list)
    for run in runs.values():
        ours = subjects(run["contenders"])
        results[run["format"]] += [(c, c["results"][name]) for c in run["cases"] for name in ours]
    return memory_table([row for each in results.items() for row in memory_rows(*each)])


def _shortfalls(runs: dict[str, Report]) -> str:
    return "\n".join(
        f"{name}: {line}"
        for name, run in runs.items()
        for how, findings in findings_of(run).items()
        if (line := shortfalls(findings, how))
    )


def _means(runs: dict[str, Report], which: str) -> str:
    rows = [
        [
            name.split()[0],
            *sides(run, comparison),
            *(band_mean(comparison["bands"].get(band)) for band in BANDS),
            f"{comparison['worst']['ratio']:.2f} at {case_name(comparison['worst'])}",
        ]
        for name, run in runs.items()
        for comparison in summaries_of(run).get(which, ())
    ]
    if not rows:
        return ""
    header = ["suite", "X x W", "against", *BANDS, "worst case"]
    table = aligned([header, *rows], left=(0, 1, 2, len(header) - 1))
    return f"Geometric means of the rival's time over ours{which}\n{table}"


def _quantizers(report: QuantizerReport) -> str:
    rows = [["", "µs", "TB/s", "of copy_", "with rereads"]]
    rows.append(["copy_", f"{report['copy_us']:.1f}", f"{report['copy_tb_per_s']:.3f}", "", ""])
    faults = []
    for name, result in report["results"].items():
        shares = result.get("share_of_copy"), result.get("share_with_rereads")
        rows.append([name, figure(result.get("us"), ".1f", result["status"])])
        rows[-1] += [figure(result.get("tb_per_s"), ".3f"), *(figure(s, ".0%", "") for s in shares)]
        faults += [f"{name}: {result['reason']}"] if "reason" in result else []
    title = (
        "Quantizing {}x{} BF16, in bytes read once and written. A scale that spans the rows takes "
        "a pass for its peak.".format(*report["shape"])
    )
    return "\n".join([title, aligned(rows, left=(0,)), *faults])
