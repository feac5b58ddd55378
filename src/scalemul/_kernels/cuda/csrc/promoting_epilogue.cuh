// Three ways for a tile of the 8-bit kernel to leave. Its sums are final, but for a split K.
#pragma once
#include "promoting_scales.cuh"
#include "ragged_stores.cuh"
#include "tile_split_sums.cuh"

// For aligned 16-bit outputs. The multipliers leave the whole tile in shared memory, as columns of
// STORE_ROWS, and go on to the next. Another warp has TMA drain it.
struct StreamedEpilogue {
  static constexpr int PITCH = STORE_ROWS * 2, COLUMN_BYTES = TOKENS * PITCH;
  // A tile's rows for each 16 bits of y: a gate and an up make one value, and two codes one
  // element.
  static constexpr int SHRINK = (GATE_SIDE ? 2 : 1) * (REQUANTIZES ? 2 : 1);

  template <class Output>
  static DEVICE void stage(const Consumer& self, const Sums& sums) {
    const u32 line = (first_token(self, 0) + self.lane % 16) * PITCH;
    const u32 own = self.ring.staging + line + (self.lane / 16 ^ line / 128 % (PITCH / 16)) * 16;
#pragma unroll
    for (int first = 0; first < (GATE_SIDE ? 1 : STRIPS) * STRIP_ROWS; first += 16) {
      const int strip = first / STRIP_ROWS, row = row_of_strip(strip) + first % STRIP_ROWS;
      const float* v = sums.value[strip] + first % STRIP_ROWS / 2;
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; i++) pairs[i] = Output::pack(v[i * 2], v[i * 2 + 1]);
      const u32 swizzled = own ^ row % STORE_ROWS * 2;
      store_fragments(swizzled + row / STORE_ROWS * COLUMN_BYTES + token_of_strip(strip) * PITCH,
                      pairs);
    }
    tma::publish_shared();
  }

  // Run by one thread. Sent all at once, the stores would hold up the next tile's loads, so they
  // are spread over about half the time that its `blocks` take.
  static DEVICE void drain(const TensorMap& y_map, u32 staging, Tile tile, int tokens, int blocks) {
    const u32 pause_ns = min(blocks, 64) * (STORE_ROWS * 3 / 4);
#pragma unroll 1
    for (int token = 0; token < tokens; token += 64)
#pragma unroll 1
      for (int row = 0; row < ROWS / SHRINK; row += STORE_ROWS) {
        if (pause_ns) __nanosleep(pause_ns);
        const u32 from = staging + row / STORE_ROWS * COLUMN_BYTES + token * PITCH;
        tma::store(y_map, tile.row / SHRINK + row, tile.token + token, from);
      }
    tma::wait_for_stores<0>();
  }

  // Run by one warp. `p` is the tile's part of the product.
  static DEVICE void drain_ragged(const Product& p, const TensorMap& y_map, u32 staging, Tile tile,
                                  int blocks) {
    const int whole = tile.tokens / 64 * 64;
#pragma unroll 1
    for (int row = 0; row < ROWS / SHRINK; row += STORE_ROWS)
      store_lines(p, staging + row / STORE_ROWS * COLUMN_BYTES + whole * PITCH,
                  tile.row / SHRINK + row, whole, tile.tokens - whole, lane_index(), 32);
    __syncwarp();
    if (elect_one_lane()) drain(y_map, staging, tile, whole, blocks);
    __syncwarp();
  }
};

// For any output, straight from registers.
struct DirectEpilogue {
  const Product& p;
  const Consumer& self;
  const Tile tile;
  const bool has_whole_pairs = p.y_takes_pairs && tile.row + ROWS <= p.n;

  template <bool WHOLE_PAIRS>
  DEVICE void write(float4 v, int four) const {
    const int token = tile.token + first_token(self, four / Sums::STRIP_FOURS) + self.lane / 4;
    const int row = tile.row + four % Sums::STRIP_FOURS * 8 + self.lane % 4 * 2;
#pragma unroll
    for (int later = 0; later < 2; later++) {
      const float a = later ? v.z : v.x, b = later ? v.w : v.y;
      if (token + later * 8 >= p.m) continue;
      if (WHOLE_PAIRS) Output::store_pair(p.at<Output>(token + later * 8, row), a, b);
      else p.store_singly<Output>(token + later * 8, row, a, b);
    }
  }

  template <bool WHOLE_PAIRS>
  DEVICE void write(const Sums& sums) const {
#pragma unroll
    for (int four = 0; four < Sums::FOURS; four++) write<WHOLE_PAIRS>(sums.worth(four), four);
  }

  DEVICE void store(const Sums& sums) const {
    if (has_whole_pairs) write<true>(sums);
    else write<false>(sums);
  }
};

// For a split K. Of four fours, each lane of a quad adds up the whole quad's part of one. That
// gives it 8 rows of two tokens, and the quad 64 adjacent bytes of a 16-bit y.
struct GatheredEpilogue {
  // The lanes of a quad read the same place of different slots, so those go to different banks.
  struct Spread {
    static constexpr int FOURS = Sums::FOURS;
    const Sums& sums;

    static DEVICE u32 place(u32 own, int four) { return own ^ (four & 3) * 16; }
    DEVICE float4 worth(int four) const { return sums.worth(four); }
  };

  const Product& p;
  const Consumer& self;
  const Tile tile;

  template <class Output>
  DEVICE void store(const Sums& own) const {
    const SplitSums sums{self};
    const int first_own = tile.token + first_token(self, 0);
    sums.send(Spread{own}, first_own < p.m);
    if (first_own >= p.m) return;
    const bool is_plain = sizeof(typename Output::Bits) == 2 && tile.row + ROWS <= p.n &&
                          ((u64)p.y | p.y_stride * 2) % 16 == 0;
    sums.wait_for_all();
#pragma unroll 1
    for (int four = sums.begin + self.lane % 4; four < sums.end; four += 4) {
      const int strip = STRIPS > 1 && four >= Sums::STRIP_FOURS;
      const int token = first_own + token_of_strip(strip) + self.lane / 4;
      const int row = tile.row + (four - strip * Sums::STRIP_FOURS) * 8;
      u32 at[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        at[i] = sums.slot_of(four) + Spread::place(sums.own / 64 * 64 + i * 16, four);
      const Fours<4> quad = sums.total(at);
#pragma unroll
      for (int later = 0; later < 2; later++)
        if (token + later * 8 < p.m) write<Output>(quad, later, token + later * 8, row, is_plain);
    }
  }

  template <class Output>
  DEVICE void write(const Fours<4>& quad, bool later, int token, int row, bool is_plain) const {
    Bytes16 line = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float4 v = quad.four[i];
      const float a = later ? v.z : v.x, b = later ? v.w : v.y;
      if constexpr (sizeof(typename Output::Bits) == 2) line.word[i] = Output::pack(a, b);
    }
    if (is_plain) return void(*(Bytes16*)p.at<Output>(token, row) = line);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float4 v = quad.four[i];
      p.store_two<Output>(token, row + i * 2, later ? v.z : v.x, later ? v.w : v.y);
    }
  }
};
