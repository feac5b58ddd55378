// Two ways for a tile of the widening kernel to leave. The accumulators hold y transposed.
#pragma once
#include "ragged_stores.cuh"
#include "tile_split_sums.cuh"
#include "widening_scales.cuh"

// For aligned 16-bit outputs. Each warpgroup stages STORE_TOKENS x 64 outputs at a time for TMA,
// and goes on to its next tile while they drain.
struct StreamedEpilogue {
  static constexpr int STORE_BYTES = STORE_TOKENS * 128;

  const TensorMap& y_map;
  int buffer = 0;

  template <class Output, int WIDTH>
  DEVICE void store(const Product& p, const Consumer& self, const Accumulators<WIDTH>& acc,
                    Tile tile) {
    const bool leader = self.warp == 0 && self.lane == 0;
    const int own_token = self.lane / 16 * 8 + self.lane % 8;
    const int own_chunk = self.warp * 2 + self.lane / 8 % 2;
    const u32 own = own_token * 128 + (own_chunk ^ self.lane % 8) * 16;
    const int row = tile.row + own_row(self);
    const float bias[2] = {p.bias_of(row), p.bias_of(row + 8)};
#pragma unroll
    for (int first = 0; first < WIDTH; first += STORE_TOKENS) {
      const u32 staging = self.ring.staging + (self.group * STORE_BUFFERS + buffer) * STORE_BYTES;
      buffer = buffer + 1 == STORE_BUFFERS ? 0 : buffer + 1;
#pragma unroll
      for (int token = 0; token < STORE_TOKENS && first + token < WIDTH; token += 16) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* v = acc.value + (first + token) / 2 + i * 2;
          const float unit = acc.unit[i % 2];
          pairs[i] = Output::pack(fmaf(v[0], unit, bias[i % 2]), fmaf(v[1], unit, bias[i % 2]));
        }
        store_transposed(staging + token * 128 + own, pairs);
      }
      tma::publish_shared();
      // The one barrier says both that this buffer is written and that the next is free.
      if (leader) tma::wait_for_stores<STORE_BUFFERS - 2>();
      sync_threads(OWN_GROUP + self.group, 128);
      const int column = tile.row + self.group * 64;
      if (IS_GROUPED && first + STORE_TOKENS > p.m) {
        if (leader) tma::store_nothing();
        store_lines(p, staging, column, first, p.m - first, threadIdx.x % 128, 128);
        break;
      }
      if (leader) tma::store(y_map, column, tile.token + first, staging);
    }
  }
};

// For split K and for any output.
struct GatheredEpilogue {
  using Batch = SplitSums::Batch;

  // Rounded once, as the streamed ones are.
  struct Biased {
    static constexpr int FOURS = TOKENS / 8;
    const Accumulators<TOKENS>& acc;
    float bias[2];

    DEVICE float4 worth(int four) const {
      const auto of = [&](int i) {
        return fmaf(acc.value[four * 4 + i], acc.unit[i / 2], bias[i / 2]);
      };
      return make_float4(of(0), of(1), of(2), of(3));
    }
  };

  const Product& p;
  const Consumer& self;
  const Tile tile;
  const int tokens = min(TOKENS, p.m - tile.token);

  // A thread holds rows 8 apart. Before storing it trades one with the next quad, for a pair that
  // are neighbours in y.
  const bool odd_quad = self.lane / 4 % 2;
  const int lower_row = tile.row + own_row(self), row = lower_row + odd_quad * 7;

  // Of a split K, only the first part gets the bias.
  DEVICE void store(const Accumulators<TOKENS>& acc) const {
    Biased own{acc};
    if (self.schedule.split == 0)
      own.bias[0] = p.bias_of(lower_row), own.bias[1] = p.bias_of(lower_row + 8);
    SplitSums{self, ceil_div(tokens, 8)}.gather(own, [&](Batch& sums, int four, int count) {
#pragma unroll
      for (int i = 0; i < SplitSums::BATCH; i++) sums.four[i] = trade_rows(sums.four[i]);
      const int token = four * 8 + self.lane % 4 * 2;
      const int left = min(tokens, (four + count) * 8) - token;
      if (p.has_whole_pair(row)) write<true>(sums, tile.token + token, left);
      else write<false>(sums, tile.token + token, left);
    });
  }

  // (x, y) are two tokens of the lower row, and (z, w) of the higher.
  DEVICE float4 trade_rows(float4 v) const {
    const float a = __shfl_xor_sync(~0u, odd_quad ? v.x : v.z, 4);
    const float b = __shfl_xor_sync(~0u, odd_quad ? v.y : v.w, 4);
    return odd_quad ? make_float4(a, b, v.z, v.w) : make_float4(v.x, v.y, a, b);
  }

  // This thread's tokens among the `left` from `first` on.
  template <bool WHOLE_PAIRS>
  DEVICE void write(const Batch& sums, int first, int left) const {
    auto* const start = p.at<Output>(first, row);
#pragma unroll
    for (int i = 0; i < SplitSums::BATCH * 2; i++) {
      const int token = i / 2 * 8 + i % 2;
      const float4 v = sums.four[i / 2];
      const float lower = i % 2 ? v.y : v.x, higher = i % 2 ? v.w : v.z;
      if (token >= left) continue;
      if (WHOLE_PAIRS) Output::store_pair(start + token * p.y_stride, lower, higher);
      else p.store_singly<Output>(first + token, row, lower, higher);
    }
  }
};
