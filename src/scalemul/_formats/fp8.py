"""The four FP8 elements: where their fields lie, and which of their codes are finite."""

from dataclasses import dataclass

import torch
from torch import Tensor

SIGN, MAGNITUDE = 0x80, 0x7F


@dataclass(frozen=True)
class Fp8:
    """An OCP element or its fnuz `twin`, which reads the same byte as half the value.

    A fnuz element has no Inf and no -0: the byte 0x80 is its only NaN.
    """

    dtype: torch.dtype
    mantissa_bits: int
    bias: int
    largest_code: int
    twin: str

    @property
    def is_fnuz(self) -> bool:
        return self.largest_code == MAGNITUDE

    @property
    def fills_fp16_exponent(self) -> bool:
        """Its largest codes would be Inf and NaN if their fields were just moved into FP16's."""
        return self.largest_code >> self.mantissa_bits == 31

    @property
    def non_finite_codes(self) -> str:
        if self.is_fnuz:
            return "0x80"
        first = self.largest_code + 1
        spans = [f"0x{first | sign:X}" for sign in (0, SIGN)]
        return " or ".join(spans) if first == MAGNITUDE else "{}-0x7F or {}-0xFF".format(*spans)

    def field_mask(self, mantissa_bits: int) -> int:
        """The bits that a code fills once it is moved into a 16-bit float's fields."""
        return 0x8000 | MAGNITUDE << mantissa_bits - self.mantissa_bits

    def is_not_finite(self, data: Tensor) -> Tensor:
        codes = data.view(torch.uint8)
        return codes == SIGN if self.is_fnuz else (codes & MAGNITUDE) > self.largest_code


FP8_ELEMENTS = {
    "e4m3": Fp8(torch.float8_e4m3fn, 3, 7, 0x7E, twin="e4m3fnuz"),
    "e5m2": Fp8(torch.float8_e5m2, 2, 15, 0x7B, twin="e5m2fnuz"),
    "e4m3fnuz": Fp8(torch.float8_e4m3fnuz, 3, 8, 0x7F, twin="e4m3"),
    "e5m2fnuz": Fp8(torch.float8_e5m2fnuz, 2, 16, 0x7F, twin="e5m2"),
}


def relabelled(data: Tensor, element: Fp8) -> Tensor:
    """`element`'s codes as its twin's: the same bytes, but for -0 and what is not finite."""
    codes, twin = data.view(torch.uint8), FP8_ELEMENTS[element.twin]
    nan = SIGN if twin.is_fnuz else MAGNITUDE
    unsigned_zero = codes.masked_fill(codes == SIGN, 0)
    return unsigned_zero.masked_fill(element.is_not_finite(codes), nan).view(twin.dtype)
