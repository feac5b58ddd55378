"""One run: each weight shape and each token count in turn."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from scalemul._ops.prepare import is_prepared
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._tools.bench.case import failure
from scalemul._tools.bench.products import figures
from scalemul._tools.bench.products.contenders import Contender
from scalemul._tools.bench.products.lineup import Lineup
from scalemul._tools.bench.products.losses import losses
from scalemul._tools.bench.products.race import Originals, time_case
from scalemul._tools.bench.products.report import Case, Findings, Report, spaced_cases, subjects
from scalemul._tools.bench.report import Result, header
from scalemul._tools.bench.settings import STANDARD_SHAPES, STANDARD_TOKENS, WEIGHT_DEVIATION
from scalemul._tools.bench.timing import Spacer, copy_count
from scalemul._tools.bench.weight_bytes import held_bytes, packed_bytes
from scalemul._tools.device import device_name, on_device
from scalemul._tools.errors import describe

SECONDS_BETWEEN_REPORTS = 3  # writing a long one takes as long as a case


def measure_run(lineup: Lineup) -> Iterator[Report]:
    """Gives the report so far every few seconds, and last the whole of it."""
    settings, stopped, given_at = lineup.settings, None, time.monotonic()
    cases: list[Case] = []
    total = len(settings.shapes) * len(settings.tokens)
    progress = tqdm(total=total, unit="case", leave=False, mininterval=1)
    with on_device(settings.device), progress:
        try:
            for n, k in settings.shapes:
                progress.set_description(f"{n}x{k}", refresh=False)
                for case in _cases(n, k, lineup, with_host=not cases):
                    cases.append(case)
                    progress.update()
                    if time.monotonic() - given_at >= SECONDS_BETWEEN_REPORTS:
                        yield _report(lineup, cases, f"after {len(cases)} of {total} cases")
                        given_at = time.monotonic()
        except Exception as error:
            # After a fault on the device no later call can work, but the cases so far stand.
            stopped = describe(error)
    yield _report(lineup, cases, stopped)


def _report(lineup: Lineup, cases: Sequence[Case], stopped: str | None) -> Report:
    settings = lineup.settings
    report = Report(
        **header(settings.device, lineup.libraries),
        format=settings.format.name,
        act=str(settings.act) if settings.act else None,
        product_only=settings.product_only,
        layout=settings.layout,
        contenders=lineup.entries,
        cases=list(cases),
        stopped=stopped,
        **_findings(lineup, cases),
    )
    if settings.spaced:
        report["spaced"] = _findings(lineup, spaced_cases(cases))
    return report


def _findings(lineup: Lineup, cases: Sequence[Case]) -> Findings:
    settings, entries = lineup.settings, lineup.entries
    sides = subjects(entries), list(entries)
    findings = Findings(summary=figures.summarize(cases, *sides))
    if settings.widens_the_standard_cases:
        standard = [
            case
            for case in cases
            if (case["n"], case["k"]) in STANDARD_SHAPES and case["m"] in STANDARD_TOKENS
        ]
        findings["standard_summary"] = figures.summarize(standard, *sides)
    findings["losses"] = losses(cases, entries, is_weight_only=settings.act is None)
    if cost := figures.invariance_cost(cases):
        findings["invariance"] = cost
    return findings


def _cases(n: int, k: int, lineup: Lineup, with_host: bool) -> Iterator[Case]:
    settings, contenders = lineup.settings, lineup.contenders
    spacer = Spacer(settings.device) if settings.spaced else None
    generator = torch.Generator(settings.device).manual_seed(0)

    def random(rows: int) -> Tensor:
        return torch.randn(
            rows, k, generator=generator, dtype=torch.bfloat16, device=settings.device
        )

    w = quantize(random(n).mul_(WEIGHT_DEVIATION), settings.format)
    weights = {contender: contender.own_weight(w) for contender in contenders}
    originals, (copies, unloaded) = Originals(weights), _load(weights, lineup)
    for m in settings.tokens:
        start, failed = time.monotonic(), lineup.failures.get((m, n, k), {})
        running = {c: each for c, each in copies.items() if c.name not in failed}
        is_first = with_host and m == settings.tokens[0]
        timed, spacer_us = time_case(random(m), originals, running, is_first, spacer)
        results = {c.name: timed.get(c) or failed.get(c.name) or unloaded[c] for c in contenders}
        case = Case(m=m, n=n, k=k, results=results, wall_seconds=time.monotonic() - start)
        for contender in contenders:
            if results[contender.name]["status"] == "ok" and not contender.dense:
                _add_memory(results[contender.name], weights[contender], copies[contender][0])
        _add_figures(case, weights, lineup)
        if spacer_us is not None:
            case["spacer_us"] = spacer_us
            _add_figures(spaced_cases([case])[0], weights, lineup)
        yield case


def _add_figures(case: Case, weights: dict[Contender, QTensor], lineup: Lineup) -> None:
    for contender, w in weights.items():
        if case["results"][contender.name]["status"] == "ok":
            moved = _fewest_bytes(contender, case["m"], w)
            figures.add_rates(case, contender.name, moved, device_name(lineup.settings.device))
    figures.add_ratios(case, lineup.entries)


def _add_memory(result: Result, original: QTensor, loaded: Any) -> None:
    if isinstance(loaded, QTensor):
        result["is_prepared"] = is_prepared(loaded)
    result["held_bytes"] = held_bytes(loaded)
    result["packed_bytes"] = packed_bytes(original.format, *original.shape)


def _fewest_bytes(contender: Contender, m: int, w: QTensor) -> int:
    """The weight and X read once, as the contender gets them, and Y written once."""
    n, k = w.shape
    x = packed_bytes(contender.given, m, k) if contender.given else 2 * m * k
    return (2 * n * k if contender.dense else w.nbytes) + x + contender.output_bytes * m * n


def _load(
    weights: dict[Contender, QTensor], lineup: Lineup
) -> tuple[dict[Contender, list[Any]], dict[Contender, Result]]:
    """All get as many copies, so that every graph holds as many calls."""
    settings = lineup.settings
    count = copy_count(min(w.nbytes for w in weights.values()), settings.device)
    copies, unloaded = {}, {}
    for contender, w in weights.items():
        n, k = w.shape
        failed = (
            m for m in settings.tokens if contender.name in lineup.failures.get((m, n, k), ())
        )
        if tokens := sorted(set(settings.tokens) - set(failed)):
            try:
                copies[contender] = contender.copies(w, tokens, count)
            except Exception as error:
                unloaded[contender] = failure(error)
    return copies, unloaded
