// The warpgroups that empty the ring: widen a block of weights into registers, multiply, repeat.
//
// While wgmma runs at full rate, the other warps of its scheduler get one issue slot in four, and
// any more comes out of wgmma's time. So every instruction in this loop counts.
#pragma once
#include "widening_byte_scales.cuh"

constexpr int STEPS = SCALE_BLOCK / 16;  // one wgmma each

template <int WIDTH>
DEVICE void multiply_step(Accumulators<WIDTH>& acc, const u32 (&weights)[4], u32 x, int step) {
  const int offset = step / 4 * SLAB_BYTES + step % 4 * 32;
  multiply_async(acc.value, weights, wgmma::Descriptor::swizzled(x).bits() + offset / 16, true);
}

// For scales that leave the accumulators alone, so that wgmma need never stop. Half a block's
// weights are widened while the other half is multiplied:
//
//   registers A   widen 0 | wgmma 0 | widen 2 | wgmma 2 |
//   registers B           | widen 1 | wgmma 1 | widen 3 |
//
// ptxas reserves B's registers for the whole kernel if they are in use as the loop turns. Where
// there are many widths, those under UNBROKEN_WIDTH therefore finish each block before the next.
template <class Scaling>
struct OverlappingMultiplier : Consumer {
  static constexpr int HALF = STEPS / 2;

  template <int WIDTH>
  DEVICE Accumulators<WIDTH> multiply_tile(const Product& p, Tile tile) {
    constexpr bool IS_UNBROKEN = WIDTH >= UNBROKEN_WIDTH;
    Accumulators<WIDTH> acc = {};
    float4 aside[WIDTH / 8];  // in local memory, and seldom touched
    Scaling scaling(p, *this, tile);
    StageCodes codes(*this);
    decltype(scaling.factors(codes, scaling.read(*this), aside)) factors;
    u32 weights[2][HALF][4], spent = 0;  // the last stage that was issued whole
    wgmma::pin(acc.value);
#pragma unroll 1
    for (int left = schedule.blocks; left > 0; left--) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int first = half * HALF % STAGE_STEPS;
        if (first == 0) {
          ring.wait_until_full();
          codes.read(*this);
          factors = scaling.factors(codes, scaling.read(*this), aside);
        }
#pragma unroll
        for (int i = 0; i < HALF; i++) codes.widen(weights[half][i], first + i, factors);
        wgmma::pin(weights[half]);
        first ? wgmma::begin() : begin_multiplying();
#pragma unroll
        for (int i = 0; i < HALF; i++) multiply_step(acc, weights[half][i], ring.x(), first + i);
        wgmma::commit();
        if (IS_UNBROKEN || (half && first == 0)) {
          wgmma::wait<1>();
          if (first == 0 && (half || spent)) release(spent);
        }
        if (first + HALF == STAGE_STEPS) spent = ring.empty(), ring.advance();
      }
      if (!IS_UNBROKEN) wgmma::wait<0>(), release(spent);
    }
    if (IS_UNBROKEN) wgmma::wait<0>(), release(spent);
    wgmma::pin(acc.value);
    scaling.finish(acc, aside);
    return acc;
  }
};

// The same for a small tile, whose warps may be alone on their schedulers. Nothing else would
// hide the wait for a block's codes and scales, so it reads them under the block before.
template <class Scaling>
struct EagerMultiplier : Consumer {
  static constexpr int HALF = STEPS / 2, HALF_WORDS = StageCodes::WORDS / 2;

