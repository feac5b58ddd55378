// A running softmax on wgmma's accumulators. A lane has parts of two rows, 8 apart: entry i is in
// row i / 2 % 2, and in column i / 4 * 8 + i % 2, counted from the lane's first.
#pragma once
#include "paged_cache.cuh"
#include "prefill_memory.cuh"

// A score may pass the peak by this much before the peak follows, so the sums are seldom rescaled.
constexpr int SLACK = 5;
constexpr bool IS_FP16 = is_fp16<Float>(), HAS_UNIT = IS_FP16 && IS_FP8;
// BF16 weights are lifted too if a value's scale joins them, which is about 2^-9 of that value.
constexpr float LIFT = (IS_FP16 || IS_FP8) && !HAS_UNIT ? FP16_LIFT - SLACK : 0;
// Up to here peak * gain rounds too little to matter, and one instruction gives each exponent.
constexpr float MODEST_PEAK = 256;

struct Softmax {
  // Scores stay as the product gives them, and `gain`, which is positive, joins the exponent.
  const float gain;
  float peak[2] = {LOWEST, LOWEST}, decay[2];
  float total[2] = {};  // of this lane's columns alone
  float unit[2] = {};   // see follow_largest
  bool has_risen, is_modest = false;

  DEVICE explicit Softmax(const Sizes& sizes) : gain(HAS_CAP ? sizes.cap : sizes.scale) {}

  // Turns the scores of a step into weights. `row` is the warp's first.
  DEVICE void weigh(float (&s)[KEYS / 2], const Sizes& sizes, const Tile& tile, int row, int step,
                    u32 scales) {
    if constexpr (IS_FP8) scale_columns(s, scales);
    if constexpr (HAS_CAP) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) s[i] = tanh_of(s[i] * sizes.scale);
    }
    const int key = tile.first_key + step * KEYS;
    if (key + KEYS > min(tile.position_of(row) + sizes.ahead, tile.length) ||
        key <= tile.position_of(row + 15) - sizes.behind)
      hide_unseen(s, sizes, tile, row + lane_index() / 4, key + lane_index() % 4 * 2);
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
    if constexpr (IS_FP8) scale_columns(s, scales + KEYS * 4);
    if constexpr (HAS_UNIT) count_in_units(s);
  }

  static DEVICE void scale_columns(float (&s)[KEYS / 2], u32 scales) {
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
      const float4 four = load_shared16(scales + (i * 4 + lane_index() % 4) * 16);
      const float factors[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 8; j++) s[i * 8 + j] *= factors[j / 4 * 2 + j % 2];
    }
  }

  DEVICE void count_in_units(float (&s)[KEYS / 2]) {
    float largest[2] = {}, inverse[2];
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(s[i]));
#pragma unroll
    for (int row = 0; row < 2; row++) {
      if (!has_risen) decay[row] = 1;
      inverse[row] = follow_largest(unit[row], decay[row], largest_among_lanes<1, 4>(largest[row]));
    }
    has_risen = __any_sync(~0u, decay[0] != 1 || decay[1] != 1);
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) s[i] *= inverse[i / 2 % 2] * (1 << FP16_LIFT);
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

  static DEVICE void hide_unseen(float (&s)[KEYS / 2], const Sizes& sizes, const Tile& tile,
                                 int first_row, int key) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int own = tile.position_of(first_row + 8 * row);
      const int first = max(own - sizes.behind + 1, 0) - key;
      const int stop = max(min(own + sizes.ahead, tile.length), 0) - key;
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
    result.factor *= HAS_UNIT ? unit[row] / (1 << FP16_LIFT) : DROP;
    return result;
  }
};
