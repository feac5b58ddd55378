"""Folds MX and NVFP4 block scales into their codes, so that one plain dot multiplies a tile.

A code times its scale has at most six significant bits, so only its range can be at fault. Whatever
would leave that range is made Inf. The sums then show it, and exact.py does that tile again.
"""

import triton
import triton.language as tl

from scalemul._kernels.triton.widening import as_dtype, e2m1_fields, interleaved, widen_by_bits

# Above this byte, a value and its product with any code are normal numbers in BF16 and FP32.
LAST_TINY_BYTE = tl.constexpr(40)
# Codes are raised by this exponent and their scales lowered by it. A tiny scale becomes 2^127
# instead, which makes every code Inf but zero: a block of zeros usually has the scale byte 0.
LIFT = tl.constexpr(32)


@triton.jit
def e4m3_scales(held):
    return tl.where((held & 0x7F) == 0x7F, float("nan"), widen_by_bits(held, tl.float32, "e4m3"))


@triton.jit
def e8m0_scales(held):
    byte = held.to(tl.int32) & 0xFF
    is_end = (byte == 0) | (byte == 0xFF)  # 2^-127 is subnormal, and NaN must not read as Inf
    return ((byte << 23) | tl.where(is_end, 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _lowered_e8m0_scales(held):
    byte = held.to(tl.int32) & 0xFF
    bits = tl.where(byte > LAST_TINY_BYTE, byte - LIFT, 254) << 23
    return tl.where(byte == 0xFF, 0x7FC00000, bits).to(tl.float32, bitcast=True)


@triton.jit
def _narrowed(values, dtype: tl.constexpr):
    """FP32 values that `dtype` holds exactly. Not every card can round to BF16 quickly."""
    if dtype == tl.bfloat16:
        narrow = (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:
        narrow = values.to(dtype)
    return narrow


@triton.jit
def _times(values, factors):
    """Only NVIDIA cards get BF16 here, and for them Triton would multiply one at a time."""
    if values.dtype == tl.bfloat16:
        PTX: tl.constexpr = "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
        product = tl.inline_asm_elementwise(PTX, "=r,r,r", [values, factors], tl.bfloat16, True, 2)
    else:
        product = values * factors
    return product


@triton.jit
def _raised(values, EXPONENT: tl.constexpr):
    return _times(values, tl.full(values.shape, 2.0**EXPONENT, values.dtype))


@triton.jit
def _unpacked(codes, dtype: tl.constexpr, AXIS: tl.constexpr):
    """The values of e2m1 codes that lie two to a byte along that axis of a tile."""
    FIELDS: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    even, odd = e2m1_fields(codes, FIELDS)
    fields = interleaved(tl.join(even, odd), AXIS)
    return _raised(fields.to(dtype), 126 if dtype == tl.bfloat16 else 14)


@triton.jit
def _spread(scales, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Repeats each scale over the elements of the tile that it stands for."""
    DOWN: tl.constexpr = scales.shape[0]
    ACROSS: tl.constexpr = scales.shape[1]
    if DOWN != HEIGHT:
        scales = scales[:, None, :].broadcast_to(DOWN, HEIGHT // DOWN, ACROSS)
        scales = scales.reshape(HEIGHT, ACROSS)
    if ACROSS != WIDTH:
        scales = scales[:, :, None].broadcast_to(HEIGHT, ACROSS, WIDTH // ACROSS)
        scales = scales.reshape(HEIGHT, WIDTH)
    return scales


@triton.jit
def code_values(codes, WIDEN: tl.constexpr, K_AXIS: tl.constexpr, HOW: tl.constexpr):
    WORKING: tl.constexpr = as_dtype(HOW.folded_in)
    if HOW.element == "e2m1":
        values = _unpacked(codes, WORKING, K_AXIS if HOW.k_per_byte == 2 else 1 - K_AXIS)
    else:
        values = WIDEN(codes, WORKING, tl.constexpr(HOW.codec))
    return values


@triton.jit
def folded(codes, held, WIDEN: tl.constexpr, K_AXIS: tl.constexpr, HOW: tl.constexpr):
    """A tile's values, from its codes and the bytes of its scales, which are [rows, K]."""
    values = code_values(codes, WIDEN, K_AXIS, HOW)
    if HOW.scale == "e8m0":
        values, scales = _raised(values, LIFT), _lowered_e8m0_scales(held)
    else:
        scales = e4m3_scales(held)
    scales = _narrowed(scales, values.dtype)
    if K_AXIS == 0:
        scales = scales.T
    values = _times(values, _spread(scales, values.shape[0], values.shape[1]))
    if HOW.folded_in != HOW.dtype:
        values = _narrowed(values, as_dtype(HOW.dtype))
    return values


@triton.jit
def with_tiny_scales_as_nan(codes, held, K_AXIS: tl.constexpr, HOW: tl.constexpr):
    """For Triton's own folding, which reads byte 0 as zero and lets small values underflow."""
    if K_AXIS == 0:
        codes = codes.T
    sizes = codes & (0x77 if HOW.element == "e2m1" else 0x7F)
    blocks = sizes.reshape(held.shape[0], held.shape[1], codes.shape[1] // held.shape[1])
    is_lost = (held >= 0) & (held <= LAST_TINY_BYTE) & (tl.max(blocks, 2) > 0)
    return tl.where(is_lost, -1, held).to(tl.int8)
