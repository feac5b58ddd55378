// With a ragged K, a group's first and last stage also hold its neighbours' columns. TMA cannot
// leave those out, so each warpgroup zeroes them in its own tokens of x. Codes are finite, so w's
// may stay.
#pragma once
#include "promoting_scales.cuh"

static_assert(!IS_RAGGED_K || HALVES == 1, "a warpgroup must be alone in reading its tokens");

// Ones in the first `count` bytes of a word.
DEVICE u32 first_bytes(int count) { return __funnelshift_lc(~0u, 0, 8 * min(max(count, 0), 4)); }

// For a full stage that starts at `column`.
DEVICE void trim_to_group(const Consumer& self, int column) {
  const int from = self.schedule.begin - column, to = self.schedule.end - column;
  if (from <= 0 && to >= SCALE_BLOCK) return;

  // A thread takes the same 16 columns of every 16th token, since the swizzle repeats every 8.
  const int thread = self.warp * 32 + self.lane, own = (thread ^ thread / 8) % 8 * 16;
  const u32 first = self.ring.x() + token_of_group(self.group) * 128 + thread * 16;
  if (own < from || own + 16 > to) {
    const auto kept = [&](Bytes16 codes, int i) {
      const u32 mask = first_bytes(to - own - i * 4) & ~first_bytes(from - own - i * 4);
      return __uint_as_float(codes.word[i] & mask);
    };
#pragma unroll 2
    for (u32 at = first; at < first + STRIPS * 64 * 128; at += 16 * 128) {
      const Bytes16 codes = load_shared_bytes16(at);
      store_shared16(at, make_float4(kept(codes, 0), kept(codes, 1), kept(codes, 2), kept(codes, 3)));
    }
  }
  tma::publish_shared();
  sync_threads(OWN_GROUP + self.group, 128);
}
