"""A run's report, exactly as `--json` prints it."""

import importlib.metadata
import json
import os
import platform
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import torch

from scalemul._errors import ScalemulError

VERSION = 1  # of this layout; it rises when a field goes or changes its meaning


class Result(TypedDict):
    """One contender on one case. Only a result that is "ok" has figures, and others a reason."""

    status: Literal["ok", "skipped", "failed", "wrong"]
    reason: NotRequired[str]
    kernel: NotRequired[str]
    act: NotRequired[str]  # the format in which it multiplied X, unless that is BF16
    is_prepared: NotRequired[bool]  # where its weight is a QTensor
    held_bytes: NotRequired[int]  # for one weight, unless that is dense
    packed_bytes: NotRequired[int]  # of that weight's codes and scales
    error: NotRequired[float]  # relative Frobenius
    us: NotRequired[float]
    tb_per_s: NotRequired[float]
    tflop_per_s: NotRequired[float]
    share_of_limit: NotRequired[float | None]
    share_of_memory: NotRequired[float | None]  # in the expert suites: of weights read alone
    host_us: NotRequired[float]  # in the first case only
    ratios: NotRequired[dict[str, float]]  # ours only: each rival's time over this one
    set_aside: NotRequired[dict[str, float | str]]  # its other ways to run: their µs or fault
    spaced: NotRequired["Result"]  # timed again as a pair, with a small kernel before each call


class Case(TypedDict):
    m: int
    n: int
    k: int
    results: dict[str, Result]
    spacer_us: NotRequired[float]  # of that small kernel alone
    wall_seconds: NotRequired[float]  # that checking and timing the case took


class Band(TypedDict):
    ratio: float  # a geometric mean
    cases: int  # in which both were timed
    of: int


class Worst(TypedDict):
    ratio: float
    m: int
    n: int
    k: int


class Comparison(TypedDict):
    contender: str
    against: str
    bands: dict[str, Band]
    worst: Worst


class Loss(TypedDict):
    """The plain call on one case. A time over another is negative where scalemul is ahead."""

    m: int
    n: int
    k: int
    kernel: str
    us: float
    peer: NotRequired[str]  # the fastest other library on quantized weights
    ratio: NotRequired[float]
    us_over_peer: NotRequired[float]
    share_of_limit: NotRequired[float]
    us_over_limit: NotRequired[float]


class Losses(TypedDict):
    cases: list[Loss]  # the most time lost to a peer first
    under_peer: tuple[int, int]  # so many cases, of so many with a peer
    under_dense: tuple[int, int]  # the same, of the weight-only cases with few tokens


class Findings(TypedDict):
    """What follows from a run's cases."""

    summary: list[Comparison]
    standard_summary: NotRequired[list[Comparison]]  # where the run has those cases and more
    losses: NotRequired[Losses]


class Entry(TypedDict):
    label: str
    ours: bool
    absent: str | None  # why it took no part
    is_baseline: NotRequired[bool]  # it is ours, and a rival of the plain call too
    is_dense: NotRequired[bool]  # it reads a BF16 weight
    format: NotRequired[str]  # of its weight, unless that is the run's


class Report(Findings):
    version: int
    device: str
    clock: Literal["cuda_graph", "wall"]
    libraries: dict[str, str]
    format: str
    act: NotRequired[str | None]  # as it was asked for
    product_only: NotRequired[bool]
    layout: NotRequired[str]  # as it was asked for
    contenders: dict[str, Entry]
    cases: list[Case]
    spaced: NotRequired[Findings]  # of the pairs
    stopped: str | None  # why the run ended early


class QuantizerResult(TypedDict):
    """Only one that is "ok" has figures. The rates count the input once, and what is written."""

    status: Literal["ok", "skipped", "failed", "wrong"]
    reason: NotRequired[str]
    us: NotRequired[float]
    tb_per_s: NotRequired[float]
    share_of_copy: NotRequired[float]
    share_with_rereads: NotRequired[float]  # only where the input is read again


class QuantizerReport(TypedDict):
    shape: list[int]
    copy_us: float
    copy_tb_per_s: float
    results: dict[str, QuantizerResult]


