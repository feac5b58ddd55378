"""The value of each code, from the definitions and not from the tables that kernels use."""

import functools
import math

import torch
from torch import Tensor

SIGN = 0x80

# Mantissa bits, exponent bias, and the codes that are not finite.
_ELEMENTS: dict[str, tuple[int, int, set[int]]] = {
    "e2m1": (1, 1, set()),
    "e4m3": (3, 7, {0x7F, 0xFF}),
    "e5m2": (2, 15, {*range(0x7C, 0x80), *range(0xFC, 0x100)}),
    "e4m3fnuz": (3, 8, {0x80}),
    "e5m2fnuz": (2, 16, {0x80}),
}


@functools.cache
def code_values(element: str) -> Tensor:
    """All 256 or 16, in float64, with NaN for each that is not finite."""
    codes = range(2 * _sign_of(element))
    return torch.tensor([_value(element, code) for code in codes], dtype=torch.float64)


def finite_codes(element: str) -> Tensor:
    return code_values(element).isfinite().nonzero().flatten()


def largest_value(element: str) -> float:
    return float(code_values(element).nan_to_num(0).max())


def worst_code(element: str) -> int:
    """The one that shows most where it is read by mistake: NaN, INT8's -128 or e2m1's -6."""
    return SIGN if element == "int8" else max(_ELEMENTS[element][2], default=0xF)


def worst_byte(element: str) -> int:
    return worst_code(element) * (0x11 if element == "e2m1" else 1)


def scale_bytes(values: Tensor, element: str) -> Tensor:
    """The largest "e8m0" or "e4m3" scale up to each value, or NaN for one that is not finite."""
    nan = SIGN - 1 if element == "e4m3" else 0xFF  # which follows the largest
    codes = torch.bucketize(values.double().contiguous(), code_values(element)[:nan], right=True)
    nans = torch.where(values.signbit(), 0xFF, nan)
    return (codes - 1).clamp_min(0).where(values.isfinite(), nans).to(torch.uint8)


def held_as(values: Tensor, element: str) -> Tensor:
    """What `scale_bytes` of them mean. A NaN keeps its sign, and so its byte."""
    return code_values(element).take(scale_bytes(values, element).long()).copysign(values)


def code_of_one(element: str) -> int:
    return int((code_values(element) == 1).nonzero())


def _sign_of(element: str) -> int:
    return 0x8 if element == "e2m1" else SIGN


def _value(element: str, code: int) -> float:
    if element == "e8m0":
        return math.nan if code == 0xFF else 2.0 ** (code - 127)
    if element == "int8":
        return code - 2 * (code & SIGN)
    mantissa_bits, bias, not_finite = _ELEMENTS[element]
    if code in not_finite:
        return math.nan
    exponent, mantissa = divmod(code & ~_sign_of(element), 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits
    magnitude = (
        (1 + fraction) * 2.0 ** (exponent - bias) if exponent else fraction * 2 ** (1 - bias)
    )
    return -magnitude if code & _sign_of(element) else magnitude
