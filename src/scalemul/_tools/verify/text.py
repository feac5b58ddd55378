"""A report as text."""

import re
from collections import defaultdict
from collections.abc import Sequence

from scalemul._tools.columns import aligned
from scalemul._tools.verify.report import (
    KernelReport,
    QuantizerReport,
    Report,
    Setting,
    Skip,
    label_of,
)

MAX_LINES = 10  # of one kernel's failures, and of its skips
MAX_NAMES = 4


def as_text(report: Report) -> str:
    kernels, quantizers = report["kernels"], report["quantizers"]
    sections = [
        heading(report) + f"; {report['instruction']} forced" * bool(report["instruction"]),
        _table(kernels) if kernels else "",
        _sampling_note(kernels),
        _quantizer_section(quantizers) if quantizers else "",
        *(section(f"{label_of(kernel)} skipped", _skip_lines(kernel)) for kernel in kernels),
        *(section(f"{label_of(kernel)} failed", _failure_lines(kernel)) for kernel in kernels),
        *(
            f"The plugin {name!r} is broken: {why}"
            for name, why in report["broken_plugins"].items()
        ),
        report["stopped"] and f"The run stopped early: {report['stopped']}",
    ]
    return "\n\n".join(filter(None, sections))


def heading(report: Setting) -> str:
    libraries = ", ".join(f"{name} {version}" for name, version in report["libraries"].items())
    return f"{report['device']} ({report['target']}); {libraries}"


def _table(kernels: Sequence[KernelReport]) -> str:
    header = ["kernel", "signatures", "passed", "failed", "skipped", "error/bound", "result"]
    return aligned([header, *map(_row, kernels)], left=(0, len(header) - 1))


def _row(kernel: KernelReport) -> list[str]:
    return [
        label_of(kernel),
        f"{kernel['signatures_checked']} of {kernel['signatures']}",
        *map(str, (kernel["passed"], kernel["failed"], kernel["skipped"])),
        "-" if kernel["worst_error"] is None else f"{kernel['worst_error']:.2f}",
        ": ".join(filter(None, (kernel["status"], kernel["reason"]))),
    ]


def _sampling_note(kernels: Sequence[KernelReport]) -> str:
    sampled = (each for each in kernels if 0 < each["signatures_chosen"] < each["signatures"])
    names = dict.fromkeys(each["name"] for each in sampled)
    advice = "Name others with --a and --b, or check every one with --all."
    note = f"Only a sample of the signatures was checked for {', '.join(names)}.\n{advice}"
    return note if names else ""


def _quantizer_section(quantizers: QuantizerReport) -> str:
    count = len(quantizers["formats"])
    counts = "{passed} checks passed, {failed} failed".format_map(quantizers)
    title = f"Quantizers of {count} format{'s' * (count > 1)}: {counts}"
    lines = ["{format}, {case}: {reason}".format_map(each) for each in quantizers["failures"]]
    return section(title, lines) or title


def _skip_lines(kernel: KernelReport) -> list[str]:
    """Skips with like reasons share a line. Signatures that no call can reach come first."""
    alike: dict[str, list[Skip]] = defaultdict(list)
    for skip in sorted(kernel["skips"], key=lambda skip: skip["case"] is not None):
        if skip["case"] is None:
            alike[skip["reason"]].append(skip)
        elif _gist(skip["reason"]) != _gist(kernel["reason"] or ""):  # which the table has given
            alike[_gist(skip["reason"])].append(skip)
    return [_skip_line(skips) for skips in alike.values()]


def _gist(reason: str) -> str:
    """Without its sizes, dtypes and formats, all of which have a digit."""
    return re.sub(r"\S*\d\S*", "#", reason)


def _skip_line(skips: Sequence[Skip]) -> str:
    names = [skip["case"] or f"({signature})" for skip in skips for signature in skip["signatures"]]
    example = "e.g. " * (len({skip["reason"] for skip in skips}) > 1)
    return f"{_listed([*dict.fromkeys(names)])}: {example}{skips[0]['reason']}"


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - MAX_NAMES
    return ", ".join(names[:MAX_NAMES]) + f" and {rest} more" * (rest > 0)


def _failure_lines(kernel: KernelReport) -> list[str]:
    line = "{kernel} ({signature}), {case}, M={m} N={n} K={k}: {reason}"
    return [line.format(kernel=label_of(kernel), **failure) for failure in kernel["failures"]]


def section(title: str, lines: Sequence[str]) -> str:
    rest = len(lines) - MAX_LINES
    shown = [*lines[:MAX_LINES], *[f"and {rest} more, which --json lists"] * (rest > 0)]
    return "\n  ".join([title, *shown]) if lines else ""
