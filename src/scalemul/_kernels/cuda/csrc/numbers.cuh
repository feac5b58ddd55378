// Number types: what a kernel needs to know of its activations, its output and its weight codes.
#pragma once
#include "ptx.cuh"

// BF16 has no multiply before sm_90, but adding -0 changes no product.
#if __CUDA_ARCH__ >= 900
#define MULTIPLY_PAIRS(ptx) "mul.rn." ptx "x2 %0, %0, %1;"
#else
#define MULTIPLY_PAIRS(ptx) "fma.rn." ptx "x2 %0, %0, %1, %2;"
#endif

// The two 16-bit types differ only in their name in PTX and in where their exponent lies.
#define SIXTEEN_BIT_FLOAT(Name, ptx, mantissa_bits, exponent_bias)                              \
  struct Name {                                                                                 \
    using Bits = u16;                                                                           \
    static constexpr int MANTISSA_BITS = mantissa_bits, EXPONENT_BIAS = exponent_bias;          \
    static DEVICE u32 pack(float low, float high) {                                             \
      u32 pair;                                                                                 \
      asm("cvt.rn." ptx "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));               \
      return pair;                                                                              \
    }                                                                                           \
    static DEVICE u32 multiply(u32 a, u32 b) {                                                  \
      asm(MULTIPLY_PAIRS(ptx) : "+r"(a) : "r"(b), "r"(0x80008000));                             \
      return a;                                                                                 \
    }                                                                                           \
    static DEVICE u32 add(u32 a, u32 b) {                                                       \
      constexpr u32 ONES = (EXPONENT_BIAS << MANTISSA_BITS) * 0x10001u;                         \
      asm("fma.rn." ptx "x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(ONES));                    \
      return a;                                                                                 \
    }                                                                                           \
    static DEVICE float load(const void* base, i64 index) {                                     \
      float v;                                                                                  \
      asm("cvt.f32." ptx " %0, %1;" : "=f"(v) : "h"(load_u16((const u16*)base + index)));       \
      return v;                                                                                 \
    }                                                                                           \
    static DEVICE void store(Bits* to, float v) { *to = (u16)pack(v, v); }                      \
    static DEVICE void store_pair(Bits* to, float a, float b) { *(u32*)to = pack(a, b); }       \
    static DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                  \
      asm("mma.sync.aligned.m16n8k16.row.col.f32." ptx "." ptx ".f32 "                          \
          "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                               \
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                      \
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
    }                                                                                           \
  }

SIXTEEN_BIT_FLOAT(Bf16, "bf16", 7, 127);
SIXTEEN_BIT_FLOAT(Fp16, "f16", 10, 15);

struct Fp32 {
  using Bits = float;
  static DEVICE float load(const void* base, i64 index) {
    return load_float((const float*)base + index);
  }
  static DEVICE void store(Bits* to, float v) { *to = v; }
  static DEVICE void store_pair(Bits* to, float a, float b) { *(float2*)to = make_float2(a, b); }
};

// Widens FP8 codes to a 16-bit float, two at a time and exactly, subnormals included:
//
//   sign-extend   ssssssss seeeemmm   (e4m3)
//   shift, mask   s0000eee emmm0000   (BF16) the right number, but for its exponent's bias
//   multiply      by 2^(the float's bias - the code's)
//
// A NaN code would come out finite; QTensor lets it in only under a scale that is not finite.
template <class Float, int MANTISSA_BITS, int BIAS>
struct Fp8 {
  static constexpr int SHIFT = Float::MANTISSA_BITS - MANTISSA_BITS;
  static constexpr u32 MASK = (0x8000u | 0x7Fu << SHIFT) * 0x10001u;
  static constexpr bool IS_HIGH_BYTE = SHIFT == 8;  // e5m2 in FP16, which one permute places

  // That power of two, in both halves.
  static constexpr u32 REBIAS =
      (2 * Float::EXPONENT_BIAS - BIAS << Float::MANTISSA_BITS) * 0x10001u;

  // The `selectors` with which widen() takes bytes `first` and `first + 1` of its four.
  static DEVICE u32 selectors(int first) {
    return IS_HIGH_BYTE ? 0x1404 + first * 0x1010 : 0x9180 + first * 0x1111;
  }

  // Unless `keep`, both come out zero.
  static DEVICE u32 widen(u32 codes, u32 selectors, bool keep = true) {
    const u32 pair = permute_bytes(codes, selectors);
    if (!IS_HIGH_BYTE) return Float::multiply(pair << SHIFT & MASK, keep ? REBIAS : 0);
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
template <class Float>
struct Int8 {
  static constexpr u32 BASE =
      (Float::EXPONENT_BIAS + Float::MANTISSA_BITS << Float::MANTISSA_BITS) * 0x10001u;

  static DEVICE u32 selectors(int first) { return 0x4140 + first * 0x0101; }

  static DEVICE u32 widen(u32 codes, u32 selectors, bool keep = true) {
    const u32 pair = permute_bytes(keep ? codes : 0, selectors);
    return Float::add(and_or(pair, 0x007F007F, BASE), and_or(pair, 0x00800080, BASE | 0x80008000));
  }
};
