"""The run: schedule every kernel, compile in parallel, then check one case at a time."""

import contextlib
import itertools
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from tqdm import tqdm

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.quantize.bound import bind_activations
from scalemul._selection import registry
from scalemul._selection.expert_problems import MoeProblem
from scalemul._selection.overrides import kernel_override
from scalemul._selection.plan import build_launch
from scalemul._selection.problem import Layout, Problem
from scalemul._selection.traits import unmet_on
from scalemul._targets import as_target
from scalemul._tools.verify import ahead, quantizers
from scalemul._tools.verify.cases import Case
from scalemul._tools.verify.claims import Scope, claims_in, depths_for, kept_count
from scalemul._tools.verify.faults import lasting_fault
from scalemul._tools.verify.precision import sums_in_fp32
from scalemul._tools.verify.report import (
    Outcome,
    QuantizerFailure,
    QuantizerReport,
    Report,
    faults_of,
    kernel_report,
    setting_of,
)
from scalemul._tools.verify.schedule import Check, schedule
from scalemul._tools.verify.suites import SUITES
from scalemul._tools.verify.trial import Trial

TRIALS_AHEAD = 4


def check_all(scope: Scope, device: torch.device) -> Report:
    claims = claims_in(scope)
    target = as_target(device)
    report = Report(
        **setting_of(device),
        instruction=scope.instruction,
        kernels=[],
        quantizers=None,
        broken_plugins=registry.broken_plugins(),
        stopped=None,
        faults=[],
    )
    obstacles = {spec: unmet_on(spec.traits, spec.op, target) for spec in claims}
    with kernel_override(None), sums_in_fp32():
        depths = {
            spec: {} if obstacles[spec] else depths_for(spec, claim, scope, target)
            for spec, claim in claims.items()
        }
        scheduled = [
            entry
            for spec, chosen in depths.items()
            for entry in schedule(spec, chosen, target, scope.instruction)
        ]
        outcomes = [entry for entry in scheduled if isinstance(entry, Outcome)]
        checks = [entry for entry in scheduled if isinstance(entry, Check)]
        formats = list(filter(scope.keeps, quantizers.formats_in(scope, target)))
        results, report["stopped"] = _run(checks, _compile(checks, formats, device), device)
    outcomes += results
    expected = Counter(entry.spec for entry in scheduled)
    for spec, claim in claims.items():
        own = [outcome for outcome in outcomes if outcome.spec is spec]
        is_finished = len(own) == expected[spec]
        counts = kept_count(claim, scope), len(depths[spec])
        report["kernels"].append(kernel_report(spec, *counts, own, obstacles[spec], is_finished))
    if formats and not report["stopped"]:
        report["quantizers"] = _check_quantizers(formats, device)
    report["faults"] = faults_of(report, scope.kernels)
    return report


def _check_quantizers(formats: Sequence[TensorFormat], device: torch.device) -> QuantizerReport:
    """In parallel, since a quantizer compiles in its first call."""
    checks = list(itertools.product(formats, quantizers.CASES))
    with ThreadPoolExecutor() as pool:
        faults = pool.map(lambda check: quantizers.fault_in(check[0], check[1], device), checks)
        shown = _progress(faults, "quantizing", len(checks))
        failures = [
            QuantizerFailure(format=str(format), case=case.name, reason=fault)
            for fault, (format, case) in zip(shown, checks, strict=True)
            if fault
        ]
    return QuantizerReport(
        formats=list(map(str, formats)),
        passed=len(checks) - len(failures),
        failed=len(failures),
        failures=failures,
    )


