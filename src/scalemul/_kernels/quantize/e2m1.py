"""Encoders of e2m1. Each takes (low nibbles, high nibbles, CODEC) and returns int8 bytes.

Their quotients must be numbers, and less than 7 in size. The code of such a size a is
min(2a, a + 2, a / 2 + 4), rounded. At 2^23 an FP32's last bit is worth 1, so adding that to each
of the three rounds it to nearest even, and leaves the code in the last bits.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from scalemul._kernels.quantize.arithmetic import bits_of

CONVERTING_PTX = """{
    .reg .b8 a, b, c, d;
    cvt.rn.satfinite.e2m1x2.f32 a, $5, $1; cvt.rn.satfinite.e2m1x2.f32 b, $6, $2;
    cvt.rn.satfinite.e2m1x2.f32 c, $7, $3; cvt.rn.satfinite.e2m1x2.f32 d, $8, $4;
    mov.b32 $0, {a, b, c, d};
}"""

# Shifts each size, and each quotient's top nibble, into a word of eight, the last one first.
# The bits of 2^23 that two of the sizes leave behind add up to -0x05000000.
_NEXT_NIBBLE = """
    abs.f32 a, ${0}; fma.rn.f32 b, a, 2.0, 8388608.0; fma.rn.f32 c, a, 0.5, 8388612.0;
    add.rn.f32 a, a, 8388610.0; min.s32 a, a, b; min.s32 a, a, c;
    mad.lo.u32 sizes, sizes, 16, a; shf.l.wrap.b32 tops, ${0}, tops, 4;"""
COMPUTING_PTX = f"""{{
    .reg .b32 a, b, c, sizes, tops; mov.b32 sizes, 0; mov.b32 tops, $8;
    {"".join(map(_NEXT_NIBBLE.format, (8, 4, 7, 3, 6, 2, 5, 1)))}
    add.u32 sizes, sizes, 0x05000000; and.b32 tops, tops, 0x88888888; or.b32 $0, sizes, tops;
}}"""


@triton.jit
def encode_by_ptx(low, high, PTX: tl.constexpr):
    halves = [bits_of(low), bits_of(high)]
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r,r,r,r,r,r", halves, tl.int8, True, pack=4)


@triton.jit
def _nibble(quotients):
    size = tl.abs(quotients)
    code = tl.minimum(bits_of(tl.fma(size, 2.0, 2.0**23)), bits_of(size + (2.0**23 + 2)))
    code = tl.minimum(code, bits_of(tl.fma(size, 0.5, 2.0**23 + 4)))
    return code | bits_of(quotients) >> 28 & 8


@triton.jit
def encode_by_bits(low, high, CODEC: tl.constexpr):
    return (_nibble(high) << 4 | _nibble(low)).to(tl.int8)
