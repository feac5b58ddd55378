// The two warps that fill the ring: one copies x and w, the other prepares the scales.
#pragma once
#include "scale_chain.cuh"
#include "tile_ring.cuh"

// Run by one thread.
DEVICE void load_tiles(const Product& p, const Schedule& schedule, Ring ring, const TensorMap& x_map,
                       const TensorMap& w_map) {
  const int sharers = schedule.tiling.sharers, own_tokens = TOKENS / sharers * schedule.sharer;
  const u16 sharing_ranks = ((1 << sharers) - 1) << schedule.rank(schedule.split, 0);
  const u64 w_policy = eviction_policy(p.evict), x_policy = eviction_policy(false);
  const int k_begin = schedule.first_block * SCALE_BLOCK - p.k_offset;
  const int k_end = schedule.end_block * SCALE_BLOCK - p.k_offset;
  Tile tile = schedule.tile(schedule.first());

  tma::prefetch_map(x_map), tma::prefetch_map(w_map);
  if (p.mode < 0 && tile.token == 0)
    for (int k = k_begin; k < min(k_end, k_begin + p.prefetch_k); k += STAGE_K) tma::prefetch(w_map, k, tile.row);
  wait_for_previous_kernel();
  if (p.trigger == 1) let_next_kernel_start();

  for (int index = schedule.first(); schedule.has(index); tile = schedule.tile(index)) {
    index = schedule.next(index);
    for (int k = k_begin; k < k_end; k += STAGE_K, ring.advance()) {
      ring.wait_until_empty();
      barrier::arrive_expecting(ring.full(), STAGE_BYTES);
      tma::load(ring.w(), w_map, k, tile.row, ring.full(), w_policy);
#pragma unroll
      for (int slab = 0; slab < STAGE_K / 64; slab++) {
        const u32 to = ring.x() + slab * SLAB_BYTES + own_tokens * 128;
        const int column = k + slab * 64, token = tile.token + own_tokens;
        if (sharers > 1) tma::multicast(to, x_map, column, token, ring.full(), sharing_ranks);
        else tma::load(to, x_map, column, token, ring.full(), x_policy);
      }
      if (p.rolling && k + p.rolling < k_end && k + p.rolling >= k_begin + p.prefetch_k) tma::prefetch(w_map, k + p.rolling, tile.row);
      if (p.trigger > 1 && !schedule.has(index) && k_end - k <= p.trigger) let_next_kernel_start();
    }
    if (!schedule.has(index)) break;
  }
  let_next_kernel_start();
}

// Run by one warp. Lane i follows the scales of the tile's ith group of 16 rows.
DEVICE void load_scales(const Product& p, const Schedule& schedule, Ring ring) {
  const int lane = lane_index(), own_row = lane % (ROWS / 16) * 16;
  const Tile first = schedule.tile(schedule.first());
  for (int block = schedule.first_block; block < schedule.end_block; block += 8)
    prefetch_line(p.scales_of(first.row + own_row) + block * p.scale_k_stride);
  if (p.mode >= 0 && first.token == 0) {
    const int k_begin = schedule.first_block * SCALE_BLOCK - p.k_offset;
    p.prefetch_weights(first.row, ROWS, k_begin, min(k_begin + p.prefetch_k, schedule.end_block * SCALE_BLOCK), lane, 32);
  }
  wait_for_previous_kernel();
  if (schedule.first_block == schedule.end_block) return;

  for (int index = schedule.first(); schedule.has(index); index = schedule.next(index)) {
    const float* scales = p.scales_of(schedule.tile(index).row + own_row);
    float scale = load_float(scales + schedule.first_block * p.scale_k_stride);
    ScaleChain chain;
    for (int block = schedule.first_block; block < schedule.end_block; block++) {
      const ScaleStep step = chain.advance(scale);
      scale = load_float(scales + min(block + 1, schedule.end_block - 1) * p.scale_k_stride);
#pragma unroll
      for (int i = 0; i < STAGES_PER_BLOCK; i++, ring.advance()) {
        ring.wait_until_empty();
        if (i == 0 && lane < ROWS / 16)
          store_shared16(ring.steps() + lane * 16, __float_as_uint(step.carry),
                         E4m3<Activation>::factor(step.gain), __float_as_uint(step.unit), 0);
        __syncwarp();
        if (lane == 0) barrier::arrive(ring.full());
      }
    }
  }
}
