"""Who is timed on a case, and the trial run of ours in subprocesses."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from scalemul._ops.queries import select_kernel, supports
from scalemul._selection.registry import kernels_for
from scalemul._selection.spec import band_of
from scalemul._tools.bench.attention import attending, moving
from scalemul._tools.bench.attention.cases import AttentionSettings, Sizing
from scalemul._tools.bench.attention.sdpa import BACKENDS, sdpa_ways
from scalemul._tools.bench.attention.way import Way
from scalemul._tools.bench.case import noted
from scalemul._tools.bench.report import Result
from scalemul._tools.bench.trials import Outcome, attempt, process_count, run_apart

WAYS = {
    "attention": attending.packed_way,
    "paged_attention": attending.paged_way,
    "rope": moving.rope_way,
    "merge_attention": moving.merge_way,
}


class Ours(NamedTuple):
    case: Sizing
    format: str
    kernel: str
    is_plain: bool  # or the kernel is forced
    device: torch.device

    @property
    def name(self) -> str:
        return self.format if self.is_plain else f"{self.format}:{self.kernel}"

    @property
    def names(self) -> list[str]:
        return [self.kernel]

    @property
    def rivals(self) -> list[str]:
        return list(BACKENDS) if self.case.length else [f"copy:{self.format}"]

    def on(self, way: Way) -> Way:
        kernel = None if self.is_plain else self.kernel
        return way._replace(call=functools.partial(way.call, kernel=kernel))

    def run(self) -> Outcome:
        return attempt(self._call, self.device)

    def _call(self, faults: dict[str, Result]) -> None:
        with noted(self.kernel, faults, self.device):
            way = self.on(WAYS[self.case.op](self.case, self.format, self.device))
            way.call(way.copies[-1])


def line_up(case: Sizing, settings: AttentionSettings) -> list[Ours]:
    """For each format the plain call, then each other kernel that takes it but the reference."""
    ours, device = [], settings.device
    for format in case.formats(settings.caches):
        call = case.described(format)
        chosen = select_kernel(case.op, target=device, **call).kernel
        ours.append(Ours(case, format, chosen, True, device))
        ours += [
            Ours(case, format, spec.name, False, device)
            for spec in kernels_for(case.op)
            if spec.name != chosen
            and band_of(spec) != "reference"
            and supports(case.op, target=device, kernel=spec.name, **call)
        ]
    return ours


def ways_of(case: Sizing, ours: Sequence[Ours], device: torch.device) -> dict[str, dict[str, Way]]:
    """Of ours and their rivals, by contender and name. Our kernels share their operands."""
    formats = dict.fromkeys(each.format for each in ours)
    shared = {format: WAYS[case.op](case, format, device) for format in formats}
    ways = {each.name: {each.kernel: each.on(shared[each.format])} for each in ours}
    if case.length:
        return ways | sdpa_ways(case, device)
    return ways | {f"copy:{f}": {"copy_": moving.copy_way(case, f, device)} for f in formats}


def try_ahead(
    ours: Sequence[Ours], device: torch.device, jobs: int | None
) -> dict[Ours, dict[str, Result]]:
    """Compiles side by side, and finds a kernel that faults the device, crashes or hangs."""
    count = jobs or process_count(len(ours), device)
    return dict(run_apart(ours, count)) if count > 1 else {}
