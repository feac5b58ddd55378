// Adds up a split K across a cluster's teams, with no workspace.
//
// A thread's sums come in fours, of which each team of the split owns a run. Each thread sends its
// own to the same thread of their owner, into an inbox that lies over the spent ring, and the owner
// adds them up in order of K. So the bits do not depend on which teams share a block.
//
//   inbox:  | first four from split 0 | from split 1 | ... | second four from split 0 | ...
#pragma once
#include "tile_ring.cuh"

struct SplitSums {
  static constexpr int SLOT_BYTES = MULTIPLIER_THREADS * 16;
  static constexpr int BATCH = 4;  // fours summed together, to hide shared memory's latency

  // As a bare array it could share its place with one of the same type that must stay in memory.
  struct Batch {
    float4 four[BATCH];
  };

  const Consumer& self;
  const int wanted;  // how many of this warp's fours lie inside y; they come first
  const Tiling& tiling = self.schedule.tiling;
  const int splits = tiling.splits, split = self.schedule.split, teams = tiling.teams();
  const int share = small_quotient(wanted + splits - 1, splits);
  const int owned = min(max(wanted - split * share, 0), share);
  const u32 own = threadIdx.x % MULTIPLIER_THREADS * 16, delivered = self.ring.delivered();

  // Calls write(sums, first, count) with the `count` fours from `first` on, or with BATCH of them.
  template <class Sums, class Write>
  DEVICE void gather(const Sums& mine, Write write) const {
    // Every ring must be spent before it is written over.
    if (splits > teams) cluster::arrive();
    if (self.lane == 0) barrier::arrive_expecting(delivered, owned * (splits - teams) * 32 * 16);
    const uint2 address = address_of(self.lane);
    if (splits > teams) cluster::wait();
    else meet_in_block();
#pragma unroll
    for (int four = 0; four < Sums::FOURS; four++) {
      const u32 to = __shfl_sync(~0u, address.x, four), barrier = __shfl_sync(~0u, address.y, four);
      if (four < wanted) cluster::send(to + own, mine.worth(four), barrier);
    }
    if (teams > 1) meet_in_block();
    barrier::wait(delivered, 0);
#pragma unroll 1
    for (int first = 0; first < owned; first += BATCH) {
      Batch sums;
      u32 at[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        at[i] = self.ring.base + own + min(first + i, owned - 1) * splits * SLOT_BYTES;
        sums.four[i] = load_shared16(at[i]);
      }
#pragma unroll 1
      for (int from = 1; from < splits; from++)
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          sums.four[i] = sums.four[i] + load_shared16(at[i] += SLOT_BYTES);
      write(sums, split * share + first, owned - first);
    }
  }

  DEVICE void meet_in_block() const { sync_threads(ALL_MULTIPLIERS, teams * MULTIPLIER_THREADS); }

  // The slot that a four goes to, and its owner's barrier if that is in another block.
  DEVICE uint2 address_of(int four) const {
    const int owner = min(small_quotient(four, max(share, 1)), splits - 1);
    const u32 to_team = ((owner & teams - 1) - (split & teams - 1)) * tiling.team_bytes;
    const int nth = (four - owner * share) * splits + split;
    const u32 slot = self.ring.base + to_team + nth * SLOT_BYTES;
    if (tiling.block_of(owner) == tiling.block_of(split)) return make_uint2(slot, 0);
    const int rank = self.schedule.rank(owner, self.schedule.sharer);
    return make_uint2(cluster::address_in(rank, slot),
                      cluster::address_in(rank, delivered + to_team));
  }
};