  template <int WIDTH>
  DEVICE Accumulators<WIDTH> multiply_tile(const Product& p, Tile tile) {
    static_assert(WIDTH <= 64 && STAGES_PER_BLOCK == 1 && !IS_GROUPED);
    Accumulators<WIDTH> acc = {};
    float4 aside[WIDTH / 8];
    Scaling scaling(p, *this, tile);
    StageCodes codes(*this);
    u32 weights[2][HALF][4], spent = 0;
    ring.wait_until_full();
    codes.read(*this);
    auto scales = scaling.read(*this);
    wgmma::pin(acc.value);
    int left = schedule.blocks;
#pragma unroll 1
    do {
      const auto factors = scaling.factors(codes, scales, aside);
      const u32 x = ring.x();
      const auto multiply = [&](int half) {
#pragma unroll
        for (int i = 0; i < HALF; i++) codes.widen(weights[half][i], half * HALF + i, factors);
        wgmma::pin(weights[half]), wgmma::begin();
#pragma unroll
        for (int i = 0; i < HALF; i++) multiply_step(acc, weights[half][i], x, half * HALF + i);
        wgmma::commit();
      };
      multiply(0), wgmma::wait<1>();
      if (spent) release(spent);
      spent = ring.empty(), ring.advance();

      if (--left > 0) ring.wait_until_full();
      const bool reads = left > 0 || !FOR_RACECHECK;  // after the last block it goes unused
      if (reads) codes.read(*this, 0, HALF_WORDS), scales = scaling.read(*this);
      multiply(1);
      if (reads) codes.read(*this, HALF_WORDS);
      wgmma::wait<1>();
    } while (left > 0);
    wgmma::wait<0>(), release(spent);
    wgmma::pin(acc.value);
    scaling.finish(acc, aside);
    return acc;
  }
};

// For scales that multiply the accumulators between blocks, while another warpgroup's wgmma runs.
template <class Scaling>
struct PausingMultiplier : Consumer {
  static_assert(!READ_AHEAD || STAGES_PER_BLOCK == 1, "two blocks would hold up most of the ring");

  using Weights = u32[STEPS][4];

  template <int WIDTH>
  DEVICE void start(Accumulators<WIDTH>& acc, Weights& weights,
                    const u32 (&x)[STAGES_PER_BLOCK]) const {
    wgmma::pin(weights), wgmma::pin(acc.value);
    wait_for_turn();
    begin_multiplying();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      multiply_step(acc, weights[step], x[step / STAGE_STEPS], step % STAGE_STEPS);
      if (step % STAGE_STEPS == STAGE_STEPS - 1) wgmma::commit();
    }
    pass_turn();
  }

  template <int WIDTH>
  DEVICE void finish(Accumulators<WIDTH>& acc, const u32 (&empty)[STAGES_PER_BLOCK]) const {
    if (STAGES_PER_BLOCK == 2) wgmma::wait<1>(), release(empty[0]);
    wgmma::wait<0>(), release(empty[STAGES_PER_BLOCK - 1]);
    wgmma::pin(acc.value);
  }

  // Multiplies one run of the scale chain, and counts its blocks off `left`.
  template <int WIDTH>
  DEVICE void multiply_run(Accumulators<WIDTH>& acc, Scaling& scaling, int& left) {
    StageCodes codes(*this);
    typename Scaling::Entry scale;
    Weights weights;
    bool ends_run;
    u32 x[STAGES_PER_BLOCK], empty[STAGES_PER_BLOCK];
    const auto read = [&](int stage) {
      if (stage == 0) scale = Scaling::read(*this);
      codes.read(*this);
    };
    if (READ_AHEAD) ring.wait_until_full(), read(0);
#pragma unroll 1
    do {
#pragma unroll
      for (int stage = 0; stage < STAGES_PER_BLOCK; stage++, ring.advance()) {
        if (!READ_AHEAD) ring.wait_until_full(), read(stage);
#pragma unroll
        for (int i = 0; i < STAGE_STEPS; i++)
          codes.widen(weights[stage * STAGE_STEPS + i], i, true);
        x[stage] = ring.x(), empty[stage] = ring.empty();
      }
      ends_run = scaling.enter(acc, scale);
      start(acc, weights, x);
      left--;
      if (READ_AHEAD) {
        if (left > 0) ring.wait_until_full();  // after the last block, what is read goes unused
        if (left > 0 || !FOR_RACECHECK) read(0);
      }
      finish(acc, empty);
    } while (left > 0 && !ends_run);
    scaling.end_run(acc);
  }

  template <int WIDTH>
  DEVICE Accumulators<WIDTH> multiply_tile(const Product& p, Tile tile) {
    Accumulators<WIDTH> acc = {};
    Scaling scaling(p, *this, tile);
    float4 earlier_runs[WIDTH / 8];  // in local memory, and seldom touched
    for (int left = schedule.blocks, runs = 0;; runs++) {
      multiply_run(acc, scaling, left);
      if (left == 0 && runs == 0) return acc;
#pragma unroll
      for (int i = 0; i < WIDTH / 8; i++) {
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
