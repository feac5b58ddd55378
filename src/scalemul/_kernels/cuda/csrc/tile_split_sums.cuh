// Adds up a split K across a cluster, with no workspace.
//
// A thread's sums come in fours, which are dealt out in turn to the blocks of the split. Each
// thread sends its own to the same thread of their owner, into an inbox that lies over the spent
// ring, and the owner adds them up in order of K.
//
//   inbox:  | first four from split 0 | from split 1 | ... | second four from split 0 | ...
#pragma once
#include "tile_ring.cuh"

struct SplitSums {
  static constexpr int SLOT_BYTES = MULTIPLIER_THREADS * 16;
  static constexpr int BATCH = 4;  // fours summed together, to hide shared memory's latency

  const Consumer& self;
  const int wanted;  // how many of this warp's fours lie inside y; they come first
  const int splits = self.schedule.tiling.splits, split = self.schedule.split;
  const int owned = u32(wanted + splits - 1 - split) / splits;
  const u32 inbox = self.ring.base + threadIdx.x * 16, delivered = self.ring.delivered();

  // Calls write(sums, first) with the fours `first`, `first + splits`, ..., perhaps past `wanted`.
  template <class Sums, class Write>
  DEVICE void gather(const Sums& own, Write write) const {
    if (self.lane == 0) barrier::arrive_expecting(delivered, owned * (splits - 1) * 32 * 16);
    // Every ring must be spent before it is written over.
    if (gridDim.y > 1) cluster::meet();
    else sync_threads(ALL_MULTIPLIERS, MULTIPLIER_THREADS);
    deal(own);
    barrier::wait(delivered, 0);
#pragma unroll 1
    for (int first = 0; first < owned; first += BATCH) {
      float4 sums[BATCH] = {};
#pragma unroll 2
      for (int from = 0; from < splits; from++)
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          const int slot = min(first + i, owned - 1) * splits + from;
          sums[i] = sums[i] + load_shared16(inbox + slot * SLOT_BYTES);
        }
      write(sums, first * splits + split);
    }
  }

  template <class Sums>
  DEVICE void deal(const Sums& own) const {
    u32 to = inbox + split * SLOT_BYTES;
#pragma unroll
    for (int four = 0, owner = 0; four < Sums::FOURS; four++) {
      const float4 sums = own.worth(four);
      const int rank = self.schedule.rank(owner, self.schedule.sharer);
      if (owner == split) store_shared16(to, sums);
      else if (four < wanted) cluster::send(rank, to, sums, delivered);
      if (++owner == splits) owner = 0, to += splits * SLOT_BYTES;
    }
  }
};
