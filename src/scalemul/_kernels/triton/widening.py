"""Widens 8-bit codes exactly, on cards that have no such type too."""

import triton
import triton.language as tl

from scalemul._formats.fp8 import FP8_ELEMENTS, Fp8

_SIXTEEN_BIT = {"bf16": ("bf16", 7, 127), "fp16": ("f16", 10, 15)}


@triton.constexpr_function
def fp8_field(element, name):
    return getattr(FP8_ELEMENTS[element], name)


@triton.jit
def widen_by_bits(codes, dtype: tl.constexpr, ELEMENT: tl.constexpr):
    """Bytes to `dtype`, on any target. FP8 has its fields moved into FP16's and its bias mended."""
    if ELEMENT == "int8":
        wide = codes
    else:
        SHIFT: tl.constexpr = 10 - fp8_field(ELEMENT, "mantissa_bits")
        bits = ((codes.to(tl.int16) << SHIFT) & ((0x7F << SHIFT) - 0x8000)).to(tl.int16)
        if fp8_field(ELEMENT, "fills_fp16_exponent"):  # halve it as an integer, as numbers.cuh says
            bits -= (tl.minimum(bits & 0x7FFF, 0x800) >> 1).to(tl.int16)
            wide = bits.to(tl.float16, bitcast=True)
        else:
            wide = bits.to(tl.float16, bitcast=True) * (2.0 ** (15 - fp8_field(ELEMENT, "bias")))
    return wide.to(dtype)


@triton.jit
def widen_by_ptx(codes, dtype: tl.constexpr, PTX: tl.constexpr):
    """The same to a 16-bit type, two to an instruction. Triton's own cast converts one at a time.

    Two is also how many neighbours a thread holds. Taking four would have them shuffled.
    """
    bits = tl.inline_asm_elementwise(PTX, "=r,h", [codes], tl.int16, True, pack=2)
    return bits.to(dtype, bitcast=True)


def widening_ptx(element: str, wide: str) -> str:
    """Sign-extends two codes to 16 bits each, and makes them `wide` numbers."""
    convert = _int8_ptx(wide) if element == "int8" else _fp8_ptx(FP8_ELEMENTS[element], wide)
    return f"""{{
        .reg .b32 pair, a, b;
        cvt.u32.u16 pair, $1; prmt.b32 pair, pair, 0, 0x9180;{convert}
    }}"""


def _fp8_ptx(element: Fp8, wide: str) -> str:
    """Moves the fields into place and mends the bias."""
    name, mantissa_bits, bias = _SIXTEEN_BIT[wide]
    mend = f"""
        mov.b32 a, {(2 * bias - element.bias << mantissa_bits) * 0x10001}; mov.b32 b, 0x80008000;
        fma.rn.{name}x2 $0, pair, a, b;"""
    if element.fills_fp16_exponent and wide == "fp16":
        mend = """
        and.b32 a, pair, 0x7FFF7FFF; mov.b32 b, 0x08000800; min.f16x2 a, a, b;
        shr.u32 a, a, 1; sub.u32 $0, pair, a;"""
    return f"""
        shl.b32 pair, pair, {mantissa_bits - element.mantissa_bits};
        and.b32 pair, pair, {element.field_mask(mantissa_bits) * 0x10001};{mend}"""


def _int8_ptx(wide: str) -> str:
    """In a float whose last bit is worth 1, a code is (base + low seven bits) - (base + top bit).

    BF16's base is 128, and its top bit lands in the exponent, where it happens to add 128 too.
    """
    name, mantissa_bits, bias = _SIXTEEN_BIT[wide]
    base, one = (bias + mantissa_bits << mantissa_bits) * 0x10001, (bias << mantissa_bits) * 0x10001
    return f"""
        lop3.b32 a, pair, 0x007F007F, {base}, 0xEA;
        lop3.b32 b, pair, 0x00800080, {base | 0x80008000}, 0xEA;
        mov.b32 pair, {one}; fma.rn.{name}x2 $0, a, pair, b;"""
