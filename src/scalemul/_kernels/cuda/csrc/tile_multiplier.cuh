// The warpgroups that empty the ring: widen a block of weights into registers, multiply, repeat.
//
// While wgmma runs at full rate, the other warps of its scheduler get one issue slot in four, and
// any more comes out of wgmma's time. So every instruction in this loop counts.
#pragma once
#include "tile_ring.cuh"

// A thread's part of the tile. Element i belongs to row Multiplier::row() + i / 2 % 2 * 8 and to
// token i / 4 * 8 + lane % 4 * 2 + i % 2, and is worth value * unit.
struct Accumulators {
  static constexpr int COUNT = TOKENS / 2;
  float value[COUNT];
  float unit;

  // The four elements that belong to the tile's `octet`th group of 8 tokens.
  DEVICE float4 worth(int octet) const {
    const float* v = value + octet * 4;
    return make_float4(v[0] * unit, v[1] * unit, v[2] * unit, v[3] * unit);
  }
};

struct Multiplier {
  static constexpr int STEPS = SCALE_BLOCK / 16, STAGE_STEPS = STAGE_K / 16;  // one wgmma each
  static_assert(!READ_AHEAD || STAGES_PER_BLOCK == 1, "two blocks would hold up most of the ring");

  // A thread's share of one scale block's weights: first as codes, then widened in place.
  struct Block {
    u32 weights[STEPS][4];
    ScaleStep scale;
  };

  const Schedule& schedule;
  Ring ring;
  int group, warp, lane;  // the warp counts within its group
  u32 to_sharer;          // from this block's shared memory to that of sharer `lane`

  DEVICE Multiplier(const Schedule& schedule, Ring ring, int block_warp)
      : schedule(schedule), ring(ring), group(block_warp / 4), warp(block_warp % 4),
        lane(lane_index()) {
    const int sharer = schedule.rank(schedule.split, min(lane, schedule.tiling.sharers - 1));
    to_sharer = cluster::address_in(sharer, ring.base) - ring.base;
    if (group == GROUPS - 1) pass_turn();
  }

  DEVICE int row() const { return group * 64 + warp * 16 + lane / 4; }

  // Left alone, the groups fall into step and leave the tensor cores idle while all of them widen.
  DEVICE void wait_for_turn() const {
    if (TAKE_TURNS) sync_threads(OWN_TURN + group, 256);
  }
  DEVICE void pass_turn() const {
    if (TAKE_TURNS) signal_threads(OWN_TURN + (group + 1) % GROUPS, 256);
  }

  // wgmma wants codes 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16 in lane t of a quad, so a lane
  // reads the two words that hold them. `stage` counts within the scale block.
  DEVICE void read(Block& into, int stage) const {
    if (stage == 0) into.scale = ScaleStep::load(ring.step(group * 4 + warp));
    const int swizzle = STAGE_K == 128 ? lane / 4 : lane / 8;
    const u32 own = ring.w() + (row() * STAGE_K + swizzle * 16 + lane % 4 / 2 * 4);
#pragma unroll
    for (int i = 0; i < STAGE_STEPS * 4; i++) {
      const u32 at = (own ^ i / 4 * 16) + i % 2 * 8 * STAGE_K + i / 2 % 2 * 8;
      into.weights[stage * STAGE_STEPS + i / 4][i % 4] = load_shared4(at);
    }
  }

  DEVICE void widen(Block& block, int stage) const {
#pragma unroll
    for (int i = 0; i < STAGE_STEPS * 4; i++) {
      u32& pair = block.weights[stage * STAGE_STEPS + i / 4][i % 4];
      pair = Codes::widen(pair, Codes::selectors(lane % 2 * 2), Codes::REBIAS);
    }
  }

  DEVICE void start(Accumulators& acc, Block& block, const u32 (&x)[STAGES_PER_BLOCK]) const {
#pragma unroll
    for (float& value : acc.value) value *= block.scale.carry;
    acc.unit = block.scale.unit;
    wgmma::pin(block.weights), wgmma::pin(acc.value);
    wait_for_turn();
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const int inside = step % STAGE_STEPS, offset = inside / 4 * SLAB_BYTES + inside % 4 * 32;
      WGMMA(acc.value, block.weights[step], wgmma::descriptor(x[step / STAGE_STEPS]) + offset / 16);
      if (inside == STAGE_STEPS - 1) wgmma::commit();
    }
    pass_turn();
  }

  DEVICE void release(u32 empty) const {
    if (lane < schedule.tiling.sharers) barrier::arrive_in_cluster(empty + to_sharer);
  }

  DEVICE void finish(Accumulators& acc, const u32 (&empty)[STAGES_PER_BLOCK]) const {
    if (STAGES_PER_BLOCK == 2) wgmma::wait<1>(), release(empty[0]);
    wgmma::wait<0>(), release(empty[STAGES_PER_BLOCK - 1]);
    wgmma::pin(acc.value);
  }

  // Multiplies one run of the scale chain, and counts its blocks off `left`.
  DEVICE void multiply_run(Accumulators& acc, int& left) {
    Block block, next;
    u32 x[STAGES_PER_BLOCK], empty[STAGES_PER_BLOCK];
    if (READ_AHEAD) ring.wait_until_full(), read(next, 0);
#pragma unroll 1
    do {
#pragma unroll
      for (int stage = 0; stage < STAGES_PER_BLOCK; stage++, ring.advance()) {
        if (READ_AHEAD) block = next;
        else ring.wait_until_full(), read(block, stage);
        widen(block, stage);
        x[stage] = ring.x(), empty[stage] = ring.empty();
      }
      start(acc, block, x);
      left--;
      if (READ_AHEAD) {
        if (left > 0) ring.wait_until_full();  // after the last block, what is read goes unused
        read(next, 0);
      }
      finish(acc, empty);
    } while (left > 0 && !block.scale.ends_run);
  }

  DEVICE Accumulators multiply_tile() {
    Accumulators acc = {};
    float4 earlier_runs[Accumulators::COUNT / 4];  // in local memory, and seldom touched
    for (int left = schedule.blocks, runs = 0;; runs++) {
      multiply_run(acc, left);
      if (left == 0 && runs == 0) return acc;
#pragma unroll
      for (int i = 0; i < Accumulators::COUNT / 4; i++) {
        const float4 sum = runs ? acc.worth(i) + load_local(earlier_runs[i]) : acc.worth(i);
        store_local(earlier_runs[i], sum);
        float* v = acc.value + i * 4;
        v[0] = sum.x, v[1] = sum.y, v[2] = sum.z, v[3] = sum.w;
      }
      acc.unit = 1;
      if (left == 0) return acc;
    }
  }
};
