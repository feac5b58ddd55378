// Number types: what a kernel needs to know of its activations and its output.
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
    static DEVICE float2 unpack(u32 pair) {                                                     \
      float2 v;                                                                                 \
      asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32." ptx " %0, a; cvt.f32." ptx " %1, b; }" \
          : "=f"(v.x), "=f"(v.y) : "r"(pair));                                                  \
      return v;                                                                                 \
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
