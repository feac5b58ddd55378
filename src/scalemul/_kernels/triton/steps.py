"""Steps: each adds one K tile of `w @ x.T` to the FP32 sums. A new format brings a new step.

A step takes (sums, w, x, scales, tile, WIDEN, CODEC): tiles of [rows, K] and [K, tokens], where
each row's scales are, the tile's index along K, and a function that widens codes with what it
needs to know of them.
"""

import torch
import triton
import triton.language as tl

from scalemul._formats.fp8 import FP8_ELEMENTS, Fp8

_SIXTEEN_BIT = {torch.bfloat16: ("bf16", 7, 127), torch.float16: ("f16", 10, 15)}


@triton.constexpr_function
def _field(element, name):
    return getattr(FP8_ELEMENTS[element], name)


@triton.jit
def widen_by_bits(codes, dtype: tl.constexpr, ELEMENT: tl.constexpr):
    """FP8 bytes to `dtype`, exactly, on any target: move the fields into FP16's, mend the bias."""
    SHIFT: tl.constexpr = 10 - _field(ELEMENT, "mantissa_bits")
    bits = ((codes.to(tl.int16) << SHIFT) & ((0x7F << SHIFT) - 0x8000)).to(tl.int16)
    if _field(ELEMENT, "fills_fp16_exponent"):  # halve it as an integer, as numbers.cuh explains
        bits -= (tl.minimum(bits & 0x7FFF, 0x800) >> 1).to(tl.int16)
        wide = bits.to(tl.float16, bitcast=True)
    else:
        wide = bits.to(tl.float16, bitcast=True) * (2.0 ** (15 - _field(ELEMENT, "bias")))
    return wide.to(dtype)


def widening_ptx(element: Fp8, dtype: torch.dtype) -> str:
    """Sign-extends two codes to 16 bits, moves their fields into place and mends the bias."""
    name, mantissa_bits, bias = _SIXTEEN_BIT[dtype]
    mend = f"""
        mov.b32 a, {(2 * bias - element.bias << mantissa_bits) * 0x10001}; mov.b32 b, 0x80008000;
        fma.rn.{name}x2 $0, pair, a, b;"""
    if element.fills_fp16_exponent and dtype == torch.float16:
        mend = """
        and.b32 a, pair, 0x7FFF7FFF; mov.b32 b, 0x08000800; min.f16x2 a, a, b;
        shr.u32 a, a, 1; sub.u32 $0, pair, a;"""
    return f"""{{
        .reg .b32 pair, a, b;
        cvt.u32.u16 pair, $1; prmt.b32 pair, pair, 0, 0x9180;
        shl.b32 pair, pair, {mantissa_bits - element.mantissa_bits};
        and.b32 pair, pair, {element.field_mask(mantissa_bits) * 0x10001};{mend}
    }}"""


@triton.jit
def widen_by_ptx(codes, dtype: tl.constexpr, PTX: tl.constexpr):
    """The same to a 16-bit type, two to an instruction. Triton's own cast converts one at a time.

    Two is also how many neighbours a thread holds. Taking four would have them shuffled.
    """
    bits = tl.inline_asm_elementwise(PTX, "=r,h", [codes], tl.int16, True, pack=2)
    return bits.to(dtype, bitcast=True)


@triton.jit
def plain_dot(sums, w, x, scales, tile, WIDEN: tl.constexpr, CODEC: tl.constexpr):
    return tl.dot(w, x, sums, input_precision="ieee")


@triton.jit
def widen_dot_scale(sums, w, x, scales, tile, WIDEN: tl.constexpr, CODEC: tl.constexpr):
    """Multiplies the exact codes, then scales in FP32, so no scale rounds or overflows a weight."""
    pointers, k_stride, tile_shift = scales
    scale = tl.load(pointers + (tile >> tile_shift) * k_stride)
    return sums + tl.dot(WIDEN(w, x.dtype, CODEC), x, input_precision="ieee") * scale
