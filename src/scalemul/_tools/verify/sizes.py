"""The sizes at which a case is offered to a kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from scalemul._formats.blocks import ceil_div
from scalemul._formats.fragments import SCALE_TILE_K
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat, is_microscaled, stored_shape
from scalemul._formats.tiles import TILE_SIDE
from scalemul._qtensor import PREPARED
from scalemul._tools.verify.cases import Case

ROUND_SIZE, LARGE_SIZE = 256, 4096


def resized(case: Case, signature: FormatSignature) -> Iterator[Case]:
    """The case itself, then the same at sizes that a choosier kernel may take."""
    others = {
        "m": case.OTHER_TOKEN_COUNTS,
        "n": [_rounded_up(case.n, ROUND_SIZE)],
        "k": [_rounded_up(case.k, ROUND_SIZE)],
    }
    choices = (
        dict.fromkeys([getattr(case, name), *([*sizes, LARGE_SIZE] if name in case.free else ())])
        for name, sizes in others.items()
    )
    for m, n, k in sorted(itertools.product(*choices), key=lambda sizes: sizes.count(LARGE_SIZE)):
        yield storable(replace(case, m=m, n=n, k=k), signature)


def storable(case: Case, signature: FormatSignature) -> Case:
    """In whole bytes of 4-bit codes, and whole tiles of a prepared weight."""
    if len(signature.roles) == 1:  # it is no product
        return case
    (a_rows, a_k), (b_rows, b_k) = _in_a_byte(signature["a"]), _in_a_byte(signature["b"])
    k_step = max(a_k, b_k)
    if case.packing == PREPARED:
        b_rows, k_step = TILE_SIDE, SCALE_TILE_K if is_microscaled(signature["b"]) else TILE_SIDE
    return replace(
        case,
        m=_rounded_up(case.m, a_rows),
        n=_rounded_up(case.n, b_rows),
        k=_rounded_up(case.k, k_step),
        a_start=(_rounded_up(case.a_start[0], a_rows), _rounded_up(case.a_start[1], a_k)),
        b_start=(_rounded_up(case.b_start[0], b_rows), _rounded_up(case.b_start[1], b_k)),
    )


def _in_a_byte(format: TensorFormat) -> tuple[int, int]:
    rows, columns = stored_shape((2, 2), format)
    return 2 // rows, 2 // columns


def _rounded_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
