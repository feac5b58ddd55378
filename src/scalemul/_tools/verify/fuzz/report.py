"""A random run's report, as `--json` prints it, and as text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

from scalemul._tools.columns import aligned
from scalemul._tools.verify.fuzz.checks import Result
from scalemul._tools.verify.fuzz.problems import problem_at
from scalemul._tools.verify.report import Setting
from scalemul._tools.verify.text import heading, section


class KernelCounts(TypedDict):
    name: str
    op: str
    problems: int
    failed: int
    configs: int  # how many different ones it ran in
    worst_error: float


class Failure(TypedDict):
    problem: int
    kernel: str
    description: str
    reason: str


class RandomReport(Setting):
    seed: int
    passed: int
    kernels: list[KernelCounts]
    failures: list[Failure]
    unchecked: list[int]
    faults: list[str]


def report_of(
    setting: Setting,
    seed: int,
    indices: Sequence[int],
    results: Sequence[Result],
    on_gpu: bool,
    stopped: str | None,
) -> RandomReport:
    by_kernel = defaultdict(list)
    for result in results:
        by_kernel[result.op, result.kernel].append(result)
    failures = [
        Failure(
            problem=each.index,
            kernel=each.kernel,
            description=str(problem_at(seed, each.index, on_gpu)),
            reason=each.fault,
        )
        for each in sorted(results, key=lambda each: each.index)
        if each.fault
    ]
    unchecked = sorted(set(indices) - {each.index for each in results})
    faults = [f"{len(failures)} of {len(results)} problems failed"] * bool(failures)
    faults += [
        f"problem {each.index} left the device unusable"
        for each in results
        if each.broke_the_device
    ]
    if unchecked:
        faults.append(f"{len(unchecked)} were not checked" + f", since {stopped}" * bool(stopped))
    return RandomReport(
        **setting,
        seed=seed,
        passed=len(results) - len(failures),
        kernels=[_counts(*key, own) for key, own in sorted(by_kernel.items())],
        failures=failures,
        unchecked=unchecked,
        faults=faults if indices else ["nothing was checked"],
    )


def _counts(op: str, kernel: str, results: Sequence[Result]) -> KernelCounts:
    return KernelCounts(
        name=kernel,
        op=op,
        problems=len(results),
        failed=sum(each.fault is not None for each in results),
        configs=len({config for each in results for config in each.configs}),
        worst_error=max(each.error for each in results),
    )


def as_text(report: RandomReport) -> str:
    row = "{op} {name} {problems} {failed} {configs} {worst_error:.2f}"
    rows = [[cell.format_map(each) for cell in row.split()] for each in report["kernels"]]
    header = ["op", "kernel", "problems", "failed", "configs", "error/bound"]
    line = "--seed {seed} --problem {problem}: {kernel}, {reason}\n    {description}"
    lines = [line.format(seed=report["seed"], **each) for each in report["failures"]]
    sections = [
        heading(report),
        aligned([header, *rows], left=(0, 1)),
        f"{report['passed']} random problems of seed {report['seed']} passed",
        section("These failed, and `scalemul verify` runs one alone with its options", lines),
    ]
    return "\n\n".join(filter(None, sections))
