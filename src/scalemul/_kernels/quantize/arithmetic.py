"""From a peak to a scale, from a value to a quotient, and from a quotient to a code.

Each gives the bits of IEEE arithmetic, which Triton's `/` and its FP8 casts do not. An encoder
takes (quotients, CODEC) and returns saturated int8 bytes.
"""

import triton
import triton.language as tl

from scalemul._formats.fp8 import Fp8
from scalemul._kernels.triton.widening import fp8_field

EXPONENT = tl.constexpr(0x7F800000)  # which is also Inf
MANTISSA = tl.constexpr(0x007FFFFF)
SMALLEST_NORMAL = tl.constexpr(0x00800000)
TWO = tl.constexpr(0x40000000)
NAN = tl.constexpr(0x7FC00000)
SATURATING = tl.constexpr(2.0**20)  # a limit for `divide` that keeps it finite and changes no code


@triton.jit
def bits_of(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widened(values, HAS_PTX: tl.constexpr):
    if HAS_PTX and values.dtype == tl.bfloat16:  # a cast takes three instructions for a pair
        PTX: tl.constexpr = (
            "{ .reg .b32 a; mov.b32 a, $2; shl.b32 $0, a, 16; and.b32 $1, a, 0xFFFF0000; }"
        )
        values = tl.inline_asm_elementwise(PTX, "=r,=r,r", [values], tl.float32, True, pack=2)
    return values.to(tl.float32)


@triton.jit
def is_finite(values):
    return tl.abs(values) < float("inf")


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamped(values, LIMIT: tl.constexpr):
    return tl.minimum(tl.maximum(values, -LIMIT), LIMIT)


@triton.jit
def _normalized(bits):
    """The number with the same mantissa in [2, 4)."""
    return from_bits((bits & MANTISSA) | TWO)


@triton.jit
def _quotient(negated, divisor, reciprocal):
    """x / d correctly rounded, from -x, d and the correctly rounded -1 / d, if nothing underflows.

    This is Markstein's division: an estimate, corrected once by its remainder. The negations keep
    the sign of a zero.
    """
    estimate = negated * reciprocal
    return tl.fma(tl.fma(estimate, divisor, negated), reciprocal, estimate)


@triton.jit
def scale_bits(origin, rule):
    """From peaks or static scales, the bits of normal, positive numbers or of NaN."""
    bits = bits_of(origin)
    if rule.is_static:
        bits = tl.where(origin >= 0, tl.maximum(bits, SMALLEST_NORMAL), EXPONENT)
    else:  # the exponent goes around the division, so a tiny peak cannot underflow in it
        largest = tl.full(bits.shape, rule.largest, tl.float32)
        reciprocal = tl.full(bits.shape, -1.0 / rule.largest, tl.float32)
        quotient = _quotient(_normalized(bits) * -1.0, largest, reciprocal)
        bits = tl.maximum(bits_of(quotient) - TWO + (bits & EXPONENT), SMALLEST_NORMAL)
        bits = tl.where(is_finite(origin), bits + rule.doublings * SMALLEST_NORMAL, EXPONENT)
    if rule.power_of_two:
        bits = (bits + MANTISSA) & EXPONENT
    return tl.where(bits < EXPONENT, bits, NAN)


@triton.jit
def negated_reciprocal(divisor, HAS_PTX: tl.constexpr):
    """-1 / d, correctly rounded, for a d that is far from both ends of FP32's range."""
    if HAS_PTX:  # what rcp.rn.f32 compiles to, less its branch for those ends
        rough = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [divisor], tl.float32, True, pack=1
        )
        reciprocal = tl.fma(rough, tl.fma(divisor, rough, -1.0), rough * -1.0)
    else:
        reciprocal = tl.div_rn(tl.full(divisor.shape, -1.0, tl.float32), divisor)
    return reciprocal


