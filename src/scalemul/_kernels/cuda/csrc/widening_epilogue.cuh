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
  static constexpr int FOURS = TOKENS / 8;
  static constexpr int BATCH = FOURS < 8 ? FOURS / 2 : 4;  // to hide shared memory's latency

  // Rounded once, as the streamed ones are.
  struct Biased {
    static constexpr int FOURS = GatheredEpilogue::FOURS;
    float v[FOURS * 4];

    DEVICE Biased(const Accumulators<TOKENS>& acc, float2 bias) {
#pragma unroll
      for (int i = 0; i < FOURS * 4; i++)
        v[i] = fmaf(acc.value[i], acc.unit[i / 2 % 2], i / 2 % 2 ? bias.y : bias.x);
      wgmma::pin(v);
    }

    static DEVICE u32 place(u32 own, int) { return own; }

    DEVICE float4 worth(int four) const {
      return make_float4(v[four * 4], v[four * 4 + 1], v[four * 4 + 2], v[four * 4 + 3]);
    }
  };

  const Product& p;
  const Consumer& self;
  const Tile tile;

  // A thread holds rows 8 apart. Before storing it trades one with the next quad, for a pair that
  // are neighbours in y.
  const bool odd_quad = self.lane / 4 % 2;
  const int lower_row = tile.row + own_row(self), row = lower_row + odd_quad * 7;

  // Of a split K, only the first part gets the bias.
  template <class Output>
  DEVICE void store(const Accumulators<TOKENS>& acc) const {
    SplitSums::leave_ring(self);
    const SplitSums sums{self};
    float2 bias = {};
    if (self.schedule.split == 0 && p.bias_type != NO_BIAS)
      bias = make_float2(p.bias_of(lower_row), p.bias_of(lower_row + 8));
    sums.send(Biased(acc, bias));

    const bool is_plain = sizeof(typename Output::Bits) == 2 && p.has_whole_pair(row);
    const int end = min(tile.token + sums.end * 8, p.m);
    int token = tile.token + sums.begin * 8 + self.lane % 4 * 2;
    auto* to = p.at<Output>(token, row);
    sums.wait_for_all();
#pragma unroll 1
    for (int first = sums.begin; first < sums.end; first += BATCH) {
      u32 at[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) at[i] = sums.slot_of(first + i) + sums.own;
      Fours<BATCH> batch = sums.total(at);
#pragma unroll
      for (float4& four : batch.four) four = trade_rows(four);
      if (is_plain) write_pairs<Output>(batch, to, end - token);
      else write_any<Output>(batch, token, end);
      token += BATCH * 8, to += BATCH * 8 * p.y_stride;
    }
  }

  // (x, y) are two tokens of the lower row, and (z, w) of the higher.
  DEVICE float4 trade_rows(float4 v) const {
    const float a = __shfl_xor_sync(~0u, odd_quad ? v.x : v.z, 4);
    const float b = __shfl_xor_sync(~0u, odd_quad ? v.y : v.w, 4);
    return odd_quad ? make_float4(a, b, v.z, v.w) : make_float4(v.x, v.y, a, b);
  }

  // Those among the `left` tokens from this thread's first on.
  template <class Output>
  DEVICE void write_pairs(const Fours<BATCH>& batch, typename Output::Bits* to, int left) const {
    if constexpr (sizeof(*to) == 2) {
#pragma unroll
      for (int i = 0; i < BATCH; i++, to += 8 * p.y_stride) {
        const float4 v = batch.four[i];
        store_if(i * 8 < left, to, Output::pack(v.x, v.z));
        store_if(i * 8 + 1 < left, to + p.y_stride, Output::pack(v.y, v.w));
      }
    }
  }

  template <class Output>
  DEVICE void write_any(const Fours<BATCH>& batch, int token, int end) const {
#pragma unroll
    for (int i = 0; i < BATCH; i++, token += 8) {
      const float4 v = batch.four[i];
      if (token < end) p.store_two<Output>(token, row, v.x, v.z);
      if (token + 1 < end) p.store_two<Output>(token + 1, row, v.y, v.w);
    }
  }
};
