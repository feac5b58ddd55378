"""The run: who takes part, then each weight shape and each token count in turn."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from scalemul._errors import ScalemulError
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._tools.bench import figures
from scalemul._tools.bench.accuracy import SAMPLED_ROWS
from scalemul._tools.bench.case import describe, failure, time_case
from scalemul._tools.bench.contenders import Contender, Dense, Scalemul
from scalemul._tools.bench.peers import PEERS
from scalemul._tools.bench.report import (
    VERSION,
    Case,
    Entry,
    Report,
    Result,
    device_name,
    library_versions,
)
from scalemul._tools.bench.settings import Settings, free_bytes
from scalemul._tools.bench.timing import copy_count

WEIGHT_DEVIATION = 0.02  # as in a language model


def measure_all(settings: Settings) -> Report:
    on_gpu = settings.device.type == "cuda"
    report = Report(
        version=VERSION,
        device=device_name(settings.device),
        clock="cuda_graph" if on_gpu else "wall",
        libraries=library_versions(settings.device),
        format=settings.format.name,
        contenders={},
        cases=[],
        summary=[],
        stopped=None,
    )
    with torch.cuda.device(settings.device) if on_gpu else contextlib.nullcontext():
        contenders = _enter_contenders(settings, report)
        _check_memory(settings, len(contenders))
        _time_cases(settings, contenders, report)
    ours = [contender.name for contender in contenders if contender.ours]
    rivals = [contender.name for contender in contenders if not contender.ours]
    for case in report["cases"]:
        figures.add_ratios(case, ours)
    report["summary"] = figures.summarize(report["cases"], ours, rivals)
    return report


def _enter_contenders(settings: Settings, report: Report) -> list[Contender]:
    present = [Scalemul(), *map(Scalemul, settings.kernels), Dense(settings.device)]
    for contender in present:
        entry = Entry(label=contender.label, ours=contender.ours, absent=None)
        report["contenders"][contender.name] = entry
    for peer in PEERS:
        absent = peer.why_absent(settings.format.name, settings.device)
        if absent is None:
            try:
                report["libraries"][peer.label] = peer.version()
                present.append(peer)
            except Exception as error:
                absent = f"failed to import: {describe(error)}"
        report["contenders"][peer.name] = Entry(label=peer.label, ours=False, absent=absent)
    return present


def _check_memory(settings: Settings, contenders: int) -> None:
    free, m = free_bytes(settings.device), settings.tokens[-1]
    for n, k in settings.shapes:
        # A byte an element for each contender and two for the dense one, plus the originals.
        weights = n * k * (copy_count(n * k, settings.device) * (contenders + 1) + 3)
        # X, an output for each graph, the eager one, and the oracle's rows in float64.
        rest = 2 * m * (k + n * (contenders + 3)) + 8 * min(m, SAMPLED_ROWS) * (k + 4 * n)
        if free is not None and weights + rest > free:
            raise ScalemulError(
                f"shape {n}x{k} with {m} tokens needs about {(weights + rest) / 1e9:,.1f} GB; "
                f"{settings.device} has {free / 1e9:,.1f} GB to give"
            )


def _time_cases(settings: Settings, contenders: Sequence[Contender], report: Report) -> None:
    total = len(settings.shapes) * len(settings.tokens)
    with tqdm(total=total, unit="case", leave=False) as progress:
        try:
            for n, k in settings.shapes:
                progress.set_description(f"{n}x{k}")
                for case in _cases(n, k, settings, contenders, with_host=not report["cases"]):
                    report["cases"].append(case)
                    progress.update()
        except RuntimeError as error:
            # After a fault on the device no later call can work, but the cases so far stand.
            report["stopped"] = describe(error)


def _cases(
    n: int, k: int, settings: Settings, contenders: Sequence[Contender], with_host: bool
) -> Iterator[Case]:
    generator = torch.Generator(settings.device).manual_seed(0)

    def random(rows: int) -> torch.Tensor:
        return torch.randn(
            rows, k, generator=generator, dtype=torch.bfloat16, device=settings.device
        )

    w = quantize(random(n).mul_(WEIGHT_DEVIATION), settings.format)
    copies, unloaded = _load(w, settings, contenders)
    for m in settings.tokens:
        results = unloaded | time_case(random(m), w, copies, with_host and m == settings.tokens[0])
        case = Case(m=m, n=n, k=k, results={c.name: results[c] for c in contenders})
        for contender in contenders:
            if results[contender]["status"] == "ok":
                weight_bytes = 2 * n * k if contender.dense else w.nbytes
                figures.add_rates(case, contender.name, weight_bytes, device_name(settings.device))
        yield case


def _load(
    w: QTensor, settings: Settings, contenders: Sequence[Contender]
) -> tuple[dict[Contender, list[Any]], dict[Contender, Result]]:
    """All get as many copies, so that every graph holds as many calls."""
    count = copy_count(w.nbytes, settings.device)
    copies, unloaded = {}, {}
    for contender in contenders:
        try:
            weight = contender.load(w, settings.tokens)
            copies[contender] = [copy.deepcopy(weight) for _ in range(count)]
        except Exception as error:
            unloaded[contender] = failure(error)
    return copies, unloaded
