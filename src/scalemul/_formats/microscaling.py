"""The MX and NVFP4 number types: e2m1 elements, two to a byte, and scales of one byte."""

import torch
from torch import Tensor

E2M1_LARGEST = 6.0
SCALE_DTYPES = {"fp32": torch.float32, "e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}
E8M0_BIAS, E8M0_NAN, E4M3_NAN = 127, 0xFF, 0x7F


def unpack_nibbles(data: Tensor, dim: int = -1) -> Tensor:
    """A code to a byte. The even index is in the low nibble. `dim` is -1 or -2."""
    return torch.stack((data & 15, data >> 4), dim).flatten(dim - 1, dim)


def pack_nibbles(codes: Tensor, dim: int = -1) -> Tensor:
    low, high = codes.unflatten(dim, (codes.shape[dim] // 2, 2)).unbind(dim)
    return low | high << 4


def decode_e2m1(codes: Tensor) -> Tensor:
    """FP32 values. In FP16's fields a code reads as 2^-14 of itself, subnormal or not."""
    wide = codes.to(torch.int16)
    return ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16).float() * 2.0**14


def encode_e2m1(values: Tensor) -> Tensor:
    """The nearest code, or the even one of two. It saturates, and a NaN becomes a zero."""
    size = values.abs()
    codes = values.signbit().to(torch.uint8) << 3
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes = codes + (size >= midpoint if code % 2 else size > midpoint)
    return codes


def scale_values(scale: Tensor) -> Tensor:
    """Held scales as FP32, which is exact. e8m0 goes by bits, as not every backend has its cast."""
    if scale.dtype != torch.float8_e8m0fnu:
        return scale.float()
    exponents = scale.view(torch.uint8).int()
    is_end = (exponents == 0) | (exponents == E8M0_NAN)  # 2^-127 is subnormal
    return (exponents << 23 | is_end.int() << 22).view(torch.float32)
