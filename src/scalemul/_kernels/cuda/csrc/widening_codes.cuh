// A thread's share of one stage's codes, and how they become wgmma's left operand. For each step of
// 16, lane t of a quad must give codes 2t, 2t + 1, 2t + 8 and 2t + 9 of two rows.
#pragma once
#include "tile_ring.cuh"

constexpr int STAGE_STEPS = STAGE_K / 16;

// The lower of the two rows, within the tile. The higher is 8 on.
DEVICE int own_row(const Consumer& self) {
  return self.group * 64 + self.warp * 16 + self.lane / 4;
}

struct StageCodes {
  // The pairs that a thread uses of each word. Of stored 8-bit codes, half are its neighbour's.
  static constexpr int PAIRS = W_PER_BYTE == 2 ? 4 : W_IS_PREPARED ? 2 : 1;
  static constexpr int WORDS = STAGE_STEPS * 4 / PAIRS;
  static constexpr int PITCH = W_IS_TILED ? 16 : STAGE_ROW_BYTES;

  u32 word[WORDS];  // the two rows' alternate
  u32 own;          // where the thread starts to read, from a stage's weights

  DEVICE StageCodes(const Consumer& self) {
    const int lane = self.lane, swizzle = lane / 4 * PITCH / 128;
    if (W_IS_PREPARED) own = (lane / 16 * ROWS + own_row(self) - lane / 4 + lane % 16) * 16;
    else own = own_row(self) * PITCH + swizzle * 16 + (PAIRS == 1 ? lane % 4 / 2 * 4 : 0);
    if (PAIRS > 1) own = worked_out_once(own);
  }

  // The `nth` 16 bytes of the row.
  DEVICE u32 chunk(const Consumer& self, int nth) const {
    return W_IS_TILED ? self.ring.w() + own + nth * ROWS * 16 : self.ring.w() + own ^ nth * 16;
  }

  DEVICE void read(const Consumer& self, int from = 0, int to = WORDS) {
    if constexpr (W_IS_PREPARED) {
#pragma unroll
      for (int i = from; i < to; i += 4) load_fragments(word + i, chunk(self, i / 2));
    } else if constexpr (W_PER_BYTE == 2) {
      const u32 selectors = 0x40 + self.lane % 4 * 0x11;  // byte t of two words
#pragma unroll
      for (int i = from; i < to; i++) {
        const Bytes16 v = load_shared_bytes16(chunk(self, i / 2) + i % 2 * 8 * PITCH);
        word[i] = permute_bytes(permute_bytes(v.word[0], selectors, v.word[1]), 0x5410,
                                permute_bytes(v.word[2], selectors, v.word[3]));
      }
    } else {
#pragma unroll
      for (int i = from; i < to; i++)
        word[i] = load_shared4(chunk(self, i / 4) + i % 2 * 8 * PITCH + i / 2 % 2 * 8);
    }
  }

  // `factors` is true, or the stage's RowFactors.
  template <class Factors>
  DEVICE void widen(u32 (&weights)[4], int step, const Factors& factors) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int pair = step * 2 + i / 2, inside = PAIRS == 1 ? lane_index() % 2 : pair % PAIRS;
      weights[i] = Codes::widen(word[pair / PAIRS * 2 + i % 2], Codes::selectors(inside * 2),
                                factor_for(factors, step * 16, i % 2));
    }
  }

  // The bits that are set in any of the thread's words of one row, in the `nth` 32 of K.
  DEVICE u32 bits_in(int nth, int row) const {
    u32 any = 0;
#pragma unroll
    for (int pair = 0; pair < 4; pair += PAIRS) any |= word[(nth * 4 + pair) / PAIRS * 2 + row];
    return any;
  }
};