class SuiteReport(TypedDict):
    """What `--suite` gives."""

    version: int
    device: str
    libraries: dict[str, str]
    runs: dict[str, Report]
    quantizers: QuantizerReport | None
    attention: NotRequired[Any]  # the report that this suite gives alone
    stopped: str | None


def package_version(package: str = "scalemul") -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU"


def library_versions(device: torch.device) -> dict[str, str]:
    versions = {"scalemul": package_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions["ROCm" if torch.version.hip else "CUDA"] = str(
            torch.version.hip or torch.version.cuda
        )
        versions["Triton"] = package_version("triton")
    return versions


def case_name(case: Case | Worst) -> str:
    return f"{case['n']}x{case['k']}, M={case['m']}"


def operands_name(report: Report) -> str:
    act, w = report.get("act"), report["format"] + " as stored" * (report.get("layout") == "stored")
    if act is None:
        return f"BF16 x {w}"
    return f"{act} x {w}" if report.get("product_only") else f"act={act} x {w}"


def subjects(entries: Mapping[str, Entry]) -> list[str]:
    """Those that get ratios: ours, on the run's weight."""
    return [name for name, entry in entries.items() if entry["ours"] and "format" not in entry]


def rivals_of(entries: Mapping[str, Entry], subject: str) -> list[str]:
    return [
        name
        for name, entry in entries.items()
        if not (entry["ours"] or entry["absent"])
        or (subject == "scalemul" and entry.get("is_baseline"))
    ]


def spaced_cases(cases: Sequence[Case]) -> list[Case]:
    """The same cases, with each pair in place of its product."""
    return [
        Case(
            m=case["m"],
            n=case["n"],
            k=case["k"],
            results={name: r.get("spaced", r) for name, r in case["results"].items()},
        )
        for case in cases
    ]


def our_faults(report: Report) -> list[str]:
    """What makes a run a failure. A rival's faults do not."""
    stop = [f"the run stopped early: {report['stopped']}"] if report["stopped"] else []
    return stop + [
        f"{report['contenders'][name]['label']} on {case_name(case)}: {result['reason']}"
        for case in spaced_cases(report["cases"])  # one that failed back to back has no pair
        for name, result in case["results"].items()
        if report["contenders"][name]["ours"] and result["status"] in ("failed", "wrong")
    ]


def our_suite_faults(report: SuiteReport) -> list[str]:
    faults = [f"the run stopped early: {report['stopped']}"] if report["stopped"] else []
    for name, run in report["runs"].items():
        faults += [f"{name}: {fault}" for fault in our_faults(run)]
    results = report["quantizers"]["results"] if report["quantizers"] else {}
    return faults + [
        f"quantize {name}: {r['reason']}" for name, r in results.items() if "reason" in r
    ]


def raise_first(faults: Sequence[str]) -> None:
    if faults:
        raise ScalemulError(faults[0] + f" (and {len(faults) - 1} more)" * (len(faults) > 1))


def check_report_file(path: Path, role: str = "report") -> None:
    """Raises now what writing it would raise after the run."""
    problem = None
    if not path.parent.is_dir():
        problem = "a file in a folder that exists"
    elif path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        problem = "a file that can be written"
    if problem:
        raise ScalemulError(f"the {role} file is {str(path)!r}; expected {problem}")


def write_report(report: Mapping[str, Any], path: Path) -> None:
    """A run that is killed while it writes leaves the report before, whole."""
    text, target = json.dumps(report, indent=1) + "\n", path.resolve()
    try:
        if path.is_file() and os.access(target.parent, os.W_OK):
            draft = target.with_name(f".scalemul-{os.getpid()}.json")
            draft.write_text(text)
            shutil.copymode(target, draft)
            draft.replace(target)
        else:
            path.write_text(text)
    except OSError as error:
        raise ScalemulError(f"cannot write the report: {error}") from error


def read_report(path: Path) -> Any:
    try:
        report = json.loads(path.read_bytes())
        version = report["version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ScalemulError(f"{path} is not a report from `bench --json`: {error!r}") from error
    if version != VERSION:
        raise ScalemulError(f"{path} has version {version!r}; expected {VERSION}")
    return report
