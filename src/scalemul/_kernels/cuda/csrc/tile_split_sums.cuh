// Adds up a split K across a cluster's teams, with no workspace.
//
// A thread's sums come in fours, of which each block of the cluster owns a run. A team sends a run
// to the same team of its owner, into an inbox that lies over the spent ring. The owner adds them
// up in order of K, so the bits do not depend on which teams share a block.
//
//   a team's inbox:  | the run from block 0 | from block 1 | ...
//
// Every step here waits for the one before, with little else to run. So the host does the
// divisions, and a team keeps its own run while the cluster meets.
#pragma once
#include "tile_ring.cuh"

// As a bare array it could share its place with one of the same type that must stay in memory.
template <int COUNT>
struct Fours {
  float4 four[COUNT];
};

struct SplitSums {
  static constexpr int SLOT_BYTES = MULTIPLIER_THREADS * 16;  // a four of each thread

  const Consumer& self;
  const Tiling& tiling = self.schedule.tiling;
  const int teams = tiling.teams(), blocks = tiling.block_of(tiling.splits);
  const int block = tiling.block_of(self.schedule.split), team = self.schedule.split & teams - 1;
  const int run_begin = block * tiling.run, run_end = min(run_begin + tiling.run, tiling.fours);
  // The part of the run that this team adds up.
  const int share = tiling.block_of(tiling.run + teams - 1);
  const int begin = run_begin + team * share, end = min(begin + share, run_end);
  const u32 own = threadIdx.x % MULTIPLIER_THREADS * 16;

  // Tells the cluster that this warp is done with the ring.
  static DEVICE void leave_ring(const Consumer& self) {
    if (self.schedule.tiling.splits > self.schedule.tiling.teams()) cluster::arrive();
  }

  // A bit for each four of a block's run.
  DEVICE u32 fours_of(int owner) const {
    const auto lowest = [](int count) { return __funnelshift_lc(~0u, 0, count); };
    return lowest(min((owner + 1) * tiling.run, tiling.fours)) & ~lowest(owner * tiling.run);
  }

  // `Sums` gives worth(four), and its place in a slot. A warp with no tokens sends nothing.
  template <class Sums>
  DEVICE void send(const Sums& mine, bool has_tokens = true) const {
    const u32 inbox = self.ring.base, delivered = self.ring.delivered(), kept = fours_of(block);
    const int expected = has_tokens * __popc(kept) * (blocks - 1);
    if (self.lane == 0) barrier::arrive_expecting(delivered, expected * 32 * 16);
    meet_in_block();
#pragma unroll
    for (int four = 0; four < Sums::FOURS; four++)
      if (kept >> four & 1)
        store_shared16(inbox + Sums::place(own, four) + four * SLOT_BYTES, mine.worth(four));
    if (blocks == 1) return;
    cluster::wait();
#pragma unroll 1
    for (int step = 1; step < blocks && has_tokens; step++) {
      const int owner = block + step - (block + step >= blocks) * blocks;
      const u32 to = cluster::address_in(owner, inbox) + (block - owner) * tiling.run * SLOT_BYTES;
      const u32 sent = fours_of(owner), barrier = cluster::address_in(owner, delivered);
#pragma unroll
      for (int four = 0; four < Sums::FOURS; four++)
        if (sent >> four & 1)
          cluster::send(to + Sums::place(own, four) + four * SLOT_BYTES, mine.worth(four), barrier);
    }
  }

  DEVICE void wait_for_all() const {
    barrier::wait(self.ring.delivered(), 0);
    if (teams > 1) meet_in_block();
    else __syncwarp();
  }

  // Where the first split's part of a four lies. A four past this team's last repeats that one.
  DEVICE u32 slot_of(int four) const {
    const u32 first_inbox = self.ring.base - team * tiling.team_bytes;
    return first_inbox + (min(four, end - 1) - run_begin) * SLOT_BYTES;
  }

  template <int COUNT>
  DEVICE Fours<COUNT> total(const u32 (&at)[COUNT]) const {
    Fours<COUNT> sums;
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums.four[i] = load_shared16(at[i]);
#pragma unroll 1
    for (int split = 1; split < tiling.splits; split++) {
      const u32 later = (split & teams - 1) * tiling.team_bytes +
                        tiling.block_of(split) * tiling.run * SLOT_BYTES;
#pragma unroll
      for (int i = 0; i < COUNT; i++) sums.four[i] = sums.four[i] + load_shared16(at[i] + later);
    }
    return sums;
  }

  DEVICE void meet_in_block() const { sync_threads(ALL_MULTIPLIERS, teams * MULTIPLIER_THREADS); }
};
