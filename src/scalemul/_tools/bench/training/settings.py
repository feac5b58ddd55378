"""What the training suites are asked for, checked before anything is compiled or allocated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import as_scaled_format, check_even
from scalemul._tools.bench.experts.settings import STANDARD_LAYERS, Sizes
from scalemul._tools.bench.settings import STANDARD_SHAPES, check_fits, timed_device
from scalemul._training.recipes import RECIPES, checked_recipe

TRAINING = "training"
LINEAR, GROUPED, FROZEN = TABLES = "linear", "grouped", "frozen"
TRAINING_SUITES = {TRAINING: TABLES} | {f"{TRAINING}-{table}": (table,) for table in TABLES}

STANDARD_TOKENS = 8192
FP8_LAYERS = [sizes for sizes, format in STANDARD_LAYERS.items() if format == "fp8_block"]
FROZEN_FORMATS = "fp8_block", "mxfp4", "nvfp4"
BYTES_FOR_A_VALUE = 12  # the tensor, its gradient, and quantized copies of both


class Sizing(NamedTuple):
    """One case. In the grouped table each token is a row in `top_k` of the groups."""

    table: str
    tokens: int
    n: int
    k: int
    groups: int = 1
    top_k: int = 1

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.groups, self.n, self.k) if self.table == GROUPED else (self.n, self.k)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.weight_shape))}, M={self.rows}"


@dataclass(frozen=True)
class TrainingSettings:
    cases: list[Sizing]
    recipes: list[str]
    formats: list[str]  # of the frozen weights
    with_peers: bool
    device: torch.device


def checked_training_settings(
    suites: Sequence[str],
    shapes: Sequence[tuple[int, int]] = (),
    layers: Sequence[tuple[Sizes, str | None]] = (),
    tokens: Sequence[int] = (),
    recipes: Sequence[str] = (),
    format: str | None = None,
    with_peers: bool = True,
    device: str | None = None,
) -> TrainingSettings:
    tables = [table for table in TABLES if any(table in TRAINING_SUITES[s] for s in suites)]
    for option, given, takers in (
        ("--shape", shapes, (LINEAR, FROZEN)),
        ("--layer", layers, (GROUPED,)),
        ("--recipe", recipes, (LINEAR, GROUPED)),
        ("--format", format, (FROZEN,)),
    ):
        if given and not set(takers) & set(tables):
            expected = " or ".join(f"{TRAINING}-{table}" for table in takers)
            raise ScalemulError(f"{option} is given with {suites[0]}; expected --suite {expected}")
    recipes = [checked_recipe(name) for name in dict.fromkeys(recipes or RECIPES)]
    formats = list(FROZEN_FORMATS) if format is None else [format]
    shapes = shapes or STANDARD_SHAPES
    for name in formats if FROZEN in tables else ():
        for shape in shapes:
            check_even(shape, as_scaled_format(name), "--shape")
    stacks = [_gate_up(*layer) for layer in layers or [(sizes, None) for sizes in FP8_LAYERS]]
    cases = [
        Sizing(table, m, *sizes)
        for table in tables
        for sizes in dict.fromkeys(stacks if table == GROUPED else shapes)
        for m in sorted(set(tokens or [STANDARD_TOKENS]))
    ]
    where = timed_device(device)
    for case in cases:
        values = case.groups * case.n * case.k + case.rows * (case.n + case.k)
        check_fits(f"training {case}", BYTES_FOR_A_VALUE * values, where)
    return TrainingSettings(cases, recipes, formats, with_peers, where)


def _gate_up(sizes: Sizes, format: str | None) -> tuple[int, ...]:
    experts, top_k, hidden, intermediate = sizes
    if format:
        raise ScalemulError(f"--layer names the format {format}; expected none, but a --recipe")
    if top_k > experts:
        raise ScalemulError(f"--layer has a top-k of {top_k}; expected at most {experts} experts")
    return 2 * intermediate, hidden, experts, top_k
