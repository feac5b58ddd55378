"""The value of each 8-bit code, from the definitions and not from the tables that kernels use."""

import functools
import math

import torch
from torch import Tensor

SIGN = 0x80

# Mantissa bits, exponent bias, and the codes that are not finite.
_ELEMENTS = {
    "e4m3": (3, 7, {0x7F, 0xFF}),
    "e5m2": (2, 15, {*range(0x7C, 0x80), *range(0xFC, 0x100)}),
    "e4m3fnuz": (3, 8, {0x80}),
    "e5m2fnuz": (2, 16, {0x80}),
}


@functools.cache
def code_values(element: str) -> Tensor:
    """All 256, in float64, with NaN for each that is not finite."""
    return torch.tensor([_value(element, code) for code in range(256)], dtype=torch.float64)


def finite_codes(element: str) -> Tensor:
    return code_values(element).isfinite().nonzero().flatten()


def worst_code(element: str) -> int:
    """The one that shows most where it is read by mistake: NaN, or INT8's -128."""
    return SIGN if element == "int8" else max(_ELEMENTS[element][2])


def code_of_one(element: str) -> int:
    return int((code_values(element) == 1).nonzero())


def _value(element: str, code: int) -> float:
    if element == "int8":
        return code - 2 * (code & SIGN)
    mantissa_bits, bias, not_finite = _ELEMENTS[element]
    if code in not_finite:
        return math.nan
    exponent, mantissa = divmod(code & ~SIGN, 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits
    magnitude = (
        (1 + fraction) * 2.0 ** (exponent - bias) if exponent else fraction * 2 ** (1 - bias)
    )
    return -magnitude if code & SIGN else magnitude
