// A warp of a decode kernel on its way along K.
#pragma once
#include "decode_steps.cuh"  // first, since config.cuh names them
#include "decode_scales.cuh"
#include "decode_tokens.cuh"

// One lane's share of ROWS x SLICE_K weights, and what goes with them.
struct Slice {
  Weights w;
  Tokens::Held x;
  Scaling::Held scales;
};

// Addresses outside the operands are clamped, not masked. A repeated row or token is never stored,
// and a repeated column counts as zero.
struct Reader {
  const Product& p;
  const WeightPlace place;
  const Tokens tokens;
  const Scaling scaling;
  const u8* w[ROW_TILES][2];
  const u64 policy;

  DEVICE Reader(const Product& p, int row, int warp)
      : p(p), place(p, lane_index() % 4), tokens(p, place, warp), scaling(p, place, row),
        policy(eviction_policy(p.w_read_once)) {
    const int quad = lane_index() / 4;
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++) {
      const int first = W_IS_TILED ? min(row + r * 16, p.n - 16) : row + r * 16;
      w[r][0] = kept(p.w_row(min(first + quad, p.n - 1)));
      w[r][1] = W_IS_TILED ? w[r][0] + 8 * 16
                           : kept(p.w_row(min(first + quad + 8, p.n - 1)));
    }
  }

  // `slot` is the slice's place in the ring.
  DEVICE void load(Slice& into, int slice, int slot) const {
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
      const u64 at = place.clamped(slice, i) * p.w_column(16);
#pragma unroll
      for (int r = 0; r < ROW_TILES * 2; r++)
        into.w[i][r / 2][r % 2] = load_past_l1(w[r / 2][r % 2] + at, policy);
    }
    scaling.load(into.scales, slice);
    tokens.load(into.x, slice, slot);
  }

  DEVICE void accumulate(Sums& sums, const Slice& from, int slice, int slot) const {
    const auto take = [&](Activations& x) { tokens.take(x, from.x, slot); };
    scaling.accumulate(sums, from.scales, from.w, take, slice);
  }
};

DEVICE void share_sums(const Product& p, const Sums& sums, int warp) {
  const int quad = lane_index() / 4, pair = lane_index() % 4 * 2;
  __syncwarp();  // its lanes have taken their last activations from there
#pragma unroll
  for (int i = 0; i < TOKEN_TILES * 4; i++)
    if (const int token = i / 4 * 8 + pair + i % 2; token < p.m)
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++)
        ((float*)line_of(warp, token))[r * 16 + i / 2 % 2 * 8 + quad] = sums[r][i / 4][i % 4];
}

DEVICE int slice_count(const Product& p) { return ceil_div(p.k + p.k_offset, SLICE_K); }

// Waits for the previous kernel, and takes every STRIDE-th slice from `start` on. It leaves the
// sums in the warp's own lines of shared memory, and returns the factors for their total.
template <int STRIDE>
DEVICE float2 multiply_slices(const Product& p, int row, int warp, int start) {
  const int slices = slice_count(p);
  const Reader reader(p, row, warp);
  wait_for_previous_kernel();
  let_next_kernel_start();

  Slice ring[DEPTH];
#pragma unroll
  for (int d = 0; d < DEPTH; d++) {
    if (start + d * STRIDE < slices) reader.load(ring[d], start + d * STRIDE, d);
    Tokens::end_slice();
  }
  const float2 factors = reader.scaling.last_factors();

  Sums sums = {};
  for (int first = start; first < slices; first += DEPTH * STRIDE) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const int slice = first + d * STRIDE;
      if (slice >= slices) break;
      reader.accumulate(sums, ring[d], slice, d);
      if (slice + DEPTH * STRIDE < slices) reader.load(ring[d], slice + DEPTH * STRIDE, d);
      Tokens::end_slice();
    }
  }
  share_sums(p, sums, warp);
  return factors;
}

// Of an even row and the next, over COUNT warps in a fixed order.
template <int COUNT>
DEVICE float2 shared_sums(int token, int row, int first_warp = 0) {
  float2 sum = {};
#pragma unroll
  for (int w = 0; w < COUNT; w++) {
    const float2 v = ((const float2*)line_of(first_warp + w, token))[row / 2];
    sum.x += v.x, sum.y += v.y;
  }
  return sum;
}

DEVICE float2 finished(float2 sums, float2 factors, float2 bias) {
  return make_float2(sums.x * factors.x * factors.y + bias.x,
                     sums.y * factors.x * factors.y + bias.y);
}
