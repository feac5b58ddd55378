// The warpgroups that empty the ring: widen a block of weights into registers, multiply, repeat.
//
// While wgmma runs at full rate, the other warps of its scheduler get one issue slot in four, and
// any more comes out of wgmma's time. So every instruction in this loop counts.
#pragma once
#include "widening_scales.cuh"

struct Multiplier : Consumer {
  static constexpr int STEPS = SCALE_BLOCK / 16, STAGE_STEPS = STAGE_K / 16;  // one wgmma each
  static_assert(!READ_AHEAD || STAGES_PER_BLOCK == 1, "two blocks would hold up most of the ring");

  // A thread's share of one scale block's weights: first as codes, then widened in place.
  struct Block {
    u32 weights[STEPS][4];
    Scaling::Entry scale;
  };

  // wgmma wants codes 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16 in lane t of a quad, so a lane
  // reads the two words that hold them. `stage` counts within the scale block.
  DEVICE void read(Block& into, int stage) const {
    constexpr int PITCH = W_IS_TILED ? 16 : STAGE_K;
    if (stage == 0) into.scale = Scaling::read(*this);
    const int swizzle = W_IS_TILED ? 0 : STAGE_K == 128 ? lane / 4 : lane / 8;
    const u32 own = ring.w() + (own_row(*this) * PITCH + swizzle * 16 + lane % 4 / 2 * 4);
#pragma unroll
    for (int i = 0; i < STAGE_STEPS * 4; i++) {
      const u32 step = W_IS_TILED ? own + i / 4 * ROWS * 16 : own ^ i / 4 * 16;
      const u32 at = step + i % 2 * 8 * PITCH + i / 2 % 2 * 8;
      into.weights[stage * STAGE_STEPS + i / 4][i % 4] = load_shared4(at);
    }
  }

  DEVICE void widen(Block& block, int stage) const {
#pragma unroll
    for (int i = 0; i < STAGE_STEPS * 4; i++) {
      u32& pair = block.weights[stage * STAGE_STEPS + i / 4][i % 4];
      pair = Codes::widen(pair, Codes::selectors(lane % 2 * 2));
    }
  }

  DEVICE void start(Accumulators& acc, Block& block, const u32 (&x)[STAGES_PER_BLOCK]) const {
    wgmma::pin(block.weights), wgmma::pin(acc.value);
    wait_for_turn();
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const int inside = step % STAGE_STEPS, offset = inside / 4 * SLAB_BYTES + inside % 4 * 32;
      WGMMA(acc.value, block.weights[step], 
            wgmma::Descriptor::swizzled(x[step / STAGE_STEPS]).bits() + offset / 16, true);
      if (inside == STAGE_STEPS - 1) wgmma::commit();
    }
    pass_turn();
  }

  DEVICE void finish(Accumulators& acc, const u32 (&empty)[STAGES_PER_BLOCK]) const {
    if (STAGES_PER_BLOCK == 2) wgmma::wait<1>(), release(empty[0]);
    wgmma::wait<0>(), release(empty[STAGES_PER_BLOCK - 1]);
    wgmma::pin(acc.value);
  }

  // Multiplies one run of the scale chain, and counts its blocks off `left`.
  DEVICE void multiply_run(Accumulators& acc, Scaling& scaling, int& left) {
    Block block, next;
    bool ends_run;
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
      ends_run = scaling.enter(acc, block.scale);
      start(acc, block, x);
      left--;
      if (READ_AHEAD) {
        if (left > 0) ring.wait_until_full();  // after the last block, what is read goes unused
        read(next, 0);
      }
      finish(acc, empty);
    } while (left > 0 && !ends_run);
    scaling.end_run(acc);
  }

  DEVICE Accumulators multiply_tile(const Product& p, Tile tile) {
    Accumulators acc = {};
    Scaling scaling(p, *this, tile);
    float4 earlier_runs[Accumulators::FOURS];  // in local memory, and seldom touched
    for (int left = schedule.blocks, runs = 0;; runs++) {
      multiply_run(acc, scaling, left);
      if (left == 0 && runs == 0) return acc;
#pragma unroll
      for (int i = 0; i < Accumulators::FOURS; i++) {
        const float4 sum = runs ? acc.worth(i) + load_local(earlier_runs[i]) : acc.worth(i);
        store_local(earlier_runs[i], sum);
        float* v = acc.value + i * 4;
        v[0] = sum.x, v[1] = sum.y, v[2] = sum.z, v[3] = sum.w;
      }
      acc.unit[0] = acc.unit[1] = 1;
      if (left == 0) return acc;
    }
  }
};
