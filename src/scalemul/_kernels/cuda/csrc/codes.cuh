// Widens a weight's codes to a 16-bit float, two at a time and exactly.
//
// widen(codes, selectors(first), factor) takes codes `first` and `first + 1` of a word. The factor
// is a bool that says whether to keep them or give zeros, or a Factor that also scales them.
#pragma once
#include "numbers.cuh"

// In both halves: a power of two, or a block's scale times one. See byte_scales.cuh.
struct Factor {
  u32 bits;
};

template <class Float>
constexpr u32 POWER_OF_TWO_STEP = (1u << Float::MANTISSA_BITS) * 0x10001u;

// FP8, subnormals included:
//
//   sign-extend   ssssssss seeeemmm   (e4m3)
//   shift, mask   s0000eee emmm0000   (BF16) the right number, but for its exponent's bias
//   multiply      by 2^DEFICIT, the float's bias less the code's
//
// A NaN code would come out finite; QTensor lets it in only under a scale that is not finite.
template <class Wide, int MANTISSA_BITS, int BIAS>
struct Fp8 {
  using Float = Wide;
  static constexpr int PER_BYTE = 1, DEFICIT = Float::EXPONENT_BIAS - BIAS;
  static constexpr int LARGEST_POWER = MANTISSA_BITS == 3 ? 8 : 15;
  static constexpr int FINEST_POWER = 1 - BIAS - MANTISSA_BITS;
  static constexpr u32 MAGNITUDES = 0x7F7F7F7F;  // of a word's codes
  static constexpr int SHIFT = Float::MANTISSA_BITS - MANTISSA_BITS;
  static constexpr u32 MASK = (0x8000u | 0x7Fu << SHIFT) * 0x10001u;
  static constexpr bool IS_HIGH_BYTE = SHIFT == 8;  // e5m2 in FP16, which one permute places
  static constexpr u32 REBIAS = (Float::EXPONENT_BIAS + DEFICIT) * POWER_OF_TWO_STEP<Float>;

  static DEVICE u32 selectors(int first) {
    return IS_HIGH_BYTE ? 0x1404 + first * 0x1010 : 0x9180 + first * 0x1111;
  }

  static DEVICE u32 widen(u32 codes, u32 selectors, Factor factor) {
    return Float::multiply(permute_bytes(codes, selectors) << SHIFT & MASK, factor.bits);
  }

  static DEVICE u32 widen(u32 codes, u32 selectors, bool keep = true) {
    if (!IS_HIGH_BYTE) return widen(codes, selectors, Factor{keep ? REBIAS : 0});
    const u32 pair = permute_bytes(codes, selectors);
    return (BIAS == Float::EXPONENT_BIAS ? pair : halved(pair)) & (keep ? ~0u : 0);
  }

  // The largest codes of e5m2fnuz would be Inf and NaN in FP16, so it is halved as an integer:
  // take 1 from the exponent or, where the half is subnormal, half from the magnitude's bits.
  static DEVICE u32 halved(u32 pair) {
    u32 less = pair & 0x7FFF7FFF;
    asm("min.f16x2 %0, %0, %1;" : "+r"(less) : "r"(0x08000800));  // min ignores a NaN
    return pair - (less >> 1);
  }
};

// The same for INT8. From BASE = 2^(mantissa bits) on, a float's last bit counts 1, so a code's
// low seven bits and its sign bit can each be planted there:
//
//   code  =  (BASE + low seven bits)  -  (BASE + 128 if it is negative)
template <class Wide>
struct Int8 {
  using Float = Wide;
  static constexpr int PER_BYTE = 1;
  static constexpr u32 BASE =
      (Float::EXPONENT_BIAS + Float::MANTISSA_BITS << Float::MANTISSA_BITS) * 0x10001u;

  static DEVICE u32 selectors(int first) { return 0x4140 + first * 0x0101; }

  static DEVICE u32 widen(u32 codes, u32 selectors, bool keep = true) {
    const u32 pair = permute_bytes(keep ? codes : 0, selectors);
    return Float::add(and_or(pair, 0x007F007F, BASE), and_or(pair, 0x00800080, BASE | 0x80008000));
  }
};

// And for e2m1, where a code's bits go to s000000e em000000 in BF16 or s000eem0 00000000 in
// FP16. In a prepared word they already lie so, but for a rotation. This is its low half, by pair:
//
//   bit    15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
//   pair    0  3  3  1  1  1  2  0  0  0  3  3  1  2  2  2
template <class Wide, bool IS_PREPARED>
struct E2m1 {
  using Float = Wide;
  static constexpr int PER_BYTE = 2, DEFICIT = Float::EXPONENT_BIAS - 1;
  static constexpr int LARGEST_POWER = 2, FINEST_POWER = -1;
  static constexpr u32 REBIAS = (Float::EXPONENT_BIAS + DEFICIT) * POWER_OF_TWO_STEP<Float>;
  static constexpr u32 BF16_MASK = 0x81C081C0, FP16_MASK = 0x8E008E00;
  static constexpr u32 MAGNITUDES = IS_PREPARED ? 0x7DD77DD7 : 0x77777777;

  static DEVICE u32 selectors(int first) { return first / 2; }

  static DEVICE u32 widen(u32 codes, u32 pair, Factor factor) {
    const u32 bf16 = IS_PREPARED ? from_prepared(codes, pair) : from_stored(codes, pair);
    // Times 9 copies the magnitude three bits up and leaves the sign.
    return Float::multiply(DEFICIT == 126 ? bf16 : bf16 * 9 & FP16_MASK, factor.bits);
  }

  static DEVICE u32 from_prepared(u32 codes, u32 pair) {
    const u32 turned = __funnelshift_r(codes, codes, pair == 1 ? 4 : 6);
    if (pair == 3) return and_or(turned, 0x81808180, codes << 2 & 0x00400040);
    return (pair == 0 ? codes : pair == 1 ? turned : codes << 6) & BF16_MASK;
  }

  // A nibble goes to each half, and one multiplication copies it to the sign and to the exponent.
  static DEVICE u32 from_stored(u32 codes, u32 pair) {
    const u32 even = codes & 0x0F0F0F0F, odd = codes >> 4 & 0x0F0F0F0F;
    return permute_bytes(even, 0x8480 + pair * 0x0101, odd) * 0x1040 & BF16_MASK;
  }
};
