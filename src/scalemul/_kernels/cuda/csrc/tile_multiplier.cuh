// The warpgroups that empty the ring: widen a block of weights into registers, multiply, repeat.
#pragma once
#include "tile_ring.cuh"

// A thread's part of the tile. Element i of a row tile belongs to row(tile) + i / 2 % 2 * 8 and to
// token i / 4 * 8 + lane % 4 * 2 + i % 2, and is worth value * unit.
struct Accumulators {
  float value[ROW_TILES][TOKENS / 2];
  float unit[ROW_TILES];
};

struct Multiplier {
  using Codes = E4m3<Activation>;
  static constexpr int STEPS = STAGE_K / 16;  // wgmma instructions along a stage
  using Fragments = u32[STEPS][ROW_TILES][4];

  const Schedule& schedule;
  Ring ring;
  int group, warp, lane;  // the warp counts within its group

  DEVICE Multiplier(const Schedule& schedule, Ring ring, int block_warp)
      : schedule(schedule), ring(ring), group(block_warp / 4), warp(block_warp % 4), lane(lane_index()) {
    if (group == GROUPS - 1) pass_turn();
  }

  DEVICE int group_row(int tile) const { return (group * ROW_TILES + tile) * 64; }
  DEVICE int row(int tile) const { return group_row(tile) + warp * 16 + lane / 4; }

  // Left alone, the groups fall into step and leave the tensor cores idle while all of them widen.
  DEVICE void wait_for_turn() const {
    if (TAKE_TURNS) sync_threads(OWN_TURN + group, 256);
  }
  DEVICE void pass_turn() const {
    if (TAKE_TURNS) signal_threads(OWN_TURN + (group + 1) % GROUPS, 256);
  }

  // wgmma wants codes 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16 in lane t of a quad.
  DEVICE void widen(Fragments& into, const u32 (&factor)[ROW_TILES]) const {
    const int swizzle = STAGE_K == 128 ? lane / 4 : lane / 8;
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
      for (int i = 0; i < ROW_TILES * 2; i++) {
        const int tile = i / 2, half = i % 2;
        const u32 at = ring.w() + (row(tile) + half * 8) * STAGE_K + (step ^ swizzle) * 16;
        if (WIDE_LOADS) {
          const Bytes16 codes = load_shared16(at);
          const u32 selectors = Codes::selectors(lane % 4 * 2);
          into[step][tile][half] = Codes::widen(codes.word[0], codes.word[1], selectors, factor[tile]);
          into[step][tile][half + 2] = Codes::widen(codes.word[2], codes.word[3], selectors, factor[tile]);
        } else {
          const u32 selectors = Codes::selectors(lane % 2 * 2), word = at + lane % 4 / 2 * 4;
          into[step][tile][half] = Codes::widen(load_shared4(word), 0, selectors, factor[tile]);
          into[step][tile][half + 2] = Codes::widen(load_shared4(word + 8), 0, selectors, factor[tile]);
        }
      }
  }

  DEVICE void release(u32 empty) const {
    if (schedule.tiling.sharers == 1) {
      if (lane == 0) barrier::arrive(empty);
    } else if (lane < schedule.tiling.sharers) {
      barrier::arrive_in(schedule.rank(schedule.split, lane), empty);
    }
  }

  DEVICE void multiply_block(Accumulators& acc) {
    Fragments weights[STAGES_PER_BLOCK];
    u32 x[STAGES_PER_BLOCK], empty[STAGES_PER_BLOCK], factor[ROW_TILES];
    float carry[ROW_TILES];
#pragma unroll
    for (int s = 0; s < STAGES_PER_BLOCK; s++, ring.advance()) {
      ring.wait_until_full();
#pragma unroll
      for (int tile = 0; s == 0 && tile < ROW_TILES; tile++) {
        const Bytes16 step = load_shared16(ring.steps() + group_row(tile) + warp * 16);
        carry[tile] = __uint_as_float(step.word[0]), factor[tile] = step.word[1];
        acc.unit[tile] = __uint_as_float(step.word[2]);
      }
      widen(weights[s], factor);
      x[s] = ring.x(), empty[s] = ring.empty();
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++)
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i++) acc.value[tile][i] *= carry[tile];

    wgmma::pin(weights), wgmma::pin(acc.value);
    wait_for_turn();
    wgmma::begin();
#pragma unroll
    for (int s = 0; s < STAGES_PER_BLOCK; s++) {
      const u64 stage = wgmma::descriptor(x[s]);
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        if (TAKE_TURNS > 1 && s * STEPS + step == 9 - TAKE_TURNS) pass_turn();
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++)
          WGMMA(acc.value[tile], weights[s][step][tile], stage + (step / 4 * SLAB_BYTES + step % 4 * 32) / 16);
      }
      wgmma::commit();
    }
    if (TAKE_TURNS == 1) pass_turn();
    if (STAGES_PER_BLOCK == 2) wgmma::wait<1>(), release(empty[0]);
    wgmma::wait<0>(), release(empty[STAGES_PER_BLOCK - 1]);
    wgmma::pin(acc.value);
  }
};
