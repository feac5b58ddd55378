// What the attention kernels share: their arguments, and the ends of a softmax.
//
// Scores are in units of log 2. config.cuh gives Float, the type of the queries, and DIM.
#pragma once
#include "numbers.cuh"
#include "config.cuh"

// What changes from call to call. attention/tuned.py fills both structs.
struct Addresses {
  const u8 *q, *k, *v;
  const float *k_scales, *v_scales;
  const int *starts, *key_counts, *table;
  const void* sinks;
  u16* out;
  float* lse;
  void* scratch;
};

struct Strides {
  i64 page, token, head;
};

struct Sizes {
  Strides q, k, v;  // in bytes
  Strides k_scales, v_scales;
  i64 table_row, table_entry;
  int tokens, keys, sequences, heads, kv_heads, pages, page_size;
  int behind, ahead;  // a query sees the keys that are less than this far from it
  int sink_type;      // 0 for none
  int workers;
  float scale, cap;  // see AttentionProblem.score_factors; a cap of 0 is none
};

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
constexpr float LOWEST = -3e38f;  // the peak of no scores: -Inf would not cancel
// FP16 weights are lifted by this power of two, or many small ones would all round to 0.
constexpr int FP16_LIFT = 14;

DEVICE float minus_infinity() { return __int_as_float(0xFF800000); }
DEVICE float not_a_number() { return __int_as_float(0x7FC00000); }

DEVICE float two_to_the(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The hardware's own is too rough for a logit, and the formula cancels near 0.
DEVICE float tanh_of(float x) {
  const float square = x * x, near = x + x * square * (square * (2.f / 15) - 1.f / 3);
  const float far = 1 - 2 * reciprocal(two_to_the(x * (2 * LOG2_E)) + 1);
  return square < 0.01f ? near : far;
}

DEVICE float sink_of(const Addresses& at, const Sizes& sizes, int head) {
  if (sizes.sink_type == 0) return minus_infinity();
  if (sizes.sink_type == 1) return Bf16::load(at.sinks, head) * LOG2_E;
  return (sizes.sink_type == 2 ? Fp16::load(at.sinks, head) : Fp32::load(at.sinks, head)) * LOG2_E;
}

// What turns a query's sums into its output, and the natural log of its softmax's denominator.
struct Ending {
  float factor, lse;

  DEVICE Ending(float peak, float total, float sink, bool is_spoilt) {
    const float higher = fmaxf(peak, sink), decay = two_to_the(peak - higher);
    total = is_spoilt ? not_a_number() : total * decay + two_to_the(sink - higher);
    factor = total == 0 ? 0 : decay * reciprocal(total);
    lse = (higher + __log2f(total)) * LN_2;
  }
};

// Over the lanes that differ only in the bits from LOW up to, but not including, HIGH.
template <int LOW, int HIGH>
DEVICE float largest_among_lanes(float v) {
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) v = fmaxf(v, __shfl_xor_sync(~0u, v, bit));
  return v;
}

template <int LOW, int HIGH>
DEVICE float sum_among_lanes(float v) {
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) v += __shfl_xor_sync(~0u, v, bit);
  return v;
}

// Of this lane's value and those before it.
DEVICE int running_sum(int v) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, v, distance);
    if (lane_index() >= distance) v += earlier;
  }
  return v;
}
