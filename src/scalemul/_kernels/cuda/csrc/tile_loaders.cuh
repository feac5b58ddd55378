// The two warps that fill the ring: one copies x and w, the other prepares the scales. Their loops
// are kept short because they take issue slots from the warps that multiply.
#pragma once
#include "tile_ring.cuh"

// The next kernel starts this far from the end of K, so that its prefetches follow our loads and do
// not compete with them.
constexpr int HANDOVER_K = 512;

// Run by one thread.
template <bool SHARED_X>
DEVICE void load_tiles(const Product& p, const Schedule& schedule, Ring ring,
                       const TensorMap& x_map, const TensorMap& w_map) {
  const int own_tokens = schedule.tiling.loaded_tokens / 2 * schedule.sharer;
  const int stage_bytes = (schedule.tiling.loaded_tokens * 2 + ROWS) * STAGE_K;
  const u16 sharing_ranks = 0b11 << schedule.rank(schedule.split, 0);
  const u64 w_policy = eviction_policy(p.w_read_once);
  const int k_begin = schedule.first_block * SCALE_BLOCK - p.k_offset;
  const int k_end = k_begin + schedule.blocks * SCALE_BLOCK;

  wait_for_previous_kernel();
  schedule.for_each_tile([&](Tile tile) {
#pragma unroll 1
    for (int k = k_begin; k < k_end; k += STAGE_K, ring.advance()) {
      if (k >= k_end - HANDOVER_K) let_next_kernel_start();
      ring.wait_until_empty();
      barrier::arrive_expecting(ring.full(), stage_bytes);
      tma::load(ring.w(), w_map, k, tile.row, ring.full(), w_policy);
#pragma unroll
      for (int slab = 0; slab < STAGE_K / 64; slab++) {
        const u32 to = ring.x() + slab * SLAB_BYTES + own_tokens * 128;
        const int column = k + slab * 64, token = tile.token + own_tokens;
        if (SHARED_X) tma::multicast(to, x_map, column, token, ring.full(), sharing_ranks);
        else tma::load(to, x_map, column, token, ring.full());
      }
    }
  });
}

// Run by one warp, before the previous kernel has ended.
DEVICE void prefetch_first_tile(const Product& p, const Schedule& schedule) {
  constexpr int PER_SECTOR = 8;  // scales in the least that L2 fetches
  const Tile tile = schedule.first_tile;
  const float* scales = p.scales_of(tile.row + lane_index() % 2 * (ROWS - 1));
#pragma unroll 1
  for (int i = lane_index() / 2 * PER_SECTOR; i < schedule.blocks; i += 16 * PER_SECTOR)
    prefetch_line(scales + (schedule.first_block + i) * p.scale_k_stride);
  if (tile.token > 0) return;
  if (lane_index() < ROWS / 16) p.prefetch_bias(tile.row + lane_index() * 16);
  const int from = schedule.first_block * SCALE_BLOCK - p.k_offset;
  const int to = from + min(p.prefetch_k, schedule.blocks * SCALE_BLOCK);
  p.prefetch_weights(tile.row, ROWS, from, to, lane_index(), 32);
}

// Run by one warp. Lane i follows the scales of multiplying warp i's 16 rows.
DEVICE void load_scales(const Product& p, const Schedule& schedule, Ring ring) {
  const int lane = lane_index(), warp = lane % MULTIPLIER_WARPS;
  prefetch_first_tile(p, schedule);
  wait_for_previous_kernel();
  schedule.for_each_tile([&](Tile tile) {
    const float* at = p.scales_of(tile.row + warp * 16) + schedule.first_block * p.scale_k_stride;
    ScaleChain chain(load_float(at));
    float next = schedule.blocks > 1 ? load_float(at += p.scale_k_stride) : 0;
#pragma unroll 1
    for (int left = schedule.blocks; left > 0; left--) {
      const ScaleStep step = chain.advance(next);
      if (left > 2) next = load_float(at += p.scale_k_stride);
#pragma unroll
      for (int stage = 0; stage < STAGES_PER_BLOCK; stage++, ring.advance()) {
        ring.wait_until_empty();
        if (stage == 0 && lane == warp) step.store(ring.step(warp));
        __syncwarp();
        if (lane == 0) barrier::arrive(ring.full());
      }
    }
  });
}
