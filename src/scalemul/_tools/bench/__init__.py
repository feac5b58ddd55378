"""`scalemul bench`: scalemul against its rivals, in one run on one device.

Each sub-package is a suite, whose `run` is its entry. The modules beside them are what they share.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from scalemul._errors import ScalemulError
from scalemul._tools.bench.attention.cases import ATTENTION
from scalemul._tools.bench.attention.tables import attention_tables
from scalemul._tools.bench.chart import check_chart_file
from scalemul._tools.bench.experts.settings import EXPERT_SUITES
from scalemul._tools.bench.experts.tables import expert_tables
from scalemul._tools.bench.files import read_report
from scalemul._tools.bench.model.report import SUITE as MODEL
from scalemul._tools.bench.model.report import model_table
from scalemul._tools.bench.products.chart import save_chart
from scalemul._tools.bench.products.tables import tables
from scalemul._tools.bench.suites.chart import save_suite_chart
from scalemul._tools.bench.suites.tables import suite_tables
from scalemul._tools.bench.training.settings import TRAINING
from scalemul._tools.bench.training.tables import training_tables
from scalemul._tools.errors import describe

_LONE_TABLES: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(EXPERT_SUITES, expert_tables),
    MODEL: model_table,
    TRAINING: training_tables,
    ATTENTION: attention_tables,
}


def redraw(saved: Path | str, plot: Path | str | None = None) -> None:
    """Prints the tables of a report from `--json` or `--save`, and draws its chart."""
    report = read_report(Path(saved))
    if plot and "suite" in report:
        raise ScalemulError(f"{saved} is from the {report['suite']} suite, which has no chart")
    if plot:
        check_chart_file(Path(plot))
    try:
        if "suite" in report:
            print(_LONE_TABLES[report["suite"]](report))
            return
        has_suites = "runs" in report
        print(suite_tables(report) if has_suites else tables(report))
        if plot:
            (save_suite_chart if has_suites else save_chart)(report, Path(plot))
    except ScalemulError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ScalemulError(f"{saved} is not a whole report: {describe(error)}") from error
