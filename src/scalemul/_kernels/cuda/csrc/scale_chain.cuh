// Applies block scales in FP32 with one set of accumulators and unscaled, exact weights.
//
// The accumulators hold the sum so far in units of the current block's scale. Moving to the next
// block multiplies them by old / new, and the end of the run multiplies by the last:
//
//   s0 p0 + s1 p1 + s2 p2  =  ((p0 s0/s1 + p1) s1/s2 + p2) s2
//
// Scaling the weights instead would round them and overflow FP16; scaling each block's product
// would take a second set of accumulators.
//
// A run is nearly always the whole of K. The ratios use up some of FP32's range, so a scale of
// zero, or one beyond REACH of the run's first, starts a new run, and the sum so far is set aside.
#pragma once
#include "hopper.cuh"

struct ScaleStep {
  float carry;    // multiplies the accumulators before the block
  float unit;     // what they count after it
  bool ends_run;  // this block is the last of its run

  static constexpr int BYTES = 16;

  DEVICE void store(u32 at) const {
    store_shared16(at, make_float4(carry, unit, __int_as_float(ends_run), 0));
  }

  static DEVICE ScaleStep load(u32 at) {
    const float4 v = load_shared16(at);
    return {v.x, v.y, __float_as_int(v.z) != 0};
  }
};

struct ScaleChain {
  static constexpr float REACH = 0x1p10f;

  float scale, carry = 0, first;

  DEVICE ScaleChain(float scale) : scale(scale), first(fabsf(scale)) {}

  // Unlike `/`, this needs no subroutine; unlike __fdividef, it covers the whole range.
  static DEVICE float divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  DEVICE bool cannot_reach(float next) const {
    return !(fabsf(next) * REACH > first && fabsf(next) < first * REACH) && next != scale;
  }

  // The current block's step, given the scale of the block after it.
  DEVICE ScaleStep advance(float next, bool ends_run) {
    const ScaleStep step = {carry, scale, ends_run};
    carry = step.ends_run ? 0 : next == scale ? 1 : divide(scale, next);
    if (step.ends_run) first = fabsf(next);
    scale = next;
    return step;
  }
};
