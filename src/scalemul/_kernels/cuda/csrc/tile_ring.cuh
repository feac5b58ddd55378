// The tiled kernels' shared memory: a ring of stages between the loaders and the multipliers.
//
//   | stage 0: x, w | stage 1: x, w | ... | output staging | factors | stages' scales | barriers |
//
// A grouped product's queue of tiles comes after that. Each team of a block has all of it.
//
// A stage is full once its bytes and scales have landed, and empty once every multiplying warp that
// the same loads feed has finished with it. config.cuh gives the sizes; see tile_memory.py.
#pragma once
#include "hopper.cuh"
#include "tile_schedule.cuh"

constexpr int MULTIPLIER_WARPS = GROUPS * 4, MULTIPLIER_THREADS = GROUPS * 128;
constexpr int STAGES_PER_BLOCK = SCALE_BLOCK / STAGE_K;
constexpr int SLAB_BYTES = TOKENS * 128;  // x lies in slabs as wide as the swizzle
constexpr int SLAB_K = 128 / X_BYTES;
constexpr int SLABS = STAGE_K / SLAB_K, STAGE_X_BYTES = SLABS * SLAB_BYTES;
constexpr int STAGE_ROW_BYTES = STAGE_K / W_PER_BYTE;
constexpr int STAGE_BYTES = STAGE_X_BYTES + ROWS * STAGE_ROW_BYTES;

// Named barriers. Each warpgroup has one of the last two kinds.
constexpr int ALL_MULTIPLIERS = 1, OWN_GROUP = 2, OWN_TURN = OWN_GROUP + GROUPS;

struct Ring {
  u32 base, staging, first_scales, barriers;
  int stages, slot = 0;
  u32 lap = 0;  // parity of the number of times round

  DEVICE Ring(u32 base, const Tiling& tiling) : base(base), stages(tiling.stages) {
    staging = base + stages * STAGE_BYTES;
    first_scales = staging + (tiling.streamed ? STAGING_BYTES : 0) + FACTOR_BYTES;
    barriers = first_scales + stages * SCALE_BYTES;
  }

  // Run by one lane of each multiplying warp. Shared among a warp's lanes, the barriers would be
  // set one after another. `scale_loaders` is how many threads arrive with a stage's scales.
  DEVICE void init_barriers(int warp, int sharers, int scale_loaders) const {
    constexpr int MULTIPLIERS = MULTIPLIER_WARPS * barrier::WARP_ARRIVALS;
#pragma unroll
    for (int first = 0; first < MAX_STAGES; first += MULTIPLIER_WARPS) {
      if (first + warp >= stages) break;
      barrier::init(barriers + (first + warp) * 16, 1 + scale_loaders);
      barrier::init(barriers + (first + warp) * 16 + 8, MULTIPLIERS * sharers);
    }
    if (warp == MULTIPLIER_WARPS - 1) {
      barrier::init(delivered(), MULTIPLIER_WARPS);
      if (!IS_GROUPED) barrier::init(started(), 1);
      if (FACTOR_BYTES) barrier::init(ready(), 32), barrier::init(done(), MULTIPLIERS);
    }
    barrier::publish_init();
  }

  DEVICE u32 x() const { return base + slot * STAGE_BYTES; }
  DEVICE u32 w() const { return x() + STAGE_X_BYTES; }
  DEVICE u32 scales() const { return first_scales + slot * SCALE_BYTES; }
  DEVICE u32 full() const { return barriers + slot * 16; }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE u32 delivered() const { return barriers + stages * 16; }  // for SplitSums
  DEVICE u32 factors() const { return first_scales - FACTOR_BYTES; }  // these three for tiled8.cu
  DEVICE u32 ready() const { return delivered() + 8; }
  DEVICE u32 done() const { return delivered() + 16; }
  DEVICE u32 started() const { return delivered() + 24; }  // the previous kernel has ended
  DEVICE TileQueue queue() const { return {delivered() + 32}; }

  DEVICE void wait_until_full() const { barrier::wait(full(), lap); }
  DEVICE void wait_until_empty() const { barrier::wait(empty(), lap ^ 1); }  // passes on lap 0

  DEVICE void advance() {
    if (++slot == stages) slot = 0, lap ^= 1;
  }

  // A block must not leave while the other sharer's are on their way to it.
  DEVICE void wait_for_releases() {
#pragma unroll 1
    for (int i = 0; i < stages; i++, advance()) wait_until_empty();
  }
};

// A multiplying thread's place in its team, and its end of the ring.
struct Consumer {
  const Schedule& schedule;
  Ring ring;
  int group, warp, lane;  // the warp counts within its group
  u32 to_sharer;          // from this block's shared memory to that of sharer `lane`

  DEVICE Consumer(const Schedule& schedule, Ring ring, int team_warp)
      : schedule(schedule), ring(ring), group(team_warp / 4), warp(team_warp % 4),
        lane(lane_index()) {
    const int sharer = schedule.rank(schedule.split, min(lane, schedule.tiling.sharers - 1));
    to_sharer = cluster::address_in(sharer, ring.base) - ring.base;
    if (group == GROUPS - 1) pass_turn();
  }

  // Left alone, the groups fall into step and leave the tensor cores idle all at once.
  DEVICE void wait_for_turn() const {
    if (TAKE_TURNS) sync_threads(OWN_TURN + group, 256);
  }
  DEVICE void pass_turn() const {
    if (TAKE_TURNS) signal_threads(OWN_TURN + (group + 1) % GROUPS, 256);
  }

  // wgmma reads through another proxy than the one that threads copy by.
  static DEVICE void begin_multiplying() {
#if IS_GROUPED
    if (X_IS_COPIED) tma::publish_shared();
#endif
    wgmma::begin();
  }

  DEVICE void release(u32 empty) const {
#if IS_GROUPED
    if (SHARERS == 1) return barrier::arrive_for_warp(empty);
#endif
    if (FOR_RACECHECK) {
      barrier::arrive(empty);
      const int other = schedule.rank(schedule.split, 1 - schedule.sharer);
      if (schedule.tiling.sharers > 1)
        barrier::arrive_in_cluster(cluster::address_in(other, empty));
      return;
    }
    __syncwarp();
    if (lane < schedule.tiling.sharers) barrier::arrive_in_cluster(empty + to_sharer);
  }
};
