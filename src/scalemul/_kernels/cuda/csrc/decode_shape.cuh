// The sizes that the decode kernel's parts share.
#pragma once
#include "product.cuh"

constexpr int ROW_TILES = ROWS / 16, TOKEN_TILES = TOKENS / 8;
constexpr int LANE_K = 16 * W_PER_BYTE;         // the codes in one load
constexpr int PIECES = SLICE_K / (4 * LANE_K);  // a piece is what a quad of lanes loads of a row
constexpr int X_LOADS = LANE_K * X_BYTES / 16;  // that match one load of weights

// A lane's share of a slice.
using Weights = Bytes16[PIECES][ROW_TILES][2];
using Activations = Bytes16[PIECES][TOKEN_TILES][X_LOADS];

using Sums = float[ROW_TILES][TOKEN_TILES][4];
using Parts = Step::Part[TOKEN_TILES][4];  // unscaled, for one row tile and one slice

// There are registers to spare for addresses on Hopper, or if no activations are waiting in them.
template <class T>
DEVICE auto kept(T value) {
  return X_IS_STAGED || __CUDA_ARCH__ == 900 ? (T)worked_out_once(value) : value;
}

// A lane's place along K, counted in loads of LENGTH elements. Those before column 0 wrap around,
// so one comparison finds both ends.
template <int LENGTH>
struct Place {
  u32 first, last;

  DEVICE Place(const Product& p, int nth)
      : first(kept(nth - p.k_offset / LENGTH)), last((u32)p.k / LENGTH - 1) {}

  DEVICE u32 in(int slice, int piece) const {
    return first + slice * (SLICE_K / LENGTH) + piece * 4;
  }
  DEVICE u32 clamped(int slice, int piece = 0) const { return min(in(slice, piece), last); }
  DEVICE bool is_inside(int slice, int piece) const { return in(slice, piece) <= last; }
};

using WeightPlace = Place<LANE_K>;

// Shared memory has a line of WARP_LINE_BYTES for each token and warp. It holds the warp's sums at
// the end, and before that perhaps activations. TOKEN_BYTES spreads the tokens over the banks.
DEVICE u8* line_of(int warp, int token) {
  extern __shared__ __align__(128) u8 shared[];
  return shared + token * TOKEN_BYTES + warp * WARP_LINE_BYTES;
}
