// Three ways for the widening kernel to apply FP32 scales. config.cuh names one as Scaling, or the
// fourth way, in widening_byte_scales.cuh.
//
// Each has a loader's side, load(), and a multiplying thread's, which lasts for a tile: it read()s
// an Entry from each block's stage, and enter()s the block with it, which says if a run ends there.
// One that leaves the accumulators alone has instead factors() of each Entry, and finish().
#pragma once
#include "scale_chain.cuh"
#include "tile_loaders.cuh"
#include "widening_codes.cuh"

// A thread's part of the tile. Element i belongs to the lower or higher of its two rows as i / 2 is
// even or odd, and to token i / 4 * 8 + lane % 4 * 2 + i % 2. It counts in its row's unit.
template <int WIDTH>
struct Accumulators {
  static constexpr int FOURS = WIDTH / 8;
  float value[FOURS * 4];
  float unit[2];

  DEVICE float4 worth(int four) const {
    const float* v = value + four * 4;
    return make_float4(v[0] * unit[0], v[1] * unit[0], v[2] * unit[1], v[3] * unit[1]);
  }

  // From local memory. The units become 1.
  DEVICE void add(const float4* sums) {
#pragma unroll
    for (int i = 0; i < FOURS; i++) {
      const float4 sum = worth(i) + load_local(sums[i]);
      float* v = value + i * 4;
      v[0] = sum.x, v[1] = sum.y, v[2] = sum.z, v[3] = sum.w;
    }
    unit[0] = unit[1] = 1;
  }

  DEVICE void carry(float lower, float higher) {
#pragma unroll
    for (int i = 0; i < FOURS * 4; i++) value[i] *= i / 2 % 2 ? higher : lower;
  }
};

// 128x128 blocks. A warp's 16 rows share one chain, which the loader follows for it.
struct ByBlock {
  static constexpr int LOADERS = barrier::WARP_ARRIVALS;
  using Entry = ScaleStep;

  static DEVICE void load(const Product& p, const Schedule& schedule, Ring ring) {
    const int lane = lane_index(), warp = lane % MULTIPLIER_WARPS;
    const i64 k_stride = p.w_scales.k_stride;
    prefetch_first_tile(p, schedule, ring, 128);
    p.wait_for_routing();
    schedule.for_each_tile([&](Tile tile) {
      const float* at = part_for(p, tile).w_scales.of(tile.row + warp * 16, schedule.first_block);
      ScaleChain chain(load_float(at));
      float next = schedule.blocks > 1 ? load_float(at += k_stride) : 0;
#pragma unroll 1
      for (int left = schedule.blocks; left > 0; left--) {
        const ScaleStep step = chain.advance(next, chain.cannot_reach(next));
        if (left > 2) next = load_float(at += k_stride);
#pragma unroll
        for (int stage = 0; stage < STAGES_PER_BLOCK; stage++, ring.advance()) {
          ring.wait_until_empty();
          if (stage == 0 && lane == warp) step.store(ring.scales() + warp * ScaleStep::BYTES);
          barrier::arrive_for_warp(ring.full());
        }
      }
    });
  }

  float unit;

  DEVICE ByBlock(const Product&, const Consumer&, Tile) {}

  static DEVICE Entry read(const Consumer& self) {
    return ScaleStep::load(self.ring.scales() + (self.group * 4 + self.warp) * ScaleStep::BYTES);
  }

  template <int WIDTH>
  DEVICE bool enter(Accumulators<WIDTH>& acc, Entry step) {
    acc.carry(step.carry, step.carry);
    unit = step.unit;
    return step.ends_run;
  }

  template <int WIDTH>
  DEVICE void end_run(Accumulators<WIDTH>& acc) const { acc.unit[0] = acc.unit[1] = unit; }
};

// 1x128 groups. That is too many chains for the loader, so it only brings each row's next scale.
// A quad's even lanes follow its lower row and its odd lanes the higher, and a warp's runs end
// together.
struct ByGroup {
  static constexpr int LOADERS = ScaleCopier<OfWeights, ROWS>::LANES;
  using Entry = float;

  static DEVICE void load(const Product& p, const Schedule& schedule, Ring ring) {
    prefetch_first_tile(p, schedule, ring, 1);
    ScaleCopier<OfWeights, ROWS, 1, 1>{p, schedule, ring, 0}.run();
  }

  ScaleChain chain;
  float unit;

  static DEVICE int followed_row(const Consumer& self) { return own_row(self) + self.lane % 2 * 8; }

  DEVICE ByGroup(const Product& p, const Consumer& self, Tile tile)
      : chain(load_float(
            p.w_scales.of(tile.row + followed_row(self), self.schedule.first_block))) {}

  static DEVICE Entry read(const Consumer& self) {
    return __uint_as_float(load_shared4(self.ring.scales() + followed_row(self) * 4));
  }

  static DEVICE float of_row(float value, int row) { return __shfl_sync(~0u, value, row, 4); }

  template <int WIDTH>
  DEVICE bool enter(Accumulators<WIDTH>& acc, Entry next) {
    const ScaleStep step = chain.advance(next, __any_sync(~0u, chain.cannot_reach(next)));
    acc.carry(of_row(step.carry, 0), of_row(step.carry, 1));
    unit = step.unit;
    return step.ends_run;
  }

  template <int WIDTH>
  DEVICE void end_run(Accumulators<WIDTH>& acc) const {
    acc.unit[0] = of_row(unit, 0), acc.unit[1] = of_row(unit, 1);
  }
};

// A scale that spans K, for each row or for the tensor, costs the main loop nothing.
struct ByRow {
  static constexpr int LOADERS = 0;
  struct Entry {};

  static DEVICE void load(const Product& p, const Schedule& schedule, Ring ring) {
    prefetch_first_tile(p, schedule, ring, 1);
  }

  float unit[2];

  DEVICE ByRow(const Product& p, const Consumer& self, Tile tile) {
    for (int i = 0; i < 2; i++)
      unit[i] = load_float(p.w_scales.of(tile.row + own_row(self) + i * 8));
  }

  static DEVICE Entry read(const Consumer&) { return {}; }
  template <int WIDTH>
  DEVICE bool enter(Accumulators<WIDTH>&, Entry) { return false; }
  template <int WIDTH>
  DEVICE void end_run(Accumulators<WIDTH>& acc) const {
    acc.unit[0] = unit[0], acc.unit[1] = unit[1];
  }

  DEVICE bool factors(const StageCodes&, Entry, float4*) const { return true; }
  template <int WIDTH>
  DEVICE void finish(Accumulators<WIDTH>& acc, const float4*) const { end_run(acc); }
};
