"""Widens 8-bit and 4-bit codes exactly, on cards that have no such type too."""

import triton
import triton.language as tl

from scalemul._formats.fp8 import FP8_ELEMENTS, Fp8

_SIXTEEN_BIT = {"bf16": ("bf16", 7, 127), "fp16": ("f16", 10, 15)}


@triton.constexpr_function
def as_dtype(name):
    return tl.dtype(name)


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
        if fp8_field(ELEMENT, "fills_fp16_exponent"):  # halve it as an integer, as codes.cuh says
            bits -= (tl.minimum(bits & 0x7FFF, 0x800) >> 1).to(tl.int16)
            wide = bits.to(tl.float16, bitcast=True)
        else:
            wide = bits.to(tl.float16, bitcast=True) * (2.0 ** (15 - fp8_field(ELEMENT, "bias")))
    return wide.to(dtype)


@triton.jit
def e2m1_fields(codes, dtype: tl.constexpr):
    """Each byte's two codes in the fields of BF16 or FP16: 2^-126 or 2^-14 of their values."""
    both = (codes.to(tl.int32) & 0xFF).to(tl.uint32) * 0x1001  # one at the foot of each half
    SHIFT: tl.constexpr = 6 if dtype == tl.bfloat16 else 9
    bits = ((both << SHIFT) & (0x70007 << SHIFT)) | ((both << 12) & 0x80008000)
    even, odd = bits.to(tl.uint16), (bits >> 16).to(tl.uint16)
    return even.to(dtype, bitcast=True), odd.to(dtype, bitcast=True)


@triton.jit
def e2m1_as_e4m3(codes):
    """Each byte's two codes as the e4m3 codes of the same values, which prmt looks up."""
    PTX: tl.constexpr = """{
        .reg .b32 sizes, signs, size, sign;
        and.b32 sizes, $2, 0x77777777; shr.u32 signs, $2, 3; and.b32 signs, signs, 0x11111111;
        prmt.b32 size, 0x3C383000, 0x4C484440, sizes; prmt.b32 sign, 0x8000, 0, signs;
        or.b32 $0, size, sign;
        shr.u32 sizes, sizes, 16; shr.u32 signs, signs, 16;
        prmt.b32 size, 0x3C383000, 0x4C484440, sizes; prmt.b32 sign, 0x8000, 0, signs;
        or.b32 $1, size, sign;
    }"""
    both = tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], tl.int16, True, pack=4)
    return tl.join(both.to(tl.int8), (both >> 8).to(tl.int8))


@triton.jit
def interleaved(pairs, AXIS: tl.constexpr):
    """A tile of pairs, with each pair laid along that axis."""
    if AXIS == 0:
        tile = pairs.permute(0, 2, 1).reshape(2 * pairs.shape[0], pairs.shape[1])
    else:
        tile = pairs.reshape(pairs.shape[0], 2 * pairs.shape[1])
    return tile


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
