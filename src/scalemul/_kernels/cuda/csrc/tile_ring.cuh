// The tiled kernel's shared memory: a ring of stages between the loaders and the multipliers.
//
//   | stage 0: x, w | stage 1: x, w | ... | output staging | scale steps | barriers |
//
// A stage is full once its bytes have landed and its scale steps are written, and empty once every
// multiplying warp that the same loads feed has finished with it. tiles.py mirrors these sizes.
#pragma once
#include "scale_chain.cuh"
#include "tile_schedule.cuh"

constexpr int GROUPS = ROWS / 64;  // a warpgroup multiplies 64 rows, 16 to a warp
constexpr int MULTIPLIER_WARPS = GROUPS * 4, MULTIPLIER_THREADS = GROUPS * 128;
constexpr int STAGES_PER_BLOCK = SCALE_BLOCK / STAGE_K;
constexpr int SLAB_BYTES = TOKENS * 128;  // 64 columns of x: the width of the swizzle
constexpr int X_BYTES = STAGE_K / 64 * SLAB_BYTES, STAGE_BYTES = X_BYTES + ROWS * STAGE_K;
constexpr int STEPS_BYTES = MULTIPLIER_WARPS * ScaleStep::BYTES;
constexpr int STORE_BYTES = STORE_TOKENS * 128;

// Named barriers. Each warpgroup has one of the last two kinds.
constexpr int ALL_MULTIPLIERS = 1, OWN_GROUP = 2, OWN_TURN = OWN_GROUP + GROUPS;

struct Ring {
  u32 base, staging, steps, barriers;
  int stages, slot = 0;
  u32 lap = 0;  // parity of the number of times round

  DEVICE Ring(u32 base, const Tiling& tiling) : base(base), stages(tiling.stages) {
    staging = base + stages * STAGE_BYTES;
    steps = staging + (tiling.streamed ? GROUPS * STORE_BUFFERS * STORE_BYTES : 0);
    barriers = steps + stages * STEPS_BYTES;
  }

  DEVICE void init_barriers(int sharers) const {
    if (threadIdx.x >= stages) return;
    if (threadIdx.x == 0) barrier::init(delivered(), MULTIPLIER_WARPS);
    barrier::init(barriers + threadIdx.x * 16, 2);  // the tile loader and the scale loader
    barrier::init(barriers + threadIdx.x * 16 + 8, MULTIPLIER_WARPS * sharers);
    barrier::publish_init();
  }

  DEVICE u32 x() const { return base + slot * STAGE_BYTES; }
  DEVICE u32 w() const { return x() + X_BYTES; }
  DEVICE u32 step(int warp) const { return steps + slot * STEPS_BYTES + warp * ScaleStep::BYTES; }
  DEVICE u32 full() const { return barriers + slot * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 delivered() const { return barriers + stages * 16; }  // for GatheredEpilogue

  DEVICE void wait_until_full() const { barrier::wait(full(), lap); }
  DEVICE void wait_until_empty() const { barrier::wait(empty(), lap ^ 1); }  // passes on lap 0

  DEVICE void advance() {
    if (++slot == stages) slot = 0, lap ^= 1;
  }
};
