"""What a run found, as JSON values and as text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scalemul._formats.tensor_format import DENSE_ELEMENTS
from scalemul._selection import tuned_table
from scalemul._selection.shapes_file import COLUMNS, row_of
from scalemul._tools.tune.jobs import Job, variants_of
from scalemul._tools.tune.search import Candidate, Outcome

VERSION = 1

Record = dict[str, Any]


def summary(jobs: list[Job], outcomes: list[Outcome], table: Path, dry_run: bool) -> Record:
    finished = {outcome.job.problem: outcome for outcome in outcomes}
    problems = []
    for job in jobs:
        if job.refusal:
            findings: Record = {"status": "skipped", "reason": job.refusal}
        elif dry_run:
            counts = {plan.kernel: len(variants_of(plan)) for plan in job.plans}
            findings = {"status": "listed", "candidates": counts}
        elif job.problem in finished:
            findings = _findings(finished[job.problem])
        else:
            findings = {"status": "not reached"}
        problems.append(_description(job) | findings)
    target = jobs[0].problem.target
    device = target.card or target.name
    return {"version": VERSION, "device": device, "table": str(table), "problems": problems}


def _description(job: Job) -> Record:
    """In a shapes file's terms."""
    problem = job.problem
    cells: Record = dict(zip(COLUMNS, row_of(problem).split(","), strict=True))
    del cells["version"]
    return cells | {"m": problem.m, "n": problem.n, "k": problem.k}


def _findings(outcome: Outcome) -> Record:
    default, winners = outcome.candidates[0], outcome.winners
    has_gain = winners and default.status == "ok" and winners[0].us > 0
    kernels = [candidate.plan.kernel for candidate in outcome.candidates]
    return {
        "status": "tuned" if winners else "failed",
        "candidates": {kernel: kernels.count(kernel) for kernel in kernels},
        "default": _record(default),
        "tuned": _record(winners[0]) if winners else None,
        "gain": round(default.us / winners[0].us, 3) if has_gain else None,
        "kernels": [_record(winner) for winner in winners],
        "faults": [_record(each) for each in outcome.candidates if each.status != "ok"],
    }


def _record(candidate: Candidate) -> Record:
    config = candidate.plan.config
    record = {
        "kernel": candidate.plan.kernel,
        "config": tuned_table.stored_form(config),
        "description": "" if config is None else str(config),
        "status": candidate.status,
    }
    is_ok = candidate.status == "ok"
    return record | ({"us": round(candidate.us, 3)} if is_ok else {"reason": candidate.reason})


def errors(outcomes: list[Outcome]) -> list[str]:
    """What makes the run a failure. A candidate that only failed to build does not."""
    found = []
    for job, candidates, winners in outcomes:
        found += [
            f"{each.plan.kernel} with {each.plan.config!r} is wrong in {job.problem}: {each.reason}"
            for each in candidates
            if each.status == "wrong"
        ]
        if not winners:
            found.append(f"no candidate works for {job.problem}: {candidates[0].reason}")
    return found


def text(summary: Record) -> str:
    reached = [problem for problem in summary["problems"] if problem["status"] != "not reached"]
    lines = [line for problem in reached for line in _lines(problem)]
    statuses = [problem["status"] for problem in summary["problems"]]
    status, verb = ("listed", "Would tune") if "listed" in statuses else ("tuned", "Tuned")
    total = f"{statuses.count(status)} of {len(statuses)} problem{'s' * (len(statuses) > 1)}"
    footer = f"{verb} {total} on {summary['device']}\nTable: {summary['table']}"
    return "\n".join([*lines, "", footer]).lstrip()


def _lines(problem: Record) -> Iterator[str]:
    dense = next((problem[role] for role in "ab" if problem[role] in DENSE_ELEMENTS), "bf16")
    usual = {"out": dense, "bias": "none", "layout": "forward"}
    extras = "".join(f", {name} {problem[name]}" for name in usual if problem[name] != usual[name])
    heading = "M={m} N={n} K={k}, {a} x {b}".format_map(problem) + extras
    if problem["status"] == "skipped":
        yield f"{heading}: skipped ({problem['reason']})"
        return
    counts = ", ".join(f"{count} of {kernel}" for kernel, count in problem["candidates"].items())
    yield f"{heading}: {counts}"
    if problem["status"] == "listed":
        return
    yield from _choice_lines(problem["default"], problem["tuned"], problem["gain"])
    yield from _fault_lines(problem["faults"])
    first, stored = problem["default"], [winner["kernel"] for winner in problem["kernels"]]
    if first["status"] == "wrong" and first["kernel"] not in stored:
        yield f"  warning  no table stops {first['kernel']} from running; mend it or switch it off"


def _choice_lines(default: Record, tuned: Record | None, gain: float | None) -> Iterator[str]:
    if default["status"] == "ok":
        yield f"  default  {_choice(default)}"
    if tuned == default:
        yield "  tuned    the default stays"
    elif tuned:
        change = f" ({gain:.2f}x as fast)" if gain else ""
        yield f"  tuned    {_choice(tuned, _hidden_changes(default, tuned))}{change}"


def _choice(record: Record, changes: str = "") -> str:
    description = f": {record['description']}" * bool(record["description"])
    return f"{record['us']:.1f} µs, {record['kernel']}{description}{changes}"


def _hidden_changes(default: Record, tuned: Record) -> str:
    """Two configurations may read alike, since a description leaves fields out."""
    before, after = default["config"], tuned["config"]
    read_alike = all(default[name] == tuned[name] for name in ("kernel", "description"))
    if not (read_alike and isinstance(before, dict) and isinstance(after, dict)):
        return ""
    return "".join(f", {name}={after[name]}" for name in after if after[name] != before.get(name))


def _fault_lines(faults: list[Record]) -> Iterator[str]:
    """A missing compiler fails every candidate of a kernel alike, and that is said once."""
    alike: dict[tuple[str, str, str], list[Any]] = {}
    for fault in faults:
        cause = fault["status"], fault["kernel"], fault["reason"]
        alike.setdefault(cause, []).append(fault["config"])
    for (status, kernel, reason), configs in alike.items():
        others = f" and {len(configs) - 1} more" * (len(configs) > 1)
        yield f"  {status:<7}  {kernel} with {configs[0]}{others}: {reason}"
