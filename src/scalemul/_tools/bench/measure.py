"""One run: each weight shape and each token count in turn."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from scalemul._ops.prepare import is_prepared
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._tools.bench import figures
from scalemul._tools.bench.case import describe, failure, time_case
from scalemul._tools.bench.contenders import Contender
from scalemul._tools.bench.lineup import Lineup
from scalemul._tools.bench.report import VERSION, Case, Report, Result, device_name, subjects
from scalemul._tools.bench.settings import Settings, on_device
from scalemul._tools.bench.timing import copy_count
from scalemul._tools.bench.weight_bytes import held_bytes, packed_bytes

WEIGHT_DEVIATION = 0.02  # as in a language model


def measure_all(lineup: Lineup) -> Report:
    settings, entries = lineup.settings, lineup.entries
    report = Report(
        version=VERSION,
        device=device_name(settings.device),
        clock="cuda_graph" if settings.device.type == "cuda" else "wall",
        libraries=lineup.libraries,
        format=settings.format.name,
        act=str(settings.act) if settings.act else None,
        product_only=settings.product_only,
        layout=settings.layout,
        contenders=entries,
        cases=[],
        summary=[],
        stopped=None,
    )
    with on_device(settings.device):
        _time_cases(lineup, report)
    for case in report["cases"]:
        figures.add_ratios(case, entries)
    report["summary"] = figures.summarize(report["cases"], subjects(entries), list(entries))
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
    originals = {contender: contender.own_weight(w) for contender in contenders}
    copies, unloaded = _load(originals, settings)
    for m in settings.tokens:
        failed = lineup.failures.get((m, n, k), {})
        running = {c: weights for c, weights in copies.items() if c.name not in failed}
        is_first = with_host and m == settings.tokens[0]
        timed = unloaded | time_case(random(m), originals, running, is_first)
        results = {c.name: timed.get(c) or failed[c.name] for c in contenders}
        case = Case(m=m, n=n, k=k, results=results)
        for contender in contenders:
            if results[contender.name]["status"] == "ok":
                if not contender.dense:
                    _add_memory(results[contender.name], originals[contender], copies[contender][0])
                moved = _fewest_bytes(contender, m, originals[contender])
                figures.add_rates(case, contender.name, moved, device_name(settings.device))
        yield case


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
    originals: dict[Contender, QTensor], settings: Settings
) -> tuple[dict[Contender, list[Any]], dict[Contender, Result]]:
    """All get as many copies, so that every graph holds as many calls."""
    count = copy_count(min(w.nbytes for w in originals.values()), settings.device)
    copies, unloaded = {}, {}
    for contender, w in originals.items():
        try:
            copies[contender] = contender.copies(w, settings.tokens, count)
        except Exception as error:
            unloaded[contender] = failure(error)
    return copies, unloaded
