// What the kernels that read a paged cache share: finding a key, and using its FP8 codes.
#pragma once
#include "attention.cuh"
#include "codes.cuh"

template <class Type>
DEVICE constexpr bool is_fp16() {
  return Type::MANTISSA_BITS == Fp16::MANTISSA_BITS;
}

struct Place {
  int page, slot;  // the slot is -1 past the end

  // It is asked a step ahead of the copy, which would otherwise wait for the table.
  static DEVICE Place of(const Sizes& sizes, const int* table, u32 page_size, int key, int stop) {
    const int entry = key / page_size;
    if (key >= stop) return {0, -1};
    return {load_int(table + entry * sizes.table_entry), int(key - entry * page_size)};
  }

  DEVICE bool is_wanted() const { return slot >= 0; }
  DEVICE bool exists(const Sizes& sizes) const { return is_wanted() && u32(page) < sizes.pages; }
};

// Two of a word's e4m3 codes, in FP16.
DEVICE u32 widened(u32 codes, int first) {
#if __CUDA_ARCH__ >= 890
  u16 pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(pairs[first / 2]));
  return codes;
#else
  using Codes = Fp8<Fp16, 3, 7>;
  const u32 fields = permute_bytes(codes, Codes::selectors(first)) << Codes::SHIFT & Codes::MASK;
  // Only the NaN code carries into the exponent's top bit, which makes it FP16's NaN.
  return Fp16::multiply(and_or(fields + 0x00800080, 0x40004000, fields), Codes::REBIAS);
#endif
}

// FP16's range is too short for weights times their values' scales. So they and the sums are
// counted in a `unit` that follows the largest so far. Returns its inverse, and makes `decay` that
// of the sums.
DEVICE float follow_largest(float& unit, float& decay, float largest) {
  const float earlier = unit * decay;
  unit = fmaxf(fmaxf(earlier, largest), 0x1p-110f);
  const float inverse = reciprocal(unit);
  decay = earlier == unit ? 1 : earlier * inverse;
  return inverse;
}
