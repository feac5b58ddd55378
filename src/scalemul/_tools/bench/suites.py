"""Named sets of runs, which together give every published figure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import NAMED_FORMATS
from scalemul._tools.bench.case import describe
from scalemul._tools.bench.lineup import Lineup
from scalemul._tools.bench.measure import measure_all
from scalemul._tools.bench.quantizers import measure_quantizers
from scalemul._tools.bench.report import VERSION, SuiteReport, device_name, library_versions
from scalemul._tools.bench.settings import Settings, checked_settings, with_kernels


class Run(NamedTuple):
    format: str
    act: str | None = None
    product_only: bool = False


QUANTIZERS, AITER, ALL = "quantizers", "aiter", "all"
SUITES: dict[str, tuple[Run, ...]] = {
    "block": (Run("fp8_block", "fp8_group", product_only=True),),
    "row": (Run("fp8_row", "fp8_row", product_only=True),),
    "tensor": (Run("fp8_tensor", "fp8_tensor", product_only=True),),
    "auto": (Run("fp8_block", "auto"),),
    "int8": (Run("int8_row", "int8_row", product_only=True),),
    AITER: (Run("fp8_block"),),
    "group": (Run("fp8_group", "fp8_group", product_only=True),),
    "weight-only": tuple(Run(name) for name, format in NAMED_FORMATS.items() if format.scale),
    QUANTIZERS: (),
}


def checked_suites(names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in (*SUITES, ALL):
            raise ScalemulError(f"suite is {name!r}; expected one of {', '.join(SUITES)}, {ALL}")
    return list(SUITES if ALL in names else dict.fromkeys(names))


def suite_settings(
    suites: Sequence[str],
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    kernels: Sequence[str],
    device: str | None,
) -> dict[str, Settings]:
    """By the name of each run: its suite's, with the format if the suite has several."""
    runs = {}
    for suite in suites:
        for format, act, product_only in SUITES[suite]:
            name = f"{suite} {format}" if len(SUITES[suite]) > 1 else suite
            settings = checked_settings(format, shapes, tokens, (), device, act, product_only)
            runs[name] = replace(settings, through_aiter=suite == AITER)
    forcible = {name: run for name, run in runs.items() if not run.through_aiter}
    if kernels and not forcible:
        raise ScalemulError(f"--kernel is given with {', '.join(suites)}; expected another suite")
    return runs | dict(zip(forcible, with_kernels([*forcible.values()], kernels), strict=True))


def measure_suites(
    lineups: dict[str, Lineup], quantizer_shape: tuple[int, int] | None, device: torch.device
) -> Iterator[SuiteReport]:
    """Gives the report so far after each part, and last the whole of it."""
    report = SuiteReport(
        version=VERSION,
        device=device_name(device),
        libraries=library_versions(device),
        runs={},
        quantizers=None,
        stopped=None,
    )
    try:
        if quantizer_shape:
            report["quantizers"] = measure_quantizers(quantizer_shape, device)
    except RuntimeError as error:
        report["stopped"] = f"quantizers: {describe(error)}"
    yield report
    for name, lineup in lineups.items():
        report["libraries"] |= lineup.libraries
        report["runs"][name] = measure_all(lineup)
        yield report
