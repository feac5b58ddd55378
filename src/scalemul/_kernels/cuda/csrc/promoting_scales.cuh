// The 8-bit kernel's scales. Those that change along K travel through the ring, and those that span
// it are applied once, with the bias. config.cuh says which:
//
//   X_SCALES   how many of x's scales a stage holds: one for each token, or none
//   W_SCALES   how many of w's: one for each ROWS / W_SCALES rows, or none
#pragma once
#include "tile_loaders.cuh"

// A warpgroup multiplies STRIPS strips of 64 tokens by all the rows or, where the rows come in two
// HALVES, the same 64 tokens by each of those.
constexpr int STRIPS = TOKENS / 64 / GROUPS * HALVES, STRIP_ROWS = ROWS / HALVES;
static_assert(HALVES == 1 || STRIPS == 2);
constexpr int W_SCALE_ROWS = W_SCALES ? ROWS / W_SCALES : ROWS;

// From a warpgroup's first token, and from the tile's first row. In a grouped product the
// warpgroups' strips alternate, so that a short tile is shared evenly.
DEVICE int token_of_strip(int strip) { return strip / HALVES * (IS_GROUPED ? GROUPS : 1) * 64; }
DEVICE int row_of_strip(int strip) { return strip % HALVES * STRIP_ROWS; }
DEVICE int token_of_group(int group) { return group * (IS_GROUPED ? 1 : STRIPS) * 64; }

// The first of a warp's 16 tokens in a strip. A thread has those at lane / 4, and 8 on.
DEVICE int first_token(const Consumer& self, int strip) {
  return token_of_group(self.group) + token_of_strip(strip) + self.warp * 16;
}

// A thread's part of the tile. Element i of a strip belongs to the earlier or later of its two
// tokens as i / 2 is even or odd, and to row i / 4 * 8 + lane % 4 * 2 + i % 2.
struct Sums {
  static constexpr int STRIP_FOURS = STRIP_ROWS / 8, FOURS = STRIPS * STRIP_FOURS;
  float value[STRIPS][STRIP_ROWS / 2];

  DEVICE float4 worth(int four) const {
    const float* v = value[four / STRIP_FOURS] + four % STRIP_FOURS * 4;
    return make_float4(v[0], v[1], v[2], v[3]);
  }
};

using Piece = Part[STRIP_ROWS / 2];  // what wgmma makes of one strip

// From an array in shared memory, the entries of a thread's two tokens, or of its four rows in 16.
DEVICE float2 read_token_pair(u32 entries, const Consumer& self, int strip) {
  const u32 at = entries + (first_token(self, strip) + self.lane / 4) * 4;
  return make_float2(__uint_as_float(load_shared4(at)), __uint_as_float(load_shared4(at + 32)));
}

DEVICE float4 read_row_four(u32 entries, const Consumer& self, int sixteen) {
  const u32 at = entries + (sixteen * 16 + self.lane % 4 * 2) * 4;
  const float2 lower = load_shared8(at), higher = load_shared8(at + 32);
  return make_float4(lower.x, lower.y, higher.x, higher.y);
}

// Of the eight elements that a thread has in 16 rows, the ith one's.
DEVICE float of_token(float2 pair, int i) { return i / 2 % 2 ? pair.y : pair.x; }
DEVICE float of_row(float4 four, int i) {
  return i / 4 % 2 ? (i % 2 ? four.w : four.z) : (i % 2 ? four.y : four.x);
}

// One block's scales, as a thread needs them to add that block's products into its sums.
struct BlockScales {
  static constexpr int W_OFFSET = X_SCALES * 4;
  // A scale for each row would take too many registers, so those are read as they are used.
  static constexpr bool READS_LATE = W_SCALE_ROWS == 1;
  static constexpr int HELD = READS_LATE ? 0 : W_SCALES;

  float2 x[STRIPS / HALVES];
  float w[HELD + 4];
  u32 at;

  DEVICE void read(const Consumer& self) {
    at = self.ring.scales();
#pragma unroll
    for (int strip = 0; strip < STRIPS / HALVES; strip++)
      x[strip] = X_SCALES ? read_token_pair(at, self, strip) : make_float2(1, 1);
    if (HELD == 1) w[0] = __uint_as_float(load_shared4(at + W_OFFSET));
#pragma unroll
    for (int i = 0; i < HELD && HELD > 1; i += 4) {
      const float4 v = load_shared16(at + W_OFFSET + i * 4);
      w[i] = v.x, w[i + 1] = v.y, w[i + 2] = v.z, w[i + 3] = v.w;
    }
  }

  // The promotion: one instruction an element, unless rows have scales of their own.
  DEVICE void add(Sums& sums, const Piece& part, const Consumer& self, int strip) const {
#pragma unroll
    for (int within = 0; within < STRIP_ROWS; within += 16) {
      const int row = row_of_strip(strip) + within;
      const float4 own = READS_LATE ? read_row_four(at + W_OFFSET, self, row / 16) : float4{};
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float w_scale = READS_LATE ? of_row(own, i) : HELD ? w[row / W_SCALE_ROWS] : 1;
        float& sum = sums.value[strip][within / 2 + i];
        sum = fmaf(part[within / 2 + i], of_token(x[strip / HALVES], i) * w_scale, sum);
      }
    }
  }
};

// What is applied to a tile's finished sums.
//
//   | the rows' biases | their scales | the tokens' scales |
struct Factors {
  static constexpr int W_OFFSET = ROWS * 4, X_OFFSET = ROWS * 8;

  static DEVICE bool are_needed(const Product& p) {
    return !X_SCALES || !W_SCALES || p.bias_type != NO_BIAS;
  }

  // Run by one warp. Of a split K, only the first part gets the bias.
  static DEVICE void load(const Product& p, u32 to, Tile tile, int split) {
#pragma unroll 1
    for (int i = lane_index(); i < TOKENS && !X_SCALES; i += 32)
      copy_to_shared(to + X_OFFSET + i * 4, p.x_scales.of(p.source_of(tile.token + i)));
#pragma unroll 1
    for (int i = lane_index(); i < ROWS; i += 32) {
      if (!W_SCALES) copy_to_shared(to + W_OFFSET + i * 4, p.w_scales.of(tile.row + i));
      store_shared4(to + i * 4, split == 0 ? p.bias_of(tile.row + i) : 0);
    }
    wait_for_copies();
  }

  static DEVICE void apply(Sums& sums, const Consumer& self) {
    const u32 at = self.ring.factors();
    float2 x[STRIPS];
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
      x[strip] = X_SCALES ? make_float2(1, 1) : read_token_pair(at + X_OFFSET, self, strip);
#pragma unroll
    for (int sixteen = 0; sixteen < ROWS / 16; sixteen++) {
      const float4 bias = read_row_four(at, self, sixteen);
      const float4 w = W_SCALES ? float4{1, 1, 1, 1} : read_row_four(at + W_OFFSET, self, sixteen);
#pragma unroll
      for (int i = 0; i < STRIPS / HALVES * 8; i++) {
        const int row = sixteen * 16;
        float& sum = sums.value[i / 8 + row / STRIP_ROWS][row % STRIP_ROWS / 2 + i % 8];
        sum = fmaf(sum, of_token(x[i / 8], i) * of_row(w, i), of_row(bias, i));
      }
    }
  }
};
