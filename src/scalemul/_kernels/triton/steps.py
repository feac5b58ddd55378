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


@triton.jit
def widen_by_ptx(codes, dtype: tl.constexpr):
    """The same to BF16, two to an instruction. Triton's own cast converts one at a time."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 low, high, rebias, zero;
        mov.b32 rebias, 0x7B807B80; mov.b32 zero, 0x80008000;
        prmt.b32 low, $2, 0, 0x9180;  prmt.b32 high, $2, 0, 0xB3A2;
        shl.b32 low, low, 4;          shl.b32 high, high, 4;
        and.b32 low, low, 0x87F087F0; and.b32 high, high, 0x87F087F0;
        fma.rn.bf16x2 $0, low, rebias, zero; fma.rn.bf16x2 $1, high, rebias, zero;
        }""",
        "=r,=r,r",
        [codes],
        dtype=tl.bfloat16,
        is_pure=True,
        pack=4,
    )


@triton.jit
def plain_dot(sums, w, x, scales, k_block, WIDEN: tl.constexpr):
    return tl.dot(w, x, sums, input_precision="ieee")


@triton.jit
def widen_dot_scale(sums, w, x, scales, k_block, WIDEN: tl.constexpr):
    """Multiplies the exact codes, then scales in FP32, so no scale rounds or overflows a weight."""
    pointers, k_stride = scales
    scale = tl.load(pointers + k_block * k_stride)
    return sums + tl.dot(WIDEN(w, x.dtype), x, input_precision="ieee") * scale
