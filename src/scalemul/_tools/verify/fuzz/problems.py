"""Problem i of a seed, which is the same whatever else a run holds.

It belongs to family i mod 100. A family's problems share their kernels, since a compile takes as
long as twenty checks.
"""

import itertools
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

from scalemul._kernels.attention.merge_problem import MERGE
from scalemul._kernels.attention.problem import PACKED, PAGED
from scalemul._kernels.attention.rope_problem import ROPE
from scalemul._selection.expert_problems import GROUPED, GROUPED_K, MOE
from scalemul._selection.route_problem import ROUTE
from scalemul._tools.verify.claims import QUANTIZE
from scalemul._tools.verify.fuzz import experts, heads, products
from scalemul._tools.verify.fuzz.dice import Dice, Die
from scalemul._tools.verify.fuzz.quantizing import quantizer

Draw = Callable[[Dice], tuple[Any, Any]]


class RandomProblem(NamedTuple):
    op: str
    formats: Any  # a signature, or the one format of a quantizer
    case: Any

    def __str__(self) -> str:
        given = ((each, getattr(self.case, each.name)) for each in fields(self.case)[1:])
        changes = (f"{each.name}={value}" for each, value in given if value != each.default)
        return f"{self.op} ({self.formats}) {' '.join(changes)}"


def _families(op: str, draw: Callable[..., Any], *kinds: tuple[Any, ...]) -> list[tuple[str, Draw]]:
    return [(op, partial(draw, *kind)) for kind in kinds]


_DECODE, _BATCH, _PROMPT = (1, 16), (17, 160), (129, 1100)
_SHORT, _MIDDLING, _LONG = (1, 8), (9, 72), (73, 400)  # rows for each group
_FEW, _MANY = (5, 7), (32, 48)  # experts
_CACHES = (None, "fp8_row", "fp8_tensor")
_EIGHT_BITS = ("fp8_block", "fp8_group", "int8_group", "int8_block", "e5m2[64x64]")
_WHOLE_AXES = ("fp8_row", "fp8_tensor", "int8_row", "int8_tensor", "e4m3fnuz[row]")

# The slowest come first, so that no process is left with one at the end.
FAMILIES = [
    *_families("matmul", products.odd_product, *[("any",)] * 4, ("dense",)),
    *_families(
        MOE,
        experts.layer,
        ("act", (20, 200), _FEW),
        ("8-bit", (20, 200), _FEW),
        ("act", (1, 2), _MANY),
        *itertools.product(("weight", "byte scales"), ((3, 20), (20, 300)), [_FEW]),
        ("weight", (1, 2), _MANY),
        ("byte scales", (1, 2), _MANY),
    ),
    *_families(PACKED, heads.attention, *[("prefill", None)] * 4),
    *_families(PAGED, heads.attention, *(("extend", cache) for cache in _CACHES)),
    *_families(
        "matmul",
        products.product,
        *[("weight", _PROMPT), ("byte scales", _PROMPT), ("8-bit", _PROMPT)] * 4,
        *[("weight", _BATCH), ("byte scales", _BATCH), ("8-bit", _BATCH)] * 5,
        *[("act", _BATCH), ("act", _PROMPT), ("act", _DECODE)],
        *[("microscaled", _BATCH), ("microscaled", _PROMPT), ("microscaled", _DECODE)],
    ),
    *_families(
        GROUPED,
        products.grouped,
        *((each, _SHORT) for each in ("weight", "byte scales", "8-bit")),
        *((each, _MIDDLING) for each in ("weight", "byte scales", "8-bit", "act")),
        *((each, _LONG) for each in ("weight", "byte scales", "8-bit")),
    ),
    *_families(GROUPED_K, products.grouped_k, (), (), ()),
    *_families(QUANTIZE, quantizer, *[(_EIGHT_BITS,), (_WHOLE_AXES,), (products.MICROSCALED,)] * 2),
    *_families(
        "matmul",
        products.product,
        *[("weight", _DECODE), ("byte scales", _DECODE), ("8-bit", _DECODE)] * 4,
    ),
    *_families(PAGED, heads.attention, *[("decode", cache) for cache in _CACHES] * 2),
    *_families(ROPE, heads.rope, *((cache,) for cache in _CACHES)),
    *_families(ROUTE, experts.route, (False,), (True,), (True,), (False,)),
    *_families(MERGE, heads.merge, (), ()),
]


def family_of(index: int) -> int:
    return index % len(FAMILIES)


def op_of(index: int) -> str:
    return FAMILIES[family_of(index)][0]


def dice_for(seed: int, index: int, purpose: str, on_gpu: bool) -> Dice:
    family = Die(f"{purpose} of family {family_of(index)} of seed {seed}")
    return Dice(
        family, Die(f"{purpose} of problem {index} of seed {seed}"), on_gpu, seed + family_of(index)
    )


def problem_at(seed: int, index: int, on_gpu: bool) -> RandomProblem:
    (op, draw), dice = FAMILIES[family_of(index)], dice_for(seed, index, "case", on_gpu)
    formats, case = draw(dice)
    return RandomProblem(
        op, formats, replace(case, seed=dice_for(seed, index, "values", on_gpu).own.seed())
    )
