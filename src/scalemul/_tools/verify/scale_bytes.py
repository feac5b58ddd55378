"""Values that are hard only under scales of one byte. Every finite result is a normal number."""

import torch
from torch import Tensor

from scalemul._formats.tensor_format import block_of, is_microscaled
from scalemul._tools.verify.codes import code_values, finite_codes
from scalemul._tools.verify.matrix import Matrix

MX_BLOCK = 32
PICKER_GAIN = 2.0**6  # it and its inverse are scales in every format
DENSE_GAIN = 2.0**12  # FP16 holds a normal draw times this


def every_scale(full: Matrix, picker: Matrix, is_large: bool) -> None:
    """Half of the finite bytes, since no one gain brings both ends of e8m0 into range."""
    assert full.scale is not None
    assert full.scale_element is not None
    values = code_values(full.scale_element)[finite_codes(full.scale_element)]
    half = values[~values.signbit()].chunk(2)[is_large]
    down, across = full.block_indices()
    full.scale.copy_(half[(down + 7 * across) % len(half)])
    _make_codes_small(full)
    picker.pick_columns(1 / PICKER_GAIN if is_large else PICKER_GAIN)


def ends_of_e8m0(a: Matrix, b: Matrix) -> None:
    """Bytes 0 and 254 take turns along K, and the other operand undoes each."""
    full, other = (b, a) if b.scale_element == "e8m0" else (a, b)
    _alternate(full, 2.0**-127, 2.0**127)
    if other.scale is not None:
        _alternate(other, 2.0**127, 2.0**-127)
        return
    # Dense values cannot undo so much, so a row meets only one kind of block.
    _make_codes_small(full)
    rows, k = other.data.shape
    is_large = torch.arange(k) // MX_BLOCK % 2
    is_met = torch.arange(rows)[:, None] % 2 == is_large
    other.data.mul_(torch.where(is_large == 1, 1 / DENSE_GAIN, DENSE_GAIN) * is_met)


def subnormal_scales(a: Matrix, b: Matrix) -> None:
    """The e4m3 bytes 1 to 7, in whole sums."""
    for matrix in (a, b):
        if matrix.scale is not None and matrix.global_scale is not None:
            down, across = matrix.block_indices()
            matrix.scale.copy_(code_values("e4m3")[1 + (down + 3 * across) % 7])
            matrix.global_scale.mul_(2**14)


def nan_bytes(a: Matrix, b: Matrix) -> None:
    """At either end of a row. The first lie over zero codes, and are e4m3's other NaN."""
    for matrix in (a, b):
        if matrix.scale is not None and is_microscaled(matrix.format):
            matrix.scale[1::7, 0] = -torch.nan
            matrix.data[matrix.spread(matrix.scale.isnan())] = 0
            matrix.scale[4::7, -1] = torch.nan


def fp16_overflow(a: Matrix, b: Matrix) -> None:
    """The largest code under a scale that takes it, or a short sum of it, beyond FP16."""
    has_mx = "e8m0" in (a.scale_element, b.scale_element)
    for matrix in (a, b):
        if matrix.scale is None:
            matrix.data.fill_(2.0**-14 if has_mx else 1)
            continue
        largest, code = code_values(matrix.format.element).nan_to_num(0).max(0)
        matrix.data.fill_(code)
        if matrix.global_scale is None:
            matrix.scale.fill_(2.0 ** (17 - int(largest.frexp().exponent)))
        else:
            matrix.scale.fill_(448)
            matrix.global_scale.fill_(1 / (448 * largest))


def _alternate(matrix: Matrix, first: float, second: float) -> None:
    assert matrix.scale is not None
    run = matrix.block_indices()[1] * block_of(matrix.format)[1] // MX_BLOCK
    matrix.scale.copy_(torch.tensor([first, second], dtype=torch.float64)[run % 2])


def _make_codes_small(matrix: Matrix) -> None:
    """From 1 to 6, of both signs."""
    sizes = code_values(matrix.format.element).abs()
    codes: Tensor = ((sizes >= 1) & (sizes <= 6)).nonzero().flatten()
    rows, k = matrix.data.shape
    matrix.data.copy_(codes[(torch.arange(rows)[:, None] + 5 * torch.arange(k)) % len(codes)])
