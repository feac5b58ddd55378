"""Named sets of runs, which together give every published figure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import NAMED_FORMATS, is_microscaled
from scalemul._tools.bench.attention.cases import ATTENTION
from scalemul._tools.bench.experts.settings import EXPERT_SUITES
from scalemul._tools.bench.products.settings import (
    BOTH,
    PREPARED,
    Settings,
    checked_settings,
    with_kernels,
)


class Run(NamedTuple):
    format: str
    act: str | None = None
    product_only: bool = False
    layout: str = PREPARED
    against: tuple[str, ...] = ()
    with_peers: bool = True


QUANTIZERS, AITER, PEERS, ALL = "quantizers", "aiter", "peers", "all"
_EIGHT_BIT = [name for name, f in NAMED_FORMATS.items() if f.scale and not is_microscaled(f)]
_PAIRS = ("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")
_BLOCK = Run("fp8_block", "fp8_group", product_only=True)
SUITES: dict[str, tuple[Run, ...]] = {
    "block": (_BLOCK,),
    "row": (Run("fp8_row", "fp8_row", product_only=True),),
    "tensor": (Run("fp8_tensor", "fp8_tensor", product_only=True),),
    "auto": (Run("fp8_block", "auto"),),
    "int8": (Run("int8_row", "int8_row", product_only=True),),
    AITER: (Run("fp8_block"),),
    "group": (Run("fp8_group", "fp8_group", product_only=True),),
    "weight-only": tuple(map(Run, _EIGHT_BIT)),
    "fp4": (Run("mxfp4", layout=BOTH), Run("nvfp4", layout=BOTH)),
    "mx8": (
        Run("mxfp8", layout=BOTH, against=("fp8_block",)),
        Run("mxfp8_e5m2", against=("fp8_block",), with_peers=False),
    ),
    "pairs": tuple(Run(w, x, product_only=True) for x, w in _PAIRS),
    "prepared": tuple(Run(w, layout=BOTH, with_peers=False) for w in ("fp8_block", "int8_row")),
    PEERS: (Run("fp8_block"), _BLOCK, Run("mxfp4"), Run("nvfp4")),
    QUANTIZERS: (),
    ATTENTION: (),
}
GROUPS = {
    "microscaled": ("fp4", "mx8", "pairs", "prepared", QUANTIZERS),
    ALL: tuple(name for name in SUITES if name != PEERS),  # whose runs the others hold
}


def checked_suites(names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in (known := (*SUITES, *GROUPS)):
            expected = ", ".join((*known, *EXPERT_SUITES))
            raise ScalemulError(f"suite is {name!r}; expected one of {expected}")
    return list(dict.fromkeys(suite for name in names for suite in GROUPS.get(name, [name])))


def suite_settings(
    suites: Sequence[str],
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    kernels: Sequence[str],
    device: str | None,
    layout: str | None = None,
    spaced: bool = False,
    invariant: bool = False,
) -> dict[str, Settings]:
    """By the name of each run: its suite's, with the formats if the suite has several."""
    runs = {}
    for suite in suites:
        for format, act, product_only, own_layout, against, with_peers in SUITES[suite]:
            formats = f"{act} x {format}" if act else format
            name = f"{suite} {formats}" if len(SUITES[suite]) > 1 else suite
            settings = checked_settings(
                format,
                shapes,
                tokens,
                (),
                device,
                act,
                product_only,
                layout=layout or own_layout,
                against=against,
                spaced=spaced,
                invariant=invariant,
            )
            runs[name] = replace(settings, through_aiter=suite == AITER, with_peers=with_peers)
    forcible = {name: run for name, run in runs.items() if not run.through_aiter}
    if kernels and not forcible:
        raise ScalemulError(f"--kernel is given with {', '.join(suites)}; expected another suite")
    return runs | dict(zip(forcible, with_kernels([*forcible.values()], kernels), strict=True))