def _compile(
    checks: Sequence[Check], quantized: Sequence[TensorFormat], device: torch.device
) -> dict[Check, Outcome]:
    """Returns the failure of each check whose kernel does not build."""
    # Neighbours share compiled code, so in their own order most threads would wait for one.
    mixed = random.Random(0).sample(checks, len(checks))
    slow = set(filter(ahead.gains_by_it, registry.all_kernels()))
    firsts = set({(check.spec, check.problem): check for check in mixed}.values())
    mixed.sort(key=lambda check: (check not in firsts, check.spec in slow))
    elsewhere = [check for check in mixed if check.spec in slow]
    calls: list[ahead.Call] = [
        (quantizers.fault_in, (format, case, device))
        for format, case in itertools.product(quantized, quantizers.CASES)
        if elsewhere
    ]
    turns = {check: turn for turn, check in enumerate(elsewhere, len(calls))}
    calls += ((_build, (check.problem, check.spec.name, device)) for check in elsewhere)

    def build(check: Check) -> Outcome | None:
        if check in turns:
            wait_for(turns[check])
        try:
            _build(check.problem, check.spec.name, device)
        except Exception as error:
            return check.failed(error)
        return None

    with ahead.rehearsed(calls, device) as wait_for, ThreadPoolExecutor() as pool:
        built = _progress(pool.map(build, mixed), "compiling", len(mixed))
        return {check: failure for failure, check in zip(built, mixed, strict=True) if failure}


def _build(problem: Problem, kernel: str, device: torch.device) -> None:
    build_launch(problem, kernel, device)
    if isinstance(problem, MoeProblem) and problem.act is not None:  # and the quantizer of x
        shape, layout = (problem.m, problem.k), Layout((problem.k, 1))
        bind_activations(shape, layout, problem.inner_dtype, problem.act, device)


def _run(
    checks: Sequence[Check], unbuilt: dict[Check, Outcome], device: torch.device
) -> tuple[list[Outcome], str | None]:
    """The outcomes, and why they end early if they do."""
    outcomes = []
    ordered = sorted(checks, key=lambda check: (str(check.problem.signature), check.case.name))
    with (
        _trial_makers() as pool,
        _progress(_with_trials(ordered, device, pool), "checking", len(ordered)) as progress,
    ):
        for check, trial in progress:
            outcomes.append(unbuilt.get(check) or _outcome(check, trial, device))
            if outcomes[-1].status == "failed" and (fault := lasting_fault(device)):
                kernel = f"{check.spec.name} for {check.spec.op}"
                return outcomes, f"{device} is unusable after a check of {kernel}: {fault}"
    return outcomes, None


@contextlib.contextmanager
def _trial_makers() -> Iterator[ThreadPoolExecutor]:
    """They share the cores, of which torch would give all to each."""
    cores = torch.get_num_threads()
    share = (max(1, cores // (TRIALS_AHEAD + 1)),)
    try:
        with ThreadPoolExecutor(TRIALS_AHEAD, "trial", torch.set_num_threads, share) as pool:
            yield pool
    finally:
        torch.set_num_threads(cores)


def _with_trials(
    checks: Sequence[Check], device: torch.device, pool: ThreadPoolExecutor
) -> Iterator[tuple[Check, Trial]]:
    """Drawing and the oracle take longer than a kernel, so the next few are made meanwhile."""
    sharing: dict[tuple[str, FormatSignature, Case], list[Check]] = defaultdict(list)
    for check in checks:
        sharing[check.spec.op, check.problem.signature, check.case].append(check)
    coming = (
        pool.submit(SUITES[op].trial, signature, case, device.type != "cpu")
        for op, signature, case in sharing
    )
    started = deque(itertools.islice(coming, TRIALS_AHEAD))
    for group in sharing.values():
        trial = started.popleft().result()
        started.extend(itertools.islice(coming, 1))
        yield from ((check, trial) for check in group)


def _progress(items: Iterable[object], stage: str, total: int) -> tqdm:
    """Drawn only on a terminal, since a log would keep every frame."""
    return tqdm(items, stage, total, leave=False, unit="check", disable=None)


def _outcome(check: Check, trial: Trial, device: torch.device) -> Outcome:
    try:
        error = trial.check(check.spec.name, check.problem.instruction, device)
    except Exception as raised:
        return check.failed(raised)
    return Outcome(check.spec, check.problem.signature, check.case, "passed", error=error)
