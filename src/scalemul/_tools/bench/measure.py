"""One run: each weight shape and each token count in turn."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor, scale_shape
from scalemul._tools.bench import figures
from scalemul._tools.bench.case import describe, failure, time_case
from scalemul._tools.bench.contenders import Contender
from scalemul._tools.bench.lineup import Lineup
from scalemul._tools.bench.report import VERSION, Case, Report, Result, device_name
from scalemul._tools.bench.settings import Settings, on_device
from scalemul._tools.bench.timing import copy_count

WEIGHT_DEVIATION = 0.02  # as in a language model


def measure_all(lineup: Lineup) -> Report:
    settings, contenders = lineup.settings, lineup.contenders
    report = Report(
        version=VERSION,
        device=device_name(settings.device),
        clock="cuda_graph" if settings.device.type == "cuda" else "wall",
        libraries=lineup.libraries,
        format=settings.format.name,
        act=str(settings.act) if settings.act else None,
        product_only=settings.product_only,
        contenders=lineup.entries,
        cases=[],
        summary=[],
        stopped=None,
    )
    with on_device(settings.device):
        _time_cases(lineup, report)
    ours = [contender.name for contender in contenders if contender.ours]
    rivals = [contender.name for contender in contenders if not contender.ours]
    for case in report["cases"]:
        figures.add_ratios(case, ours)
    report["summary"] = figures.summarize(report["cases"], ours, rivals)
    return report


def _time_cases(lineup: Lineup, report: Report) -> None:
    settings = lineup.settings
    total = len(settings.shapes) * len(settings.tokens)
    with tqdm(total=total, unit="case", leave=False, mininterval=1) as progress:
        try:
            for n, k in settings.shapes:
                progress.set_description(f"{n}x{k}", refresh=False)
                for case in _cases(n, k, lineup, with_host=not report["cases"]):
                    report["cases"].append(case)
                    progress.update()
        except Exception as error:
            # After a fault on the device no later call can work, but the cases so far stand.
            report["stopped"] = describe(error)


def _cases(n: int, k: int, lineup: Lineup, with_host: bool) -> Iterator[Case]:
    settings, contenders = lineup.settings, lineup.contenders
    generator = torch.Generator(settings.device).manual_seed(0)

    def random(rows: int) -> Tensor:
        return torch.randn(
            rows, k, generator=generator, dtype=torch.bfloat16, device=settings.device
        )

    w = quantize(random(n).mul_(WEIGHT_DEVIATION), settings.format)
    copies, unloaded = _load(w, settings, contenders)
    for m in settings.tokens:
        failed = lineup.failures.get((m, n, k), {})
        running = {c: weights for c, weights in copies.items() if c.name not in failed}
        timed = unloaded | time_case(random(m), w, running, with_host and m == settings.tokens[0])
        results = {c.name: timed.get(c) or failed[c.name] for c in contenders}
        case = Case(m=m, n=n, k=k, results=results)
        for contender in contenders:
            if results[contender.name]["status"] == "ok":
                moved = _fewest_bytes(contender, m, w)
                figures.add_rates(case, contender.name, moved, device_name(settings.device))
        yield case


def _fewest_bytes(contender: Contender, m: int, w: QTensor) -> int:
    """The weight and X read once, as the contender gets them, and Y written once."""
    n, k = w.shape
    x = 2 * m * k
    if contender.given:
        x = m * k + 4 * torch.Size(scale_shape((m, k), contender.given)).numel()
    return (2 * n * k if contender.dense else w.nbytes) + x + contender.output_bytes * m * n


def _load(
    w: QTensor, settings: Settings, contenders: Sequence[Contender]
) -> tuple[dict[Contender, list[Any]], dict[Contender, Result]]:
    """All get as many copies, so that every graph holds as many calls."""
    count = copy_count(w.nbytes, settings.device)
    copies, unloaded = {}, {}
    for contender in contenders:
        try:
            copies[contender] = contender.copies(w, settings.tokens, count)
        except Exception as error:
            unloaded[contender] = failure(error)
    return copies, unloaded
