"""What every chart shares: its file and its colours."""

import importlib
from pathlib import Path
from typing import Any

from scalemul._errors import ScalemulError
from scalemul._tools.bench.files import check_report_file

SUFFIXES = (".png", ".svg", ".pdf")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
GREY = "#555555"


def check_chart_file(path: Path | None) -> None:
    """Raises now what drawing it would raise after the whole run."""
    if path is None:
        return
    if path.suffix.lower() not in SUFFIXES:
        raise ScalemulError(
            f"the plot file is {str(path)!r}; expected a name that ends in one of "
            + ", ".join(SUFFIXES)
        )
    check_report_file(path, "plot")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise ScalemulError(f"--plot needs matplotlib: pip install matplotlib ({error})") from error


def save_figure(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, dpi=160, facecolor="white")
    except OSError as error:
        raise ScalemulError(f"cannot write the plot: {error}") from error
