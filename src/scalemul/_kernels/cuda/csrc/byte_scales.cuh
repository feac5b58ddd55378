// Turns MX and NVFP4 scales into the Factors that widening multiplies by anyway, so that they cost
// a weight nothing. The products are exact, and a sum of them counts in some unit.
//
// A lane serves two rows, and keeps the lower one's scale or factor in a word's low half.
#pragma once
#include "codes.cuh"

// For COUNT blocks of SIDE columns.
template <int COUNT, int SIDE>
struct RowFactors {
  u32 rows[COUNT];
};

template <int COUNT, int SIDE>
DEVICE Factor factor_for(const RowFactors<COUNT, SIDE>& factors, int column, int row) {
  return {repeat_half(factors.rows[column / SIDE], row)};
}

DEVICE bool factor_for(bool keep, int, int) { return keep; }

DEVICE u32 in_both(int half) { return half * 0x10001u; }

// MX scales span more than a 16-bit float, so a window of them is moved into its exponents:
//
//   factor's exponent field  =  scale's byte + offset,   from BOTTOM to TOP
//
// A scale outside the window is a stray, which a kernel must apply to FP32 sums instead.
template <class Codes>
struct E8m0 {
  using Float = typename Codes::Float;
  static constexpr int PER_32 = 1, SIDE = 32, NAN_BYTE = 255;
  static constexpr bool HAS_STRAYS = true, HAS_GLOBAL = false;
  static constexpr bool IS_FP16 = Float::EXPONENT_BIAS == 15;
  static constexpr u32 UNSCALED = Codes::REBIAS, MAGNITUDES = Codes::MAGNITUDES;

  // Lower still, FP16 would round the finest code, and BF16's products could underflow FP32.
  static constexpr int TOP = 2 * Float::EXPONENT_BIAS;
  static constexpr int BOTTOM = IS_FP16 ? Codes::DEFICIT - Codes::FINEST_POWER - 9 : TOP - 47;
  static_assert(BOTTOM < TOP && (!IS_FP16 || Codes::DEFICIT > 0));

  // The usual window ends where weights reach 16 in FP16, and 1024 in BF16.
  static constexpr int USUAL_OFFSET = TOP - 127 - (IS_FP16 ? 3 : 9) + Codes::LARGEST_POWER;
  static constexpr int USUAL_BYTE = TOP - USUAL_OFFSET;  // one that lies in it

  // For a window that has `byte` a third of the way from its top, and never holds NaN.
  static DEVICE int offset_around(int byte) {
    return byte ? max(TOP - (IS_FP16 ? 8 : 16) - byte, TOP - (NAN_BYTE - 1)) : USUAL_OFFSET;
  }

  static DEVICE float unit(int offset) {
    return __int_as_float(Codes::DEFICIT + Float::EXPONENT_BIAS - offset << 23);
  }

  static DEVICE float value(u32 bytes, int row) {
    const u32 byte = bytes >> row * 8 & 255;
    return __int_as_float(byte << 23 | (byte == 0 || byte == NAN_BYTE) << 22);
  }

  // `offsets` is the lower row's plus 2^16 times the higher's. A negative field borrows from the
  // high half, but no longer once 0x8000 is added to each.
  static DEVICE u32 fields(u32 bytes, u32 offsets) {
    return permute_bytes(bytes, 0x4140) + offsets;
  }

  // Bit 15 of each half that holds a stray.
  static DEVICE u32 strays(u32 bytes, u32 offsets = in_both(USUAL_OFFSET)) {
    const u32 biased = fields(bytes, offsets) + in_both(0x8000);
    return (~(biased - in_both(BOTTOM)) | biased - in_both(TOP + 1)) & in_both(0x8000);
  }

  static DEVICE RowFactors<1, SIDE> factors(u32 bytes, u32 offsets = in_both(USUAL_OFFSET)) {
    return {fields(bytes, offsets) << Float::MANTISSA_BITS};
  }

  // With zero for the strays.
  static DEVICE RowFactors<1, SIDE> factors_of_the_rest(u32 bytes, u32 offsets) {
    const u32 kept = (in_both(1) - (strays(bytes, offsets) >> 15)) * 0xFF;
    return {(fields(bytes, offsets) + in_both(0x8000) & kept) << Float::MANTISSA_BITS};
  }
};

// Every NVFP4 scale fits.
template <class Codes>
struct E4m3 {
  using Float = typename Codes::Float;
  static constexpr int PER_32 = 2, SIDE = 16, USUAL_OFFSET = 0;
  static constexpr bool HAS_STRAYS = false, HAS_GLOBAL = true;
  static constexpr bool IS_FP16 = Float::EXPONENT_BIAS == 15;

  static DEVICE float unit(int) { return IS_FP16 ? 0x1p8f : 0x1p14f; }

  static DEVICE u32 as_fp16(u32 bytes, int nth) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bytes >> nth * 16)));
    return pair;
#else
    const u32 codes = permute_bytes(bytes & 0x7F7F7F7F, 0x4140 + nth * 0x0202);
    const u32 nan = (codes + in_both(1) & in_both(0x80)) * 0xFC;
    return Fp16::multiply(codes << 7 | nan, Fp8<Fp16, 3, 7>::REBIAS);
#endif
  }

  // In FP16 every scale is normal, so its fields move to BF16 as they are, under three set bits of
  // exponent unless it is zero. That is 2^112 times the scale.
  static DEVICE u32 factor(u32 fp16) {
    if (IS_FP16) return Fp16::multiply(fp16, in_both(0x5400));  // 2^6
    u32 not_zero;
    asm("set.neu.u32.f16x2 %0, %1, %2;" : "=r"(not_zero) : "r"(fp16), "r"(0));
    return and_or(fp16 >> 3, in_both(0x0FFF), in_both(0x7000)) & not_zero;
  }

  static DEVICE RowFactors<2, SIDE> factors(u32 bytes, u32 = 0) {
    return {factor(as_fp16(bytes, 0)), factor(as_fp16(bytes, 1))};
  }
};
