// A warp's running softmax for the query heads that share a KV head, 16 keys at a time.
//
// Keys and values are mma's 16-row operand, and heads its 8 columns, so little is padding:
//
//   scores[key, head] = K[key, :] . Q[:, head]     sums[dim, head] += V'[dim, key] . P[key, head]
//
// FP8 is widened to FP16, which takes one instruction for two codes and keeps a NaN code NaN. Its
// range is short, so each head's query is brought into it by a power of two.
#pragma once
#include "paged_loader.cuh"

using Half = Either<IS_FP8, Fp16, Float>;
constexpr int DIM_STEPS = DIM / 16, COLUMNS = 8 * HEAD_TILES;
constexpr float LIFT = is_fp16<Half>() ? 1 << FP16_LIFT : 1;

// A lane has two heads of each tile: those in columns 2 * (lane % 4) and the next.
struct Softmax {
  u32 q[HEAD_TILES][DIM_STEPS][2];
  float sums[HEAD_TILES][DIM_STEPS][4] = {};
  float factor[HEAD_TILES][2], peak[HEAD_TILES][2], unit[HEAD_TILES][2];
  float total[HEAD_TILES][2] = {};  // of this lane's keys alone

  // A sum does not care about its order, so a lane takes the dims that ldmatrix gives it of a key.
  DEVICE void start(const u8* first_head, i64 head_stride, int heads, float scale) {
    const int column = lane_index() / 4, quarter = lane_index() % 4;
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) {
      const u8* from = first_head + min(tile * 8 + column, heads - 1) * head_stride;
#pragma unroll
      for (int i = 0; i < 2 * DIM_STEPS; i++) {
        const int dim = i / 2 * 16 + (IS_FP8 ? quarter * 4 + i % 2 * 2 : quarter * 2 + i % 2 * 8);
        q[tile][i / 2][i % 2] = load_bytes<4>(from + dim * 2);
      }
      const float size = Half::MANTISSA_BITS == Float::MANTISSA_BITS ? 1 : fit_to_fp16(q[tile]);
#pragma unroll
      for (int c = 0; c < 2; c++) {
        factor[tile][c] = scale * __shfl_sync(~0u, size, (2 * quarter + c) * 4);
        peak[tile][c] = LOWEST, unit[tile][c] = IS_FP8 ? 0 : 1;
      }
    }
  }

  // Returns the power of two that it divided by.
  static DEVICE float fit_to_fp16(u32 (&pairs)[DIM_STEPS][2]) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * DIM_STEPS; i++) {
      const float2 pair = Float::unpack(pairs[i / 2][i % 2]);
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    const int exponent = __float_as_int(largest_among_lanes<1, 4>(largest)) & 0x7F800000;
    const int size = max(exponent - (FP16_LIFT << 23), 1 << 23);
    const float inverse = __int_as_float(0x7F000000 - size);
#pragma unroll
    for (int i = 0; i < 2 * DIM_STEPS; i++) {
      const float2 pair = Float::unpack(pairs[i / 2][i % 2]);
      pairs[i / 2][i % 2] = Fp16::pack(pair.x * inverse, pair.y * inverse);
    }
    return __int_as_float(size);
  }

  DEVICE void add(u32 stage, int keys, float cap) {
    float scores[HEAD_TILES][2][4] = {};  // in two halves, whose mma do not wait for each other
    for_each_operand<false>(stage, [&](int step, const u32(&k)[4]) {
#pragma unroll
      for (int tile = 0; tile < HEAD_TILES; tile++)
        Half::mma(scores[tile][step % 2], k, q[tile][step][0], q[tile][step][1]);
    });
    u32 weights[HEAD_TILES][2];
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++)
      weigh(tile, scores[tile], stage, keys, cap, weights[tile]);
    for_each_operand<true>(stage + TILE_BYTES, [&](int step, const u32(&v)[4]) {
#pragma unroll
      for (int tile = 0; tile < HEAD_TILES; tile++)
        Half::mma(sums[tile][step], v, weights[tile][0], weights[tile][1]);
    });
  }

  // Gives each 16 dims of a tile as mma's left operand: keys as they lie, and values transposed.
  template <bool IS_VALUES, class Use>
  static DEVICE void for_each_operand(u32 tile, Use use) {
#pragma unroll
    for (int i = 0; i < ROW_BYTES / 32; i++) {
      u32 m[4];  // keys 0-7 and 8-15 of one piece, then of the next
      const u32 address = tile + swizzled(lane_index() % 16, 2 * i + lane_index() / 16);
      IS_VALUES ? load_transposed(m, address) : load_fragments(m, address);
      if constexpr (!IS_FP8) {
        use(i, {m[0], m[IS_VALUES ? 2 : 1], m[IS_VALUES ? 1 : 2], m[3]});
      } else {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          // ldmatrix transposes pairs of bytes, which leaves two dims of two keys to sort out.
          const u32 a = IS_VALUES ? permute_bytes(m[2 * half], 0x3120) : m[2 * half];
          const u32 b = IS_VALUES ? permute_bytes(m[2 * half + 1], 0x3120) : m[2 * half + 1];
          const u32 wide[] = {widened(a, 0), widened(b, 0), widened(a, 2), widened(b, 2)};
          use(2 * i + half, {wide[0], wide[IS_VALUES ? 2 : 1], wide[IS_VALUES ? 1 : 2], wide[3]});
        }
      }
    }
  }

  // Of sums[.][step][2 * half + .].
  static DEVICE int dim_of(int step, int half) {
    return step * 16 + (IS_FP8 ? lane_index() / 4 * 2 + half : lane_index() / 4 + half * 8);
  }

  // The lane has the scores of keys lane / 4 and that plus 8.
  DEVICE void weigh(int tile, const float (&scores)[2][4], u32 stage, int keys, float cap,
                    u32 (&weights)[2]) {
    const int key = lane_index() / 4;
    const auto scale_of = [&](int row) {
      const u32 address = stage + SCALES_AT + (key + row) * 4;
      return IS_FP8 ? __uint_as_float(load_shared_bytes<4>(address)) : 1;
    };
    const float key_scales[] = {scale_of(0), scale_of(8)};
    const float value_scales[] = {scale_of(16), scale_of(24)};
    float w[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      w[i] = (scores[0][i] + scores[1][i]) * (factor[tile][i % 2] * key_scales[i / 2]);
    if (cap != 0) {
#pragma unroll
      for (int i = 0; i < 4; i++) w[i] = cap * tanh_of(w[i]);
    }
#pragma unroll
    for (int c = 0; c < 2; c++) {
      float &a = w[c], &b = w[c + 2];
      a = key < keys ? a : minus_infinity(), b = key + 8 < keys ? b : minus_infinity();
      const float higher = fmaxf(peak[tile][c], largest_among_lanes<4, 32>(fmaxf(a, b)));
      float decay = two_to_the(peak[tile][c] - higher), lift = LIFT;
      a = two_to_the(a - higher), b = two_to_the(b - higher);
      peak[tile][c] = higher, total[tile][c] = total[tile][c] * decay + (a + b);
      if constexpr (IS_FP8) {
        a *= value_scales[0], b *= value_scales[1];
        const float largest = largest_among_lanes<4, 32>(fmaxf(fabsf(a), fabsf(b)));
        lift *= follow_largest(unit[tile][c], decay, largest);
      }
      a *= lift, b *= lift;
#pragma unroll
      for (int step = 0; step < DIM_STEPS; step++)
        sums[tile][step][c] *= decay, sums[tile][step][c + 2] *= decay;
    }
    weights[0] = transposed(Half::pack(w[0], w[1]));
    weights[1] = transposed(Half::pack(w[2], w[3]));
  }

  // Writes `heads` rows of DIM, and their lses if those have an address.
  template <class Output, class SinkOf>
  DEVICE void finish(typename Output::Bits* out, float* lses, int heads, bool is_spoilt,
                     SinkOf sink_of) const {
#pragma unroll
    for (int i = 0; i < 2 * HEAD_TILES; i++) {
      const int tile = i / 2, c = i % 2, head = tile * 8 + lane_index() % 4 * 2 + c;
      const float whole = sum_among_lanes<4, 32>(total[tile][c]);
      if (head >= heads) continue;
      const Ending ending(peak[tile][c], whole, sink_of(head), is_spoilt);
      const float to_output = ending.factor * (1 / LIFT);
      if (lses && lane_index() < 4) lses[head] = ending.lse;
#pragma unroll
      for (int j = 0; j < 2 * DIM_STEPS; j++) {
        const float sum = sums[tile][j / 2][j % 2 * 2 + c];
        Output::store(out + head * DIM + dim_of(j / 2, j % 2), sum * to_output * unit[tile][c]);
      }
    }
  }
};
