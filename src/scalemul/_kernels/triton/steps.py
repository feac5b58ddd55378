"""Steps: each adds one K tile of `w @ x.T` to the FP32 sums. A new format brings a new step.

A step takes (sums, w, x, scales, k_block, WIDEN): tiles of [rows, K] and [K, tokens], each row's
pointer to its scales with their stride along K, the tile's scale block, and how to widen codes.
"""

import triton
import triton.language as tl


@triton.jit
def widen_by_bits(codes, dtype: tl.constexpr):
    """e4m3 bytes to `dtype`, exactly, on any target: move the fields into FP16's, mend the bias."""
    bits = (codes.to(tl.int16) << 7) & ~0x4000
    return (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0).to(dtype)


def _widening_ptx(type_name, shift, rebias):
    """Sign-extends two codes to 16 bits, moves their fields into place and mends the bias."""
    return tl.constexpr(f"""{{
        .reg .b32 pair, rebias, zero;
        mov.b32 rebias, {rebias * 0x10001}; mov.b32 zero, 0x80008000; cvt.u32.u16 pair, $1;
        prmt.b32 pair, pair, 0, 0x9180; shl.b32 pair, pair, {shift};
        and.b32 pair, pair, {(0x8000 | 0x7F << shift) * 0x10001};
        fma.rn.{type_name}x2 $0, pair, rebias, zero;
    }}""")


TO_BF16 = _widening_ptx("bf16", shift=4, rebias=0x7B80)  # 2^120
TO_FP16 = _widening_ptx("f16", shift=7, rebias=0x5C00)  # 2^8


@triton.jit
def widen_by_ptx(codes, dtype: tl.constexpr):
    """The same to a 16-bit type, two to an instruction. Triton's own cast converts one at a time.

    Two is also how many neighbours a thread holds. Taking four would have them shuffled.
    """
    if dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(TO_BF16, "=r,h", [codes], tl.bfloat16, True, pack=2)
    else:
        wide = tl.inline_asm_elementwise(TO_FP16, "=r,h", [codes], tl.float16, True, pack=2)
    return wide


@triton.jit
def plain_dot(sums, w, x, scales, k_block, WIDEN: tl.constexpr):
    return tl.dot(w, x, sums, input_precision="ieee")


@triton.jit
def widen_dot_scale(sums, w, x, scales, k_block, WIDEN: tl.constexpr):
    """Multiplies the exact codes, then scales in FP32, so no scale rounds or overflows a weight."""
    pointers, k_stride = scales
    scale = tl.load(pointers + k_block * k_stride)
    return sums + tl.dot(WIDEN(w, x.dtype), x, input_precision="ieee") * scale
