// Two ways for a tile to leave. The accumulators hold y transposed, so both go through shared memory.
#pragma once
#include "tile_multiplier.cuh"

// For aligned 16-bit outputs. Each warpgroup stages STORE_TOKENS x 64 outputs at a time for TMA, and
// goes on to its next tile while they drain.
struct StreamedEpilogue {
  const Product& p;
  const TensorMap& y_map;
  int buffer = 0;

  template <class Output>
  DEVICE void store(const Multiplier& self, const Accumulators& acc, Tile tile) {
    const bool leader = self.warp == 0 && self.lane == 0;
    const int own_token = self.lane / 16 * 8 + self.lane % 8, own_chunk = self.warp * 2 + self.lane / 8 % 2;
    const u32 own_offset = own_token * 128 + (own_chunk ^ self.lane % 8) * 16;
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++) {
      const float bias[2] = {p.bias_of(tile.row + self.row(r)), p.bias_of(tile.row + self.row(r) + 8)};
#pragma unroll
      for (int first = 0; first < TOKENS; first += STORE_TOKENS) {
        const u32 staging = self.ring.staging + (self.group * STORE_BUFFERS + buffer) * STORE_BYTES;
        buffer = buffer + 1 == STORE_BUFFERS ? 0 : buffer + 1;
        if (leader) tma::wait_for_stores<STORE_BUFFERS - 1>();
        sync_threads(OWN_GROUP + self.group, 128);
#pragma unroll
        for (int token = 0; token < STORE_TOKENS; token += 16) {
          u32 pairs[4];
#pragma unroll
          for (int i = 0; i < 4; i++) {
            const float* v = acc.value[r] + (first + token) / 2 + i * 2;
            pairs[i] = Output::pack(v[0] * acc.unit[r] + bias[i % 2], v[1] * acc.unit[r] + bias[i % 2]);
          }
          store_transposed(staging + token * 128 + own_offset, pairs);
        }
        tma::publish_shared();
        sync_threads(OWN_GROUP + self.group, 128);
        if (leader) tma::store(y_map, tile.row + self.group_row(r), tile.token + first, staging);
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const { tma::wait_for_stores<0>(); }
};

// For split K and for any output. Each block lays its FP32 sums over the spent ring, then adds up
// its share of the tokens from every block of the split, in order of K.
struct GatheredEpilogue {
  static constexpr int PITCH = (ROWS + 4) * 4;  // the padding spreads a quad's tokens over the banks
  static constexpr int THREADS_PER_TOKEN = ROWS / 4, TOKENS_PER_PASS = MULTIPLIER_THREADS / THREADS_PER_TOKEN;

  const Product& p;

  DEVICE void store(const Multiplier& self, const Accumulators& acc, Tile tile) const {
    const int splits = self.schedule.tiling.splits;
    const float4 bias = p.bias4_of(tile.row + threadIdx.x % THREADS_PER_TOKEN * 4);
    sync_threads(ALL_MULTIPLIERS, MULTIPLIER_THREADS);
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++) {
      const u32 own = self.ring.base + self.lane % 4 * 2 * PITCH + self.row(r) * 4;
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i++)
        store_shared_float(own + (i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 32, acc.value[r][i] * acc.unit[r]);
    }
    if (splits > 1) cluster::sync();
    else sync_threads(ALL_MULTIPLIERS, MULTIPLIER_THREADS);

    if (splits <= 2) gather<2>(self, tile, bias);
    else if (splits <= 4) gather<4>(self, tile, bias);
    else gather<8>(self, tile, bias);
  }

  // A load from another block is slow to return, so eight are kept in flight.
  template <int MAX_SPLITS>
  DEVICE void gather(const Multiplier& self, Tile tile, float4 bias) const {
    constexpr int BATCH = 8 / MAX_SPLITS;
    const Schedule& schedule = self.schedule;
    const int splits = schedule.tiling.splits, stride = splits * TOKENS_PER_PASS;
    const int row = threadIdx.x % THREADS_PER_TOKEN * 4, tokens = min(TOKENS, p.m - tile.token);
    int token = threadIdx.x / THREADS_PER_TOKEN * splits + schedule.split;
#pragma unroll 1
    for (; token < tokens; token += BATCH * stride) {
      float4 parts[BATCH][MAX_SPLITS] = {};
#pragma unroll
      for (int i = 0; i < BATCH * MAX_SPLITS; i++) {
        const int t = token + i / MAX_SPLITS * stride, split = i % MAX_SPLITS;
        const u32 at = cluster::address_in(schedule.rank(split, schedule.sharer), self.ring.base + t * PITCH + row * 4);
        if (t < tokens && split < splits) parts[i / MAX_SPLITS][split] = cluster::load(at);
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        float4 total = parts[i][0];
#pragma unroll
        for (int split = 1; split < MAX_SPLITS; split++) total = total + parts[i][split];
        if (token + i * stride < tokens) p.store4<Output>(tile.token + token + i * stride, tile.row + row, total + bias);
      }
    }
  }
};
