// Two ways for a tile to leave. The accumulators hold y transposed.
#pragma once
#include "tile_multiplier.cuh"

// For aligned 16-bit outputs. Each warpgroup stages STORE_TOKENS x 64 outputs at a time for TMA,
// and goes on to its next tile while they drain.
struct StreamedEpilogue {
  const Product& p;
  const TensorMap& y_map;
  int buffer = 0;

  template <class Output>
  DEVICE void store(const Multiplier& self, const Accumulators& acc, Tile tile) {
    const bool leader = self.warp == 0 && self.lane == 0;
    const int own_token = self.lane / 16 * 8 + self.lane % 8;
    const int own_chunk = self.warp * 2 + self.lane / 8 % 2;
    const u32 own = own_token * 128 + (own_chunk ^ self.lane % 8) * 16;
    const float bias[2] = {p.bias_of(tile.row + self.row()), p.bias_of(tile.row + self.row() + 8)};
#pragma unroll
    for (int first = 0; first < TOKENS; first += STORE_TOKENS) {
      const u32 staging = self.ring.staging + (self.group * STORE_BUFFERS + buffer) * STORE_BYTES;
      buffer = buffer + 1 == STORE_BUFFERS ? 0 : buffer + 1;
#pragma unroll
      for (int token = 0; token < STORE_TOKENS; token += 16) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* v = acc.value + (first + token) / 2 + i * 2;
          pairs[i] = Output::pack(v[0] * acc.unit + bias[i % 2], v[1] * acc.unit + bias[i % 2]);
        }
        store_transposed(staging + token * 128 + own, pairs);
      }
      tma::publish_shared();
      // The one barrier says both that this buffer is written and that the next is free.
      if (leader) tma::wait_for_stores<STORE_BUFFERS - 2>();
      sync_threads(OWN_GROUP + self.group, 128);
      if (leader) tma::store(y_map, tile.row + self.group * 64, tile.token + first, staging);
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const { tma::wait_for_stores<0>(); }
};

// For split K and for any output. The tile's octets (groups of 8 tokens) are dealt out in turn to
// the blocks of the split. Each thread sends its FP32 sums to the same thread of the octet's owner,
// into an inbox that lies over the spent ring, and the owner adds them up in order of K.
//
//   inbox:  | first octet from split 0 | from split 1 | ... | second octet from split 0 | ...
struct GatheredEpilogue {
  static constexpr int OCTETS = TOKENS / 8, OCTET_BYTES = MULTIPLIER_THREADS * 16;
  static constexpr int BATCH = 4;  // octets summed together, to hide shared memory's latency

  const Product& p;
  const Multiplier& self;
  const Tile tile;
  const int splits = self.schedule.tiling.splits, split = self.schedule.split;
  const int tokens = min(TOKENS, p.m - tile.token);
  const int owned = u32(ceil_div(tokens, 8) + splits - 1 - split) / splits;
  const u32 inbox = self.ring.base + threadIdx.x * 16, delivered = self.ring.delivered();

  // A thread holds rows 8 apart. Before storing it trades one with the next quad, for a pair that
  // are neighbours in y.
  const bool odd_quad = self.lane / 4 % 2;
  const int row = tile.row + self.row() + odd_quad * 7;

  DEVICE void store(const Accumulators& acc) const {
    const float2 bias = p.bias_pair(row);
    if (self.lane == 0) barrier::arrive_expecting(delivered, owned * (splits - 1) * 32 * 16);
    // Every ring must be spent before it is written over.
    if (gridDim.y > 1) cluster::meet();
    else sync_threads(ALL_MULTIPLIERS, MULTIPLIER_THREADS);
    deal(acc);
    barrier::wait(delivered, 0);
#pragma unroll 1
    for (int first = 0; first < owned; first += BATCH) {
      float4 sums[BATCH] = {};
#pragma unroll 2
      for (int from = 0; from < splits; from++)
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          const int slot = min(first + i, owned - 1) * splits + from;
          sums[i] = sums[i] + load_shared16(inbox + slot * OCTET_BYTES);
        }
#pragma unroll
      for (float4& v : sums) v = trade_rows(v) + make_float4(bias.x, bias.x, bias.y, bias.y);
      const int token = (first * splits + split) * 8 + self.lane % 4 * 2;
      if (p.has_whole_pair(row)) write<true>(sums, token);
      else write<false>(sums, token);
    }
  }

  DEVICE void deal(const Accumulators& acc) const {
    u32 to = inbox + split * OCTET_BYTES;
#pragma unroll
    for (int octet = 0, owner = 0; octet < OCTETS; octet++) {
      const float4 sums = acc.worth(octet);
      const int rank = self.schedule.rank(owner, self.schedule.sharer);
      if (owner == split) store_shared16(to, sums);
      else if (octet * 8 < tokens) cluster::send(rank, to, sums, delivered);
      if (++owner == splits) owner = 0, to += splits * OCTET_BYTES;
    }
  }

  // (x, y) are two tokens of the lower row, and (z, w) of the higher.
  DEVICE float4 trade_rows(float4 v) const {
    const float a = __shfl_xor_sync(~0u, odd_quad ? v.x : v.z, 4);
    const float b = __shfl_xor_sync(~0u, odd_quad ? v.y : v.w, 4);
    return odd_quad ? make_float4(a, b, v.z, v.w) : make_float4(v.x, v.y, a, b);
  }

  // `first` is this thread's first token within the tile.
  template <bool WHOLE_PAIRS>
  DEVICE void write(const float4 (&sums)[BATCH], int first) const {
#pragma unroll
    for (int i = 0; i < BATCH * 2; i++) {
      const int token = first + i / 2 * splits * 8 + i % 2;
      const float4 v = sums[i / 2];
      const float lower = i % 2 ? v.y : v.x, higher = i % 2 ? v.w : v.z;
      if (token >= tokens) continue;
      if (WHOLE_PAIRS) Output::store_pair(p.at<Output>(tile.token + token, row), lower, higher);
      else p.store_singly<Output>(tile.token + token, row, lower, higher);
    }
  }
};
