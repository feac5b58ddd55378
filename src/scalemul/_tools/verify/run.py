"""The run: schedule every kernel, compile in parallel, then check one case at a time."""

import functools
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from tqdm import tqdm

from scalemul._selection import registry
from scalemul._selection.overrides import kernel_override
from scalemul._selection.plan import build_launch
from scalemul._targets import as_target
from scalemul._tools.bench.case import describe
from scalemul._tools.bench.report import device_name, library_versions
from scalemul._tools.verify.claims import Claims
from scalemul._tools.verify.oracle import KernelFaultError
from scalemul._tools.verify.precision import sums_in_fp32
from scalemul._tools.verify.report import VERSION, Outcome, Report, faults_of, kernel_report
from scalemul._tools.verify.schedule import Check, schedule, why_not_on
from scalemul._tools.verify.trial import Trial


def check_all(
    claims: Claims,
    named: Sequence[str],
    device: torch.device,
    instruction: str | None,
    exhaustive: bool,
) -> Report:
    """`named` are the kernels that were asked for, each of which must get a check."""
    target = as_target(device)
    report = Report(  # begun now, since a device that has faulted may not even give its name
        version=VERSION,
        device=device_name(device),
        target=target.name,
        libraries=library_versions(device),
        instruction=instruction,
        kernels=[],
        broken_plugins=registry.broken_plugins(),
        stopped=None,
        faults=[],
    )
    obstacles = {spec: why_not_on(spec, target) for spec in claims}
    with kernel_override(None), sums_in_fp32():
        scheduled = [
            entry
            for spec, signatures in claims.items()
            if obstacles[spec] is None
            for entry in schedule(spec, signatures, target, instruction, exhaustive)
        ]
        outcomes = [entry for entry in scheduled if isinstance(entry, Outcome)]
        checks = [entry for entry in scheduled if isinstance(entry, Check)]
        results, report["stopped"] = _run(checks, _compile(checks, device), device)
    outcomes += results
    expected = Counter(entry.kernel for entry in scheduled)
    for spec, signatures in claims.items():
        own = [outcome for outcome in outcomes if outcome.kernel == spec.name]
        is_finished = len(own) == expected[spec.name]
        entry = kernel_report(spec, len(signatures), own, obstacles[spec], is_finished)
        report["kernels"].append(entry)
    report["faults"] = faults_of(report, named)
    return report


def _compile(checks: Sequence[Check], device: torch.device) -> dict[Check, Outcome]:
    """Returns the failure of each check whose kernel does not build."""

    def build(check: Check) -> Outcome | None:
        try:
            build_launch(check.problem, check.kernel, device)
        except Exception as error:
            return check.failed(error)
        return None

    # Neighbours share compiled code, so in their own order most threads would wait for one.
    mixed = random.Random(0).sample(checks, len(checks))
    with ThreadPoolExecutor() as pool:
        built = _progress(pool.map(build, mixed), "compiling", len(mixed))
        return {check: failure for failure, check in zip(built, mixed, strict=True) if failure}


def _run(
    checks: Sequence[Check], unbuilt: dict[Check, Outcome], device: torch.device
) -> tuple[list[Outcome], str | None]:
    """The outcomes, and why they end early if they do."""
    outcomes, trial_of = [], functools.lru_cache(maxsize=1)(Trial)
    ordered = sorted(checks, key=lambda check: (str(check.problem.signature), check.case.name))
    with _progress(ordered, "checking", len(ordered)) as progress:
        for check in progress:
            trial = trial_of(check.problem.signature, check.case)
            outcomes.append(unbuilt.get(check) or _outcome(check, trial, device))
            if outcomes[-1].status == "failed" and (fault := _lasting_fault(device)):
                return outcomes, f"{device} is unusable after a check of {check.kernel}: {fault}"
    return outcomes, None


def _progress(items: Iterable[object], stage: str, total: int) -> tqdm:
    """Drawn only on a terminal, since a log would keep every frame."""
    return tqdm(items, stage, total, leave=False, unit="check", disable=None)


def _outcome(check: Check, trial: Trial, device: torch.device) -> Outcome:
    try:
        error = trial.check(check.kernel, check.problem.instruction, device)
    except KernelFaultError as fault:
        return check.failed(str(fault))
    except Exception as raised:
        return check.failed(raised)
    return Outcome(check.kernel, check.problem.signature, check.case, "passed", error=error)


def _lasting_fault(device: torch.device) -> str | None:
    """After an illegal access every later call fails, and would be blamed on a sound kernel."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return describe(error)
    return None
