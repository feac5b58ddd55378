"""A report of suites, exactly as `--json` prints it."""

from typing import Any, NotRequired, TypedDict

from scalemul._tools.bench.products.report import Report, our_faults
from scalemul._tools.bench.quantizers import QuantizerReport
from scalemul._tools.bench.report import early_stop


class SuiteReport(TypedDict):
    """What `--suite` gives."""

    version: int
    device: str
    libraries: dict[str, str]
    runs: dict[str, Report]
    quantizers: QuantizerReport | None
    attention: NotRequired[Any]  # the report that this suite gives alone
    stopped: str | None


def our_suite_faults(report: SuiteReport) -> list[str]:
    faults = early_stop(report)
    for name, run in report["runs"].items():
        faults += [f"{name}: {fault}" for fault in our_faults(run)]
    results = report["quantizers"]["results"] if report["quantizers"] else {}
    return faults + [
        f"quantize {name}: {r['reason']}" for name, r in results.items() if "reason" in r
    ]
