// The warps that fill the ring: one copies x and w, and others the scales. Their loops are kept
// short because they take issue slots from the warps that multiply.
#pragma once
#include "handover.cuh"
#include "tile_ring.cuh"

// The next kernel starts this far from the end of K, so that its prefetches follow our loads and do
// not compete with them.
constexpr int HANDOVER_K = 512;

// Run by one thread.
template <bool SHARED_X>
DEVICE void load_tiles(const Product& p, const Schedule& schedule, Ring ring,
                       const TensorMap& x_map, const TensorMap& w_map) {
  const int own_tokens = schedule.tiling.loaded_tokens / 2 * schedule.sharer;
  const int stage_bytes =
      schedule.tiling.loaded_tokens * X_BYTES * STAGE_K + ROWS * STAGE_ROW_BYTES;
  const u16 sharing_ranks = 0b11 << schedule.rank(schedule.split, 0);
  const u64 w_policy = eviction_policy(p.w_read_once);

  bool has_waited = IS_RAGGED_K;  // otherwise as late as can be, with the first loads worked out
  if (has_waited) wait_for_previous_kernel();
  schedule.for_each_tile([&](Tile tile) {
    const int k_begin = schedule.first_block * SCALE_BLOCK - p.k_offset;
    const int k_end = k_begin + schedule.blocks * SCALE_BLOCK;
#pragma unroll 1
    for (int k = k_begin; k < k_end; k += STAGE_K, ring.advance()) {
      ring.wait_until_empty();
      barrier::arrive_expecting(ring.full(), stage_bytes);
      const int byte = k >> W_PER_BYTE - 1;
      if (!has_waited) wait_for_previous_kernel(), barrier::arrive(ring.started());
      has_waited = true;
      if (W_IS_TILED) tma::load_tiled(ring.w(), w_map, byte, tile.row, ring.full(), w_policy);
      else tma::load(ring.w(), w_map, byte, tile.row, ring.full(), w_policy);
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) {
        const u32 to = ring.x() + slab * SLAB_BYTES + own_tokens * 128;
        const int column = k + slab * SLAB_K, token = tile.token + own_tokens;
        if (SHARED_X) tma::multicast(to, x_map, column, token, ring.full(), sharing_ranks);
        else tma::load(to, x_map, column, token, ring.full());
      }
      if (k >= k_end - HANDOVER_K) let_next_kernel_start();
    }
  });
  if (SHARED_X) ring.wait_for_releases();
}

// Once the previous kernel has ended, a prefetch holds up the first stages. It then pays only for
// the start of long rows, which comes while TMA fetches its maps.
constexpr int LONG_ROW_BYTES = 2048, ROW_START_BYTES = 256;

// After an ordinary kernel it has at once, but word of that takes a moment.
DEVICE bool has_started(const Ring& ring) {
  if (!barrier::test(ring.started(), 0)) __nanosleep(100);
  return barrier::test(ring.started(), 0);
}

// These are run by one warp, before the previous kernel has ended. A grouped product does not
// know its first tile by then.
DEVICE void prefetch_first_weights(const Product& p, const Schedule& schedule, const Ring& ring) {
  const Tile tile = schedule.first_tile;
  const int lane = lane_index();
  if (IS_GROUPED || tile.token > 0) return;
  if (lane < ROWS / 16) p.prefetch_bias(tile.row + lane * 16);
  const int from = (schedule.first_block * SCALE_BLOCK - p.k_offset) / W_PER_BYTE;
  const int length = schedule.blocks * SCALE_BLOCK / W_PER_BYTE;
  const int to = from + min(p.prefetch_k, length);
  const int start = length >= LONG_ROW_BYTES ? ROW_START_BYTES : 0;
#pragma unroll 1
  for (int begin = from, end = from + start;; begin = end, end = to) {
    p.prefetch_weights(tile.row, ROWS, begin, min(end, to), lane, 32);
    if (end >= to || has_started(ring)) break;
  }
}

// With its FP32 scales, each of which `scale_rows` rows share.
DEVICE void prefetch_first_tile(const Product& p, const Schedule& schedule, const Ring& ring,
                                int scale_rows) {
  constexpr int PER_SECTOR = 8;  // scales in the least that L2 fetches
  if (IS_GROUPED || IS_RAGGED_K) return;
  const Tile tile = schedule.first_tile;
  const int lane = lane_index(), rows = scale_rows == 1 ? ROWS : 2;
  const int sectors = p.w_scales.k_stride ? ceil_div(schedule.blocks, PER_SECTOR) : 1;
#pragma unroll 1
  for (int i = lane; i < rows * min(sectors, scale_rows == 1 ? 2 : 64); i += 32) {
    const int row = scale_rows == 1 ? i % rows : i % 2 * (ROWS - 1);
    prefetch_line(p.w_scales.of(tile.row + row, schedule.first_block + i / rows * PER_SECTOR));
  }
  prefetch_first_weights(p, schedule, ring);
}