@triton.jit
def prepare_division(bits, HAS_PTX: tl.constexpr):
    """For a scale s: -p, s * p and -1 / (s * p), where p is the power of two that puts s in [2, 4).

    There no step of `divide` can underflow, unless its quotient rounds to a zero code anyway.
    """
    divisor = _normalized(bits)
    reciprocal = negated_reciprocal(divisor, HAS_PTX)
    return from_bits((bits & EXPONENT) ^ -SMALLEST_NORMAL), divisor, reciprocal


@triton.jit
def divide(values, power, divisor, reciprocal, limit=None):
    """The correctly rounded quotient, in four instructions. `limit` bounds |values * power|."""
    negated = values * power
    if limit is not None:
        negated = tl.clamp(negated, 0 - limit, limit)
    return _quotient(negated, divisor, reciprocal)


@triton.jit
def zeroed(codes, where, HAS_PTX: tl.constexpr):
    mask = tl.where(where, 0, -1).to(tl.int8)
    if HAS_PTX:  # four codes to an instruction
        codes = tl.inline_asm_elementwise(
            "and.b32 $0, $1, $2;", "=r,r,r", [codes, mask], tl.int8, True, pack=4
        )
    else:
        codes &= mask
    return codes


@triton.jit
def encode_int8(quotients, CODEC: tl.constexpr):
    """At 1.5 * 2^23 an FP32's last bit is worth 1, so the addition rounds to nearest even."""
    return bits_of(clamped(quotients, 127.0) + 1.5 * 2.0**23).to(tl.int8)


@triton.jit
def encode_by_bits(quotients, ELEMENT: tl.constexpr):
    """FP8 on any target. Adding a power of two whose last bit is the element's step rounds."""
    DROPPED: tl.constexpr = 23 - fp8_field(ELEMENT, "mantissa_bits")
    LOWEST: tl.constexpr = (128 - fp8_field(ELEMENT, "bias")) << 23  # subnormals share its step
    LARGEST: tl.constexpr = (fp8_field(ELEMENT, "largest_code") << DROPPED) + LOWEST - (1 << 23)
    size = tl.minimum(bits_of(quotients) & 0x7FFFFFFF, LARGEST)
    binade = tl.maximum(size & EXPONENT, LOWEST)
    rounder = binade + (DROPPED << 23)
    steps = bits_of(from_bits(size) + from_bits(rounder)) - rounder
    sign = (bits_of(quotients) >> 24) & 0x80
    if fp8_field(ELEMENT, "is_fnuz"):
        sign = tl.where(steps == 0, 0, sign)
    return ((steps + (binade >> DROPPED) - (LOWEST >> DROPPED)) | sign).to(tl.int8)


def encoding_ptx(name: str, element: Fp8) -> str:
    """Four quotients to a word. A fnuz one goes by its twin, so it saturates at the twin's code.

    They must not be one constant: Triton 3.6's ptxas then leaves garbage in the word's upper half.
    """
    convert = f"cvt.rn.satfinite.{element.twin if element.is_fnuz else name}x2.f32"
    if not element.is_fnuz:
        return f"""{{
        .reg .b16 low, high;
        {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}};
    }}"""
    # Adding 0x7F to a magnitude carries into the sign's place unless it is 0, which drops -0.
    return f"""{{
        .reg .b16 low, high; .reg .b32 a, b, c, d;
        add.rn.f32 a, $1, $1; add.rn.f32 b, $2, $2; add.rn.f32 c, $3, $3; add.rn.f32 d, $4, $4;
        {convert} low, b, a; {convert} high, d, c; mov.b32 a, {{low, high}};
        and.b32 b, a, 0x7F7F7F7F; add.u32 b, b, 0x7F7F7F7F; or.b32 b, b, 0x7F7F7F7F;
        and.b32 $0, a, b;
    }}"""


@triton.jit
def encode_by_ptx(quotients, PTX: tl.constexpr):
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [bits_of(quotients)], tl.int8, True, pack=4)
