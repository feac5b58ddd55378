"""The sets of signatures that more than one kernel claims."""

from collections.abc import Iterable

from scalemul._formats.signature import SignatureGrids
from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    GRANULARITIES,
    NAMED_FORMATS,
    SCALED_ELEMENTS,
    SCALED_FORMATS,
    TensorFormat,
    scaled_format,
)


def at_every_granularity(elements: Iterable[str]) -> list[TensorFormat]:
    """By tensor, row, group and block."""
    return [scaled_format(each, *block) for each in elements for block in GRANULARITIES.values()]


_DENSE = tuple(DENSE_FORMATS.values())
HALVES = [format for format in _DENSE if format.dtype.itemsize == 2]
COMMON = at_every_granularity(SCALED_ELEMENTS)  # what checkpoints and recipes use

MX = [NAMED_FORMATS[name] for name in ("mxfp8", "mxfp8_e5m2", "mxfp4")]  # with blocks along K
NVFP4 = [NAMED_FORMATS["nvfp4"]]

# FP16 has no room to scale e5m2, whose exponents fill it.
HALVES_BY_MICROSCALED = (
    (HALVES, [format for format in MX + NVFP4 if format.element != "e5m2"]),
    ([NAMED_FORMATS["bf16"]], [NAMED_FORMATS["mxfp8_e5m2"]]),
)

DENSE = SignatureGrids(*(([format], [format]) for format in _DENSE))
WEIGHT_ONLY = SignatureGrids((_DENSE, SCALED_FORMATS))
EVERY = SignatureGrids(*DENSE.grids, *WEIGHT_ONLY.grids, (SCALED_FORMATS, _DENSE + SCALED_FORMATS))
