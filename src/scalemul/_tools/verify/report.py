"""A run's report, exactly as `--json` prints it."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from scalemul._errors import ScalemulError
from scalemul._formats.signature import FormatSignature
from scalemul._selection import registry
from scalemul._selection.spec import KernelSpec
from scalemul._targets import as_target
from scalemul._tools.device import device_name
from scalemul._tools.verify.cases import Case
from scalemul._tools.versions import library_versions

VERSION = 1  # of this layout; it rises when a field goes or changes its meaning

Status = Literal["passed", "failed", "unfinished", "not run"]


class Outcome(NamedTuple):
    spec: KernelSpec
    signature: FormatSignature
    case: Case | None  # None stands for them all
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""
    error: float = 0.0  # as a share of what the contract allows


class Failure(TypedDict):
    signature: str
    case: str
    m: int
    n: int
    k: int
    reason: str


class Skip(TypedDict):
    case: str | None
    reason: str
    signatures: list[str]


class KernelReport(TypedDict):
    name: str
    op: str
    plugin: str | None
    status: Status
    reason: str | None  # why it was not run
    signatures: int  # that it claims and the filters leave
    signatures_chosen: int  # of those, for this run
    signatures_checked: int
    passed: int
    failed: int
    skipped: int
    worst_error: float | None  # among those that passed
    failures: list[Failure]
    skips: list[Skip]


class QuantizerFailure(TypedDict):
    format: str
    case: str
    reason: str


class QuantizerReport(TypedDict):
    formats: list[str]
    passed: int
    failed: int
    failures: list[QuantizerFailure]


class Setting(TypedDict):
    version: int
    device: str
    target: str
    libraries: dict[str, str]


class Report(Setting):
    instruction: str | None
    kernels: list[KernelReport]
    quantizers: QuantizerReport | None  # None if the run left them out
    broken_plugins: dict[str, str]
    stopped: str | None  # why the run ended early
    faults: list[str]  # why the exit code is 1


def setting_of(device: torch.device) -> Setting:
    """Take it before the run, since a device that has faulted may not even give its name."""
    return Setting(
        version=VERSION,
        device=device_name(device),
        target=as_target(device).name,
        libraries=library_versions(device),
    )


def conclude(report: Mapping[str, Any], text: str, as_json: bool) -> None:
    """Prints it. If the run did not pass, it then raises."""
    print(json.dumps(report, indent=1) if as_json else text, flush=True)
    if report["faults"]:
        raise ScalemulError("; ".join(report["faults"]))


def kernel_report(
    spec: KernelSpec,
    signatures: int,
    chosen: int,
    outcomes: Sequence[Outcome],
    why_not_here: str | None,
    is_finished: bool,
) -> KernelReport:
    passed, failed, skipped = (
        [outcome for outcome in outcomes if outcome.status == status]
        for status in ("passed", "failed", "skipped")
    )
    was_run = bool(passed or failed) or not is_finished
    return KernelReport(
        name=spec.name,
        op=spec.op,
        plugin=registry.plugin_of(spec),
        status=_status(bool(failed), was_run, is_finished),
        reason=None if was_run else why_not_here or _commonest_reason(skipped),
        signatures=signatures,
        signatures_chosen=chosen,
        signatures_checked=len({outcome.signature for outcome in passed + failed}),
        passed=len(passed),
        failed=len(failed),
        skipped=len(skipped),
        worst_error=max((outcome.error for outcome in passed), default=None),
        failures=[_failure(outcome) for outcome in failed],
        skips=_skips(skipped),
    )


def label_of(kernel: KernelReport) -> str:
    """Kernels of different ops may share a name."""
    return kernel["name"] + f" for {kernel['op']}" * (kernel["op"] != "matmul")


def faults_of(report: Report, named: Sequence[str]) -> list[str]:
    kernels = report["kernels"]
    faults = [
        f"{label_of(each)} failed {each['failed']} of {each['failed'] + each['passed']} checks"
        for each in kernels
        if each["failed"]
    ]
    if (quantizers := report["quantizers"]) and (failed := quantizers["failed"]):
        faults.append(f"the quantizers failed {failed} of {failed + quantizers['passed']} checks")
    faults += [f"the plugin {name!r} is broken" for name in report["broken_plugins"]]
    if report["stopped"]:
        faults.append("the run stopped early")
    checked = {kernel["name"] for kernel in kernels if kernel["signatures_checked"]}
    if not checked and not quantizers:
        return [*faults, "nothing was checked"]
    faults += [f"{name} was not checked" for name in dict.fromkeys(named) if name not in checked]
    if not report["instruction"]:  # which rules out some signatures on purpose
        faults += [
            f"{label_of(each)} was not checked"
            for each in kernels
            if each["name"] in checked.intersection(named)
            and each["signatures_chosen"]
            and each["status"] == "not run"
        ]
        faults += [
            f"{label_of(each)} was checked on {each['signatures_checked']} of its "
            f"{each['signatures']} signatures"
            for each in kernels
            if each["name"] in named
            and each["status"] == "passed"
            and each["signatures_checked"] < each["signatures_chosen"] == each["signatures"]
        ]
    return faults


def _status(has_failed: bool, was_run: bool, is_finished: bool) -> Status:
    if has_failed:
        return "failed"
    if not is_finished:
        return "unfinished"
    return "passed" if was_run else "not run"


def _commonest_reason(skipped: Sequence[Outcome]) -> str:
    reasons = Counter(outcome.reason for outcome in skipped)
    return max(reasons, key=reasons.__getitem__, default="claims no signature that was asked for")


def _failure(outcome: Outcome) -> Failure:
    case = outcome.case
    assert case is not None
    signature, reason = str(outcome.signature), outcome.reason
    return Failure(signature=signature, case=case.name, m=case.m, n=case.n, k=case.k, reason=reason)


def _skips(skipped: Sequence[Outcome]) -> list[Skip]:
    signatures = defaultdict(list)
    for outcome in skipped:
        case = outcome.case.name if outcome.case else None
        signatures[case, outcome.reason].append(str(outcome.signature))
    return [
        Skip(case=case, reason=reason, signatures=names)
        for (case, reason), names in signatures.items()
    ]
