// Applies block scales in FP32 with one set of accumulators and unscaled, exact weights.
//
// The accumulators hold the sum so far in units of the current block's scale. Moving to the next
// block multiplies them by old / new, and the epilogue multiplies by the last:
//
//   s0 p0 + s1 p1 + s2 p2  =  ((p0 s0/s1 + p1) s1/s2 + p2) s2
//
// Scaling the weights instead would round them and overflow FP16; scaling each block's product
// would take a second set of accumulators.
#pragma once
#include "numbers.cuh"

struct ScaleStep {
  float carry;  // multiplies the accumulators before the block
  float gain;   // multiplies the block's weights
  float unit;   // what the accumulators count after it
};

struct ScaleChain {
  // A scale this far under the largest so far, zero included, would overflow the accumulators as
  // their unit. It goes on the weights instead.
  static constexpr float NEGLIGIBLE = 0x1p-64f;

  float unit = 1, peak = 0;

  // Unlike `/`, this needs no subroutine; unlike __fdividef, it covers the whole range.
  static DEVICE float divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  DEVICE ScaleStep advance(float scale) {
    if (fabsf(scale) <= peak * NEGLIGIBLE) return {1, divide(scale, unit), unit};
    const float carry = peak == 0 || scale == unit ? 1 : divide(unit, scale);
    unit = scale, peak = fmaxf(peak, fabsf(scale));
    return {carry, 1, unit};
  }
};
