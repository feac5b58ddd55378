// The warpgroups that empty the 8-bit kernel's ring.
//
// Hopper sums FP8 products in about 14 bits, so every RUN_K of them get fresh accumulators, and the
// result is promoted: scaled and added into FP32 sums. Meanwhile the tensor cores need other work.
// A large tile has registers for one piece, so its two groups take turns; a small one has a second
// piece under way, through OVERLAP blocks at a stretch.
#pragma once
#include "promoting_scales.cuh"
#include "promoting_trim.cuh"

struct Multiplier : Consumer {
  static constexpr int STEPS = SCALE_BLOCK / 32, RUN_STEPS = RUN_K / 32;  // one wgmma each
  static constexpr int RUNS = SCALE_BLOCK / RUN_K;
  // Blocks in a stretch with no overlap. Turning the loop for each piece would cost 5%.
  static constexpr int LONE_STRETCH = STRIPS * RUNS == 1 ? 2 : 1;
  using Descriptor = wgmma::Descriptor;

  // What must be kept of a block from its first wgmma to its last promotion.
  struct Block {
    BlockScales scales;
    u32 empty;
  };

  // The current stage's. Made from its slot, they would delay each block's first wgmma.
  Descriptor x = Descriptor::swizzled(ring.x() + token_of_group(group) * 128);
  Descriptor w = W_IS_TILED ? Descriptor::tiled(ring.w(), ROWS) : Descriptor::swizzled(ring.w());
  bool is_full = false;  // the current stage was seen to be, while the last was multiplied
  int column = 0;        // with a ragged K, that stage's first

  DEVICE void advance() {
    ring.advance();
    const u32 step = (ring.slot ? 1 : 1 - ring.stages) * (STAGE_BYTES / 16);
    x = x.on(step), w = w.on(step);
  }

  DEVICE void multiply(Piece& part, int strip, int step, bool adds) const {
    const int in_w = row_of_strip(strip) * 128 + step * (W_IS_TILED ? 32 * ROWS : 32);
    multiply_async(part, x.bits() + (token_of_strip(strip) * 128 + step * 32) / 16,
                   w.bits() + in_w / 16, adds);
  }

  // Starts one piece of the ring's current block. Its last piece moves the ring on.
  template <int PIECES>
  DEVICE void start(Piece& part, Block& block, int piece) {
    // If it could see that the old values are dropped, the compiler would start in other registers
    // before these are promoted, and spill.
    const bool never = schedule.tiling.stages == 0;
    if (piece == 0 && !is_full) ring.wait_until_full();
    if (piece == 0 && IS_RAGGED_K) trim_to_group(*this, column), column += SCALE_BLOCK;
    wait_for_turn();
    piece ? wgmma::begin() : begin_multiplying();
#pragma unroll
    for (int i = 0; i < RUN_STEPS; i++)
      multiply(part, piece / RUNS, piece % RUNS * RUN_STEPS + i, i > 0 || never);
    wgmma::commit();
    pass_turn();
    if (piece == 0) block.scales.read(*this), block.empty = ring.empty();
    if (piece == PIECES - 1) advance(), is_full = barrier::test(ring.full(), ring.lap);
  }

  // Those of the strips that are not multiplied, since the other group takes all of its own.
  DEVICE void give_up_turns(int pieces) const {
#pragma unroll
    for (int i = pieces; i < STRIPS * RUNS; i++) wait_for_turn(), pass_turn();
  }

  // Promotes a piece, once all but the latest PENDING are done.
  template <int PIECES, int PENDING>
  DEVICE void finish(Sums& sums, Piece& part, const Block& block, int piece) const {
    const bool is_last = piece == PIECES - 1;
    wgmma::wait<PENDING>();
    wgmma::pin(part);
    if (is_last && !BlockScales::READS_LATE) release(block.empty);
    block.scales.add(sums, part, *this, piece / RUNS);
    if (is_last && BlockScales::READS_LATE) release(block.empty);
    wgmma::pin(sums.value[piece / RUNS]);
  }

  template <int PIECES, int BLOCKS>
  DEVICE void multiply_stretch(Sums& sums, Piece (&part)[2]) {
    Block block[2];
    if (OVERLAP) start<PIECES>(part[0], block[0], 0);
#pragma unroll
    for (int i = 0; i < BLOCKS * PIECES; i++) {
      const int next = OVERLAP ? i + 1 : i;
      Piece& current = part[OVERLAP ? i % 2 : 0];
      const bool has_next = next < BLOCKS * PIECES;
      if (has_next)
        start<PIECES>(part[OVERLAP ? next % 2 : 0], block[next / PIECES % 2], next % PIECES);
      if (OVERLAP && has_next) finish<PIECES, 1>(sums, current, block[i / PIECES % 2], i % PIECES);
      else finish<PIECES, 0>(sums, current, block[i / PIECES % 2], i % PIECES);
    }
    give_up_turns(PIECES);
  }

  // What is left over goes in shorter stretches.
  template <int PIECES, int BLOCKS>
  DEVICE void multiply_stretches(Sums& sums, Piece (&part)[2], int left) {
#pragma unroll 1
    for (; left >= BLOCKS; left -= BLOCKS) multiply_stretch<PIECES, BLOCKS>(sums, part);
    if constexpr (BLOCKS > 1) multiply_stretches<PIECES, (BLOCKS + 3) / 4>(sums, part, left);
  }

  // Integers add exactly, so under scales that span K they are never promoted.
  template <int LIVE>
  DEVICE void multiply_exactly(Sums& sums) {
    Piece parts[LIVE] = {};
    u32 previous = 0;
#pragma unroll 1
    for (int block = 0; block < schedule.blocks; block++, advance()) {
      ring.wait_until_full();
      wgmma::pin(parts), begin_multiplying();
#pragma unroll
      for (int i = 0; i < LIVE * STEPS; i++) {
        multiply(parts[i % LIVE], i % LIVE, i / LIVE, true);
        if (i > 0) continue;
        wgmma::commit(), wgmma::wait<1>();  // the block before is done, and this one under way
        if (block > 0) release(previous);
      }
      wgmma::commit();
      previous = ring.empty();
    }
    wgmma::wait<0>(), wgmma::pin(parts), release(previous);
#pragma unroll
    for (int i = 0; i < LIVE * STRIP_ROWS / 2; i++)
      sums.value[i % LIVE][i / LIVE] = parts[i % LIVE][i / LIVE];
  }

  // Only its first LIVE strips.
  template <int LIVE = STRIPS>
  DEVICE Sums multiply_tile() {
    Sums sums = {};
    if (SUMS_EXACTLY) return multiply_exactly<LIVE>(sums), sums;
    Piece part[2] = {};
    column = schedule.first_block * SCALE_BLOCK - schedule.p.k_offset;
    multiply_stretches<LIVE * RUNS, OVERLAP ? OVERLAP : LONE_STRETCH>(sums, part, schedule.blocks);
    return sums;
  }

  // `tokens` counts from this warpgroup's first.
  DEVICE Sums multiply_ragged_tile(int tokens) {
    if (GROUPS == 1 || tokens > token_of_strip(STRIPS - 1)) return multiply_tile();
    if (STRIPS > HALVES && tokens > 0) return multiply_tile<1>();
#pragma unroll 1
    for (int left = schedule.blocks; left > 0; left--, advance()) {
      ring.wait_until_full(), release(ring.empty());
      if (!SUMS_EXACTLY) give_up_turns(0);
    }
    is_full = false;
    return {};
  }
};