// The two operands, as a ScaleCopier sees them in a tile's part of the product.
struct OfTokens {
  static constexpr bool IS_IN_ORDER = !IS_GATHERED;
  static DEVICE const Scales& scales(const Product& p) { return p.x_scales; }
  static DEVICE int first(Tile tile) { return tile.token; }
  static DEVICE const float* of(const Product& p, Tile tile, int nth, int block) {
    return p.x_scales.of(IS_GATHERED ? p.source_of(nth) : tile.token + nth, block);
  }
};

struct OfWeights {
  static constexpr bool IS_IN_ORDER = !GATE_SIDE;
  static DEVICE const Scales& scales(const Product& p) { return p.w_scales; }
  static DEVICE int first(Tile tile) { return tile.row; }
  static DEVICE const float* of(const Product& p, Tile tile, int nth, int block) {
    return p.w_scales.of(tile.row + nth, block);
  }
};

struct NoRider {
  static constexpr bool NEEDS_ALL_LANES = false;
  NoRider() = default;
  DEVICE NoRider(const Product&, int) {}
  DEVICE void start(Tile) {}
  DEVICE void copy(const Ring&) {}
};

// Copies COUNT scales into each stage, at `offset` among its scales: those of every STEP-th row of
// a tile, and of the block AHEAD of the stage's if there is one. Run by one warp, which also
// makes the Rider's copies.
template <class Side, int COUNT, int STEP = 1, int AHEAD = 0, class Rider = NoRider>
struct ScaleCopier {
  static constexpr int LANES = COUNT < 32 && !Rider::NEEDS_ALL_LANES ? COUNT : 32;

  const Product& p;
  const Schedule& schedule;
  Ring ring;
  const int offset;
  Rider rider;

  DEVICE void run() {
    if (lane_index() >= LANES) return;
    p.wait_for_routing();
    Listener listener;
    schedule.for_each_tile([&](Tile tile) {
      const auto& own = part_for(p, tile);
      rider.start(tile);
      listener.wait_for(p, tile);
      const bool is_wide = COUNT >= 128 && lie_in_fours(Side::scales(own), Side::first(tile));
      if (is_wide) copy_tile<4>(own, tile);
      else copy_tile<1>(own, tile);
    });
    wait_for_copies();
  }

  // As quantize lays them out.
  DEVICE bool lie_in_fours(const Scales& scales, int row) const {
    return Side::IS_IN_ORDER && STEP == 1 && scales.row_stride == 1 && scales.row_shift == 0 &&
           row + COUNT <= scales.rows && ((u64)scales.of(row) | scales.k_stride * 4) % 16 == 0;
  }

  template <int WIDTH>
  DEVICE void copy_tile(const Product& part, Tile tile) {
    constexpr int SPAN = 32 * WIDTH, COPIES = (COUNT + SPAN - 1) / SPAN;
    const int own = lane_index() * WIDTH;
    const int block = schedule.first_block + min(AHEAD, schedule.blocks - 1);
    const float* from[COPIES + !COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++)
      from[i] = WIDTH > 1 && i ? from[0] + i * SPAN  // which costs no register
                               : Side::of(part, tile, (i * SPAN + own) * STEP, block);
#pragma unroll 1
    for (int left = schedule.blocks; left > 0; left--) {
#pragma unroll
      for (int stage = 0; stage < STAGES_PER_BLOCK; stage++, ring.advance()) {
        ring.wait_until_empty();
#pragma unroll
        for (int i = 0; i < COPIES * (stage == 0); i++) {
          const u32 to = ring.scales() + offset + (i * SPAN + own) * 4;
          if (i * SPAN + LANES * WIDTH > COUNT && i * SPAN + own >= COUNT) break;
          copy_to_shared<WIDTH>(to, from[i]);
        }
        rider.copy(ring);
        barrier::arrive_after_copies(ring.full());
      }
      const i64 step = AHEAD && left <= AHEAD + 1 ? 0 : Side::scales(p).k_stride;
#pragma unroll
      for (int i = 0; i < COPIES; i++)
        from[i] = WIDTH > 1 && i ? from[0] + i * SPAN : from[i] + step;
    }
  }
};
