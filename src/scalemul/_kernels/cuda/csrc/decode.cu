// The product for a few tokens, where all the time goes to reading the weight once.
//
// A block owns ROWS rows of the weight. Its warps take turns along K, a slice each, and load their
// slices straight into registers, DEPTH ahead. The weight is mma's 16-row operand and the tokens
// its 8-column one. A sum does not care about the order of K, so each lane keeps the adjacent
// codes that one load gives it and takes the activations that match: nothing is shuffled.
//
//          K ->  | warp 0 | warp 1 | ... | warp 0 | ...
//   ROWS rows    |        |        |     |        |       summed through shared memory at the end
//
// config.cuh gives the types Step and Scaling, and the constants that decode_choice.py describes.
#include "decode_steps.cuh"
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

// Adds the warps' sums in a fixed order and stores them.
DEVICE void reduce_and_store(const Product& p, const Sums& sums, float2 factors, int row,
                             int warp) {
  const int quad = lane_index() / 4, pair = lane_index() % 4 * 2;
  __syncwarp();  // its lanes have taken their last activations from there
#pragma unroll
  for (int i = 0; i < TOKEN_TILES * 4; i++)
    if (const int token = i / 4 * 8 + pair + i % 2; token < p.m)
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++)
        ((float*)line_of(warp, token))[r * 16 + i / 2 % 2 * 8 + quad] = sums[r][i / 4][i % 4];
  __syncthreads();
  for (int i = threadIdx.x; i < p.m * (ROWS / 2); i += WARPS * 32) {
    const int t = i / (ROWS / 2), r = i % (ROWS / 2) * 2;
    const float2 bias = p.bias_pair(row + r);
    float first = 0, second = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) {
      const float2 v = ((const float2*)line_of(w, t))[r / 2];
      first += v.x, second += v.y;
    }
    first = first * factors.x * factors.y + bias.x;
    second = second * factors.x * factors.y + bias.y;
    if (p.has_whole_pair(row + r)) Output::store_pair(p.at<Output>(t, row + r), first, second);
    else p.store_singly<Output>(t, row + r, first, second);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Product p) {
  const int row = blockIdx.x * ROWS, warp = warp_index();
  const int slices = ceil_div(p.k + p.k_offset, SLICE_K);

  if constexpr (STARTS_EARLY) {
    if (!W_IS_TILED || warp == 0)
      p.prefetch_weights(row, ROWS, 0, p.prefetch_k, threadIdx.x, WARPS * 32);
    if (warp == 1) Scaling::prefetch(p, row);
    if (warp == 2 && lane_index() < ROWS / 16) p.prefetch_bias(row + lane_index() * 16);
  }
  const Reader reader(p, row, warp);
  wait_for_previous_kernel();
  let_next_kernel_start();

  Slice ring[DEPTH];
#pragma unroll
  for (int d = 0; d < DEPTH; d++) {
    if (warp + d * WARPS < slices) reader.load(ring[d], warp + d * WARPS, d);
    Tokens::end_slice();
  }
  const float2 factors = reader.scaling.last_factors();

  Sums sums = {};
  for (int first = warp; first < slices; first += DEPTH * WARPS) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const int slice = first + d * WARPS;
      if (slice >= slices) break;
      reader.accumulate(sums, ring[d], slice, d);
      if (slice + DEPTH * WARPS < slices) reader.load(ring[d], slice + DEPTH * WARPS, d);
      Tokens::end_slice();
    }
  }
  reduce_and_store(p, sums, factors, row, warp);
}
