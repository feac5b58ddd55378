// A running softmax on wgmma's accumulators. A lane has parts of two rows, 8 apart: entry i is in
// row i / 2 % 2, and in column i / 4 * 8 + i % 2, counted from the lane's first.
#pragma once
#include "prefill_schedule.cuh"

constexpr float LIFT = Float::MANTISSA_BITS == 10 ? FP16_LIFT - 5 * LAZY : 0;

struct Softmax {
  // Scores stay as the product gives them, and `gain`, which is positive, joins the exponent.
  const float gain;
  float peak[2] = {LOWEST, LOWEST}, decay[2];
  bool has_risen;
  float total[2] = {};  // of this lane's columns alone

  DEVICE explicit Softmax(const Sizes& sizes) : gain(HAS_CAP ? sizes.cap : sizes.scale) {}

  // Turns scores into weights. `position` is of the warp's first row, and `key` of the first column.
  DEVICE void weigh(float (&s)[KEYS / 2], const Sizes& sizes, int position, int length, int key) {
    if constexpr (HAS_CAP) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) s[i] = tanh_of(s[i] * sizes.scale);
    }
    if (key + KEYS > min(position + sizes.ahead, length) || key <= position + 15 - sizes.behind)
      hide_unseen(s, sizes, position + lane_index() / 4, length, key + lane_index() % 4 * 2);
    float shift[2], higher[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float highest[2] = {peak[row], peak[row]};
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++)
        highest[i % 2] = fmaxf(highest[i % 2], s[i / 2 * 4 + row * 2 + i % 2]);
      higher[row] = fmaxf(highest[0], highest[1]);
    }
    has_risen = !LAZY || __any_sync(~0u, fmaxf(higher[0] - peak[0], higher[1] - peak[1]) * gain > 5);
    if (has_risen) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        higher[row] = largest_among_lanes<1, 4>(higher[row]);
        decay[row] = two_to_the((peak[row] - higher[row]) * gain);
        peak[row] = higher[row], total[row] *= decay[row];
      }
    }
    for (int row = 0; row < 2; row++) shift[row] = LIFT - (peak[row] == LOWEST ? 0 : peak[row]) * gain;
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) {
      s[i] = two_to_the(FUSED ? fmaf(s[i], gain, shift[i / 2 % 2]) : (s[i] - peak[i / 2 % 2]) * gain + (LIFT ? LIFT : -0.f));
      total[i / 2 % 2] += s[i];
    }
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
