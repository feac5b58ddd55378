// A running softmax on wgmma's accumulators. A lane has parts of two rows, 8 apart: entry i is in
// row i / 2 % 2, and in column i / 4 * 8 + i % 2, counted from the lane's first.
#pragma once
#include "prefill_schedule.cuh"

// A score may pass the peak by this much before the peak follows, so the sums are seldom rescaled.
constexpr int SLACK = 5;
constexpr float LIFT = Float::MANTISSA_BITS == 10 ? FP16_LIFT - SLACK : 0;
// Up to here peak * gain rounds too little to matter, and one instruction gives each exponent.
constexpr float MODEST_PEAK = 256;

struct Softmax {
  // Scores stay as the product gives them, and `gain`, which is positive, joins the exponent.
  const float gain;
  float peak[2] = {LOWEST, LOWEST}, decay[2];
  float total[2] = {};  // of this lane's columns alone
  bool has_risen, is_modest = false;

  DEVICE explicit Softmax(const Sizes& sizes) : gain(HAS_CAP ? sizes.cap : sizes.scale) {}

  // Turns scores into weights. `position` is the warp's first row's, and `key` the first column's.
  DEVICE void weigh(float (&s)[KEYS / 2], const Sizes& sizes, int position, int length, int key) {
    if constexpr (HAS_CAP) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) s[i] = tanh_of(s[i] * sizes.scale);
    }
    if (key + KEYS > min(position + sizes.ahead, length) || key <= position + 15 - sizes.behind)
      hide_unseen(s, sizes, position + lane_index() / 4, length, key + lane_index() % 4 * 2);
    follow_peak(s);
    float shift[] = {LIFT - peak[0] * gain, LIFT - peak[1] * gain};
    if (!is_modest) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) s[i] -= peak[i / 2 % 2];
      shift[0] = shift[1] = LIFT;
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) {
      s[i] = two_to_the(fmaf(s[i], gain, shift[i / 2 % 2]));
      total[i / 2 % 2] += s[i];
    }
  }

  DEVICE void follow_peak(const float (&s)[KEYS / 2]) {
    float highest[] = {peak[0], peak[0], peak[1], peak[1]};
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) highest[i % 4] = fmaxf(highest[i % 4], s[i]);
    const float own[] = {fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3])};
    has_risen = __any_sync(~0u, fmaxf(own[0] - peak[0], own[1] - peak[1]) * gain > SLACK);
    if (!has_risen) return;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float higher = largest_among_lanes<1, 4>(own[row]);
      decay[row] = two_to_the((peak[row] - higher) * gain);
      peak[row] = higher, total[row] *= decay[row];
    }
    is_modest = !__any_sync(~0u, fmaxf(fabsf(peak[0]), fabsf(peak[1])) * gain > MODEST_PEAK);
  }

  static DEVICE void hide_unseen(float (&s)[KEYS / 2], const Sizes& sizes, int position, int length,
                                 int key) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int own = position + 8 * row;
      const int first = max(own - sizes.behind + 1, 0) - key;
      const int stop = max(min(own + sizes.ahead, length), 0) - key;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        const int column = i / 2 * 8 + i % 2;
        if (column < first || column >= stop) s[i / 2 * 4 + row * 2 + i % 2] = minus_infinity();
      }
    }
  }

  DEVICE void rescale(float (&sums)[DIM / 2]) const {
    if (!has_risen) return;
#pragma unroll
    for (int i = 0; i < DIM / 2; i++) sums[i] *= decay[i / 2 % 2];
  }

  DEVICE Ending ending(int row, float sink, bool is_spoilt) const {
    constexpr float DROP = 1.f / (1 << int(LIFT));
    const float whole = sum_among_lanes<1, 4>(total[row]) * DROP;
    Ending result(whole == 0 ? LOWEST : peak[row] * gain, whole, sink, is_spoilt);
    result.factor *= DROP;
    return result;
  }
};
